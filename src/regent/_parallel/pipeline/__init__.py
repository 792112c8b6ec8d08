"""Pipeline parallelism. `schedule` and what it imports are data, and need no torch."""
