"""Measure this machine, on real workers, and write that down as a hardware profile."""
