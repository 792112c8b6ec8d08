"""The SPMD type rules. Remote and plain tensors are checked by these same functions."""
