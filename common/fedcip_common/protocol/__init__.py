"""What the server and the clients say to each other."""
