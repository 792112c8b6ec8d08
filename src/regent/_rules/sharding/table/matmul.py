"""Products. Batch and free dimensions shard through, and a contracted one gives partial sums."""

from regent._rules.sharding.rule import SEPARATELY, Rule, table

table(
    {
        "mm": Rule("m k, k n -> m n", linear=SEPARATELY),
        "bmm": Rule("b m k, b k n -> b m n", linear=SEPARATELY),
        "mv": Rule("m k, k -> m", linear=SEPARATELY),
        "dot": Rule("k, k ->", linear=SEPARATELY),
        "vdot": Rule("k, k ->", linear=SEPARATELY),
    }
)
