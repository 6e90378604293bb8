"""Signed evidence, and an arbiter's check of it."""
