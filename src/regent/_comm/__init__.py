"""Collectives, process groups and shared memory: how ranks exchange tensors."""
