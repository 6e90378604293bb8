"""What an audit may risk and a probing may spend, unless they are told otherwise."""

from math import log, sqrt

DEFAULT_BOUND = 1e-6
"""The chance of a false finding."""
LOOSEST_BOUND = 0.01
DEFAULT_QUERIES = 10_000


def score_threshold(tests: int, bound: float) -> float | None:
    """The z at which tests * 2 exp(-z**2 / 2) is the bound."""
    return sqrt(2 * log(2 * tests / bound)) if tests else None
