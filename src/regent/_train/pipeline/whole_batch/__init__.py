"""Give the whole batch's answer from its microbatches, or say at which line that became impossible.

A microbatch runs the script's own function, and every tensor that it makes is classified by how it
depends on the batch (`dependence`). `tracking` does that for each operator, by the rules in
`propagation` and `reductions`. `calls` adds what only the torch functions above them show: `sizes`,
the `means` of losses, and `formulas` of several reductions. `contributions` then says what the
microbatch counts for, with the whole batch's label counts from `replay`.
"""
