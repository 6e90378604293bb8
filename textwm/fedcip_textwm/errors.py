"""Errors that the user can mend. Any other exception is a fault of FedCIP's."""


class TextInputError(Exception):
    """A file, setting or classifier that the user supplied cannot be used."""
