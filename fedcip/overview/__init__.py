"""A run as people look at it: one page, or files for TensorBoard."""
