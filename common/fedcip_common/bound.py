"""The chance of a false finding that an audit may take, unless it is given another."""

DEFAULT_BOUND = 1e-6
