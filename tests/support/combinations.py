"""Fewer combinations of a test's parameters, unless PREFTUNE_EVERY_COMBINATION is set."""

import os
from itertools import product


def pairwise(first, second, third):
    """Triples in which any two values occur together. `third` must be the shortest list."""
    assert len(third) <= min(len(first), len(second))
    if os.environ.get("PREFTUNE_EVERY_COMBINATION"):
        return list(product(first, second, third))
    return [(a, b, third[(i + j) % len(third)]) for i, a in enumerate(first) for j, b in enumerate(second)]
