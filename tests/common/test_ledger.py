import json
import shutil

import pytest

from fedcip_common.errors import LedgerError
from fedcip_common.kit.kits import ServerSecrets, open_kit
from fedcip_common.ledger.file import HEAD_FILE, LEDGER_FILE, LedgerWriter
from fedcip_common.ledger.records import Revoked
from harness.federations import make, owner
from tests.support.models import TINY


@pytest.fixture
def ledger(federation, tmp_path):
    """A copy of a closed ledger, its lines, and a function that reads it."""
    shutil.copytree(federation / "server", tmp_path / "server")
    path = tmp_path / "server" / LEDGER_FILE
    return (
        path,
        path.read_bytes().splitlines(keepends=True),
        lambda: owner(federation).read_ledger(path.parent),
    )


def test_it_is_json_lines_from_an_opening_to_a_closing(ledger):
    _, lines, read = ledger
    kinds = [json.loads(line)["body"]["record"]["kind"] for line in lines]
    assert (kinds[0], kinds[-1], read().head.entries) == ("opening", "closing", len(lines))


def test_no_line_can_be_changed_dropped_or_moved(ledger):
    path, lines, read = ledger
    for number, line in enumerate(lines):
        changed = line.replace(b'"time":"2', b'"time":"1')
        assert changed != line
        for edited in ([changed], [], [line, line]):
            path.write_bytes(b"".join([*lines[:number], *edited, *lines[number + 1 :]]))
            with pytest.raises(LedgerError):
                read()


@pytest.mark.parametrize("keep_head", [True, False])
def test_it_cannot_be_cut_short(ledger, keep_head):
    path, lines, read = ledger
    if not keep_head:
        path.with_name(HEAD_FILE).unlink()
    whole = b"".join(lines)
    for content in [b"".join(lines[:count]) for count in range(len(lines))] + [whole[:-5], whole[:100]]:
        path.write_bytes(content)
        with pytest.raises(LedgerError, match="cut short"):
            read()


def test_a_closed_ledger_needs_no_head_and_survives_windows_line_ends(ledger):
    path, lines, read = ledger
    head = read().head
    path.with_name(HEAD_FILE).unlink()
    path.write_bytes(b"".join(lines).replace(b"\n", b"\r\n") + b"\r\n")
    assert read().head == head


def test_another_federations_ledger_is_refused(federation, marks_only):
    with pytest.raises(LedgerError, match="another federation"):
        owner(federation).read_ledger(marks_only / "server")


@pytest.mark.parametrize("spoil", [lambda whole: whole + b'{"signature":"12', lambda whole: whole[:-1]])
def test_the_server_writes_on_after_a_line_that_a_crash_left_unfinished(tmp_path, spoil):
    kit = open_kit(ServerSecrets, make(tmp_path, task=TINY) / "server")
    path = kit.folder / LEDGER_FILE
    path.write_bytes(spoil(path.read_bytes()))
    writer = LedgerWriter(kit.folder, kit.secrets.signing_key, kit.read_ledger(kit.folder))
    writer.append([Revoked(client="client-01")])
    history = kit.read_ledger(kit.folder).history
    assert (history.revoked, len(history.members)) == ({"client-01"}, 6)
