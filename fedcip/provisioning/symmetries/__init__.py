"""Finds the changes that leave a model's function as it is."""
