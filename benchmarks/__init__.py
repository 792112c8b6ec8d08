"""Regent beside plain PyTorch and its peers. Run ``python -m benchmarks --help``."""
