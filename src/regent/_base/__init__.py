"""Mesh geometry, futures, errors and limits: what every other layer may import."""
