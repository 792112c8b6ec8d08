"""Pipes: a producer process beside each worker, so that data never crosses the controller."""
