"""Traces, memory snapshots, timers and TensorBoard, for `regent.profiler`."""
