"""Build a model with no data, and compute its values later, where they are to live."""
