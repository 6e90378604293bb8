"""What runs on the server's host, around the ServerApp."""
