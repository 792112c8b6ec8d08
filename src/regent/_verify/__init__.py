"""Check a parallel step against one process, and draw who holds what."""
