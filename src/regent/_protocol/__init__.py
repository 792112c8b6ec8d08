"""Messages, and the state machines that order them. No I/O, no threads, no torch."""
