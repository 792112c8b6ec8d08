"""Training on a mesh, built on global tensors."""
