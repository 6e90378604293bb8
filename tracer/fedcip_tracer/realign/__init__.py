"""Undoes disguises."""
