"""Reads model files of unknown origin."""
