"""The server's signed record of a run, and the owner's orders."""
