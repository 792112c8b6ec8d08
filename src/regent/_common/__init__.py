"""Mesh geometry, futures, errors and limits. It imports no other part of Regent."""
