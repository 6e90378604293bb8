"""Reads a member's data, and makes batches of it."""
