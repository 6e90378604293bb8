"""Staged attacks on a leaked copy."""
