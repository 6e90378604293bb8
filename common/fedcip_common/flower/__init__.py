"""The only package that uses Flower beyond its public API."""
