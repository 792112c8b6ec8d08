"""SPMD types at run time: typed collectives, annotations, and the checker of plain tensors."""
