"""Audits of leaked models, from the owner's kit and the server's hand-over."""
