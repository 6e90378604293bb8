"""What the roles keep on disk, and pass to one another."""
