"""Choose how to place a model, by an integer program over one whole training step."""
