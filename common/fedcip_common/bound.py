"""What an audit may risk and a probing may spend, unless they are told otherwise."""

DEFAULT_BOUND = 1e-6
"""The chance of a false finding."""
DEFAULT_QUERIES = 10_000
