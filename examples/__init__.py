"""Short programs to start from. Each folder stands alone."""
