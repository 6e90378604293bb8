"""Errors, grouped by whose fault they are. Any other exception is a fault of FedCIP's."""


class InputError(Exception):
    """A setting, path or file that the user supplied cannot be used."""


class LedgerError(InputError):
    """The ledger is edited, cut short or another federation's."""


class RunStoppedError(InputError):
    """The run cannot go on until someone acts. Everything done so far is kept."""
