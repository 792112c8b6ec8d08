"""The controller: holds metadata and turns PyTorch calls into commands."""
