"""Record a block of commands once, and replay it with one message."""
