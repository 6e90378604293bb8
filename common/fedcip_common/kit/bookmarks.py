"""How a restored kit is noticed. No I/O.

The rules:

1. Every delivery comes with a bookmark of the ledger, which the server signs and the member keeps.
2. A member shows its bookmark when it joins, and the owner's hand-over serves as one.
3. A ledger accounts for a bookmark if it has that line, or has recorded a loss that covers it.
4. A ledger that does not was restored from a copy. Nothing is sent until the owner orders a gap.
"""

from typing import Literal

from fedcip_common.crypto import signing
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.file import Head, Ledger
from fedcip_common.ledger.records import Membership, Restored, Revoked
from fedcip_common.schema import Schema

PURPOSE = "bookmark"
TRAIL = 256
"""If more checkpoints than this are lost, the gap is taken to cover the whole run."""


class Bookmark(Schema):
    format: Literal["fedcip-bookmark/1"] = "fedcip-bookmark/1"
    head: Head
    branch: int
    trail: dict[int, bytes]
    """How the newest checkpoints' digests start, by number. They show where two histories part."""
    orders: tuple[Membership, ...]
    """Every change to the founders, so that none is lost with the ledger."""

    def follows(self, earlier: Bookmark) -> bool:
        """As far as can be told without the ledger."""
        if self.branch != earlier.branch:
            return self.branch > earlier.branch
        shared = self.trail.keys() & earlier.trail.keys()
        agree = all(self.trail[number] == earlier.trail[number] for number in shared)
        return agree and max(self.trail) >= max(earlier.trail) and self.head.entries >= earlier.head.entries


def bookmark_of(ledger: Ledger, terms: Terms) -> Bookmark:
    history, founders = ledger.history, len(terms.federation.clients)
    return Bookmark(
        head=ledger.head,
        branch=history.branch,
        trail={each.number: each.digest[:8] for each in history.checkpoints[-TRAIL:]},
        orders=(
            *(member for member in history.members.values() if member.region >= founders),
            *history.reissued.values(),
            *(Revoked(client=name) for name in sorted(history.revoked)),
        ),
    )


def sign_bookmark(server_signing_key: bytes, bookmark: Bookmark) -> str:
    return signing.sign(server_signing_key, PURPOSE, bookmark).decode()


def read_bookmark(server_key: bytes, line: bytes) -> Bookmark:
    """Raises ValueError unless this federation's server signed it."""
    return Bookmark.model_validate_json(signing.verify(server_key, PURPOSE, line))


def has_line(ledger: Ledger, head: Head) -> bool:
    return ledger.digests[head.entries - 1 : head.entries] == [head.digest]


def unaccounted(ledger: Ledger, seen: Bookmark, witness: str) -> Restored | None:
    """The record of what the ledger has lost, unless it accounts for the bookmark."""
    if has_line(ledger, seen.head):
        return None
    history = ledger.history
    shared = (each.number for each in history.checkpoints if seen.trail.get(each.number) == each.digest[:8])
    since = max(shared, default=0)
    if history.lost and history.lost.since <= since and seen.branch <= history.lost.branch:
        return None
    return Restored(since=since, branch=seen.branch, witness=witness)


def supersedes(ledger: Ledger, other: Ledger, terms: Terms) -> bool:
    """Whether an audit loses nothing by taking `ledger` in place of `other`."""
    if has_line(other, ledger.head):
        return ledger.head == other.head
    return unaccounted(ledger, bookmark_of(other, terms), "") is None
