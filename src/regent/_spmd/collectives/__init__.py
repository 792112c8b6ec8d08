"""The typed collectives and casts, such as `all_reduce` and `convert`."""
