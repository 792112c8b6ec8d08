"""Another file's state, for the tests of staleness."""

scale = 1.0


def scaled(x):
    return x * scale
