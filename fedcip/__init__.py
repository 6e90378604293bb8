"""Encrypted federated learning that can trace a leaked model to its source."""
