"""Layers that PyTorch builds on packed, nested or sparse tensors, or on opaque kernels.

Each is written here with dense remote tensors, so that a split batch stays split.
"""
