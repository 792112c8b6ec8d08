"""Tensors' metadata, operators' schemas and templates, as pure functions of them."""
