"""Marks, fingerprints and the public stamp."""
