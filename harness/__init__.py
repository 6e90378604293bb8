"""What the tests and the benchmarks share: staged deployments, services, leaks and bad input."""
