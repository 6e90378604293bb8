"""What the owner does after provisioning: orders, exports and backups."""
