"""Encryption of weights, by Microsoft SEAL."""
