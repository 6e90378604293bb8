"""What runs on a member's host, around the ClientApp."""
