"""What the ledger records. Later releases may add kinds and optional fields, and change nothing."""

from typing import Annotated, Literal

from pydantic import Field

from fedcip_common.schema import Schema

ClientFault = Literal[
    "not-finite", "out-of-range", "off-grid", "bad-delivery", "wrong-key", "bad-setup", "failed"
]
"""All that a client ever tells the server about an error."""
Fault = Literal[ClientFault, "absent", "timeout", "unreachable", "malformed", "forged", "replayed", "corrupt"]


class Checkpoint(Schema):
    number: int
    parent: int | None
    digest: bytes
    marks: dict[str, tuple[int, ...]]
    """For each client, the numbers of the marks that stand in its region."""
    levels: tuple[int, ...]
    """The strength of fingerprints in each carrier."""


class Opening(Schema):
    kind: Literal["opening"] = "opening"
    format: Literal["fedcip-ledger/1"] = "fedcip-ledger/1"
    terms: bytes
    """The digest of the federation's terms."""
    commitment: bytes
    checkpoint: Checkpoint


class Enrolled(Schema):
    kind: Literal["enrolled"] = "enrolled"
    client: str
    region: int
    key: bytes
    node_key: bytes | None = None
    """The P-256 point with which its node logs in to the SuperLink."""


class Revoked(Schema):
    kind: Literal["revoked"] = "revoked"
    client: str


class Finishing(Schema):
    """Training is over for good, and this checkpoint is the final model."""

    kind: Literal["finishing"] = "finishing"
    checkpoint: int | None = None
    """In an order, None asks for whichever is newest."""
    branch: int = 0


class Proceeding(Schema):
    """The owner has found the model sound, and lifts a halt."""

    kind: Literal["proceeding"] = "proceeding"
    halt: int
    """Which halt, counted from 1, so that the order lifts no later one."""
    branch: int = 0


class Joined(Schema):
    kind: Literal["joined"] = "joined"
    client: str
    samples: int
    triggers: bytes | None = None
    """The commitment to the client's text triggers, if it trains on any."""


class Cohort(Schema):
    kind: Literal["cohort"] = "cohort"
    cycle: int
    eligible: tuple[str, ...]
    drawn: tuple[str, ...]


class Delivery(Schema):
    kind: Literal["delivery"] = "delivery"
    client: str
    checkpoint: int
    round: int | None
    """None for a final copy."""
    branch: int = 0


class Round(Schema):
    kind: Literal["round"] = "round"
    round: int
    uploads: dict[str, bytes]
    """The digests of the uploads that were accepted."""
    faults: dict[str, Fault]
    checkpoint: Checkpoint | None
    """None if the sum was not applied."""


class Halted(Schema):
    """A client says that this checkpoint decrypts to garbage. Nothing moves until the owner decides."""

    kind: Literal["halted"] = "halted"
    checkpoint: int
    clients: tuple[str, ...]


class Closing(Schema):
    """No delivery follows, beyond those recorded."""

    kind: Literal["closing"] = "closing"
    unconfirmed: dict[str, Fault]
    """Members who have not confirmed their final copy."""


class Restored(Schema):
    """Someone has seen records that this ledger lacks. Nothing moves until the owner decides."""

    kind: Literal["restored"] = "restored"
    since: int
    """The newest checkpoint that both histories are known to share."""
    branch: int
    """The one on which the lost records lay."""
    witness: str


class Gap(Schema):
    """The run goes on after a restore. From `since` on, anyone may have held any model so far."""

    kind: Literal["gap"] = "gap"
    since: int
    branch: int
    """The new one. Each branch has marks and patterns of its own."""
    checkpoint: Checkpoint | None
    """A parent that no lost sum has. None if nobody is to train."""


Membership = Annotated[Enrolled | Revoked, Field(discriminator="kind")]


class Resuming(Schema):
    """The owner's order to record a gap and go on."""

    kind: Literal["resuming"] = "resuming"
    since: int
    branch: int
    orders: tuple[Membership, ...]
    """The enrolments and revocations so far, which the restored kit may have lost."""


Order = Annotated[Enrolled | Revoked | Finishing | Proceeding | Resuming, Field(discriminator="kind")]
"""What the owner can ask for."""
_OfTraining = Joined | Cohort | Delivery | Round | Halted | Proceeding | Restored | Gap | Finishing
Record = Annotated[Opening | Enrolled | Revoked | _OfTraining | Closing, Field(discriminator="kind")]
