"""Bad input that has an HTTP status of its own."""

from fedcip_common.errors import InputError


class NotFoundError(InputError):
    """There is no such case, or no such file in it."""


class ConflictError(InputError):
    """The ledger that is offered does not extend the one held."""
