import pytest

from fedcip.cli import run


@pytest.fixture
def fedcip(capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""

    def command(*arguments, expect=0):
        status = run(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        assert status == expect, printed
        return printed

    return command
