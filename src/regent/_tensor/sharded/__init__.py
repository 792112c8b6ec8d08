"""The global view: tensors whose shape is the whole and whose data is sharded over a mesh."""
