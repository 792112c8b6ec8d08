"""Give the whole batch's answer from its microbatches, or say at which line that became impossible.

A microbatch runs the script's own function, and every tensor that it makes is classified by how it
depends on the batch. Start at `dependence`. Each of these layers uses those before it.

- Operators: `dispatch_mode` applies `operator_rules`, `reduction_rules` and `row_order`.
- Python numbers: `sizes` carry the whole batch's value, and `number_reads` finds it for plain ones.
- One microbatch: its `tracker` weighs reductions, with counts that `replay` computes.
- Torch functions: `function_mode` intercepts them, and `tracked_call` notes what no operator shows.
- The end of a step: `joining` for results, and `module_state` for what forward has left.
"""
