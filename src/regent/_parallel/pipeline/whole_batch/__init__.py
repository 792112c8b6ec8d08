"""Give the whole batch's answer from its microbatches, or say at which line that became impossible.

A microbatch runs the script's own function, and every tensor that it makes is classified by how it
depends on the batch (`dependence`). Each of these layers uses those before it.

- Operators: `tracking` applies the rules of `propagation`, `labels` and `reductions`.
- Python numbers: `sizes` remember the whole batch's value, and `reads` finds it for plain ones.
- What the microbatch counts for: `contributions`, with counts from `replay`, and `formulas`.
- Torch functions: `calls` notes what their operators do not show, for `functions` to intercept.
- The end of a step: `joining` for results, and `module_state` for what forward has left.
"""
