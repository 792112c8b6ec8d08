"""Sharding propagation: layouts, the moves between them, and the rules of operators."""
