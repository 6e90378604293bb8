"""A whole federation in containers."""
