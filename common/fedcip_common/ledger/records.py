"""What the ledger records. Later releases may add kinds and optional fields, and change nothing."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import Field

from fedcip_common.config.steering import RoundConfig, Steering
from fedcip_common.crypto import signing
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


class Reissued(Schema):
    """A member has a new kit. Its name, marks and patterns stay, and the old kit is shut out."""

    kind: Literal["reissued"] = "reissued"
    client: str
    number: int = Field(ge=1)
    """Higher than that of the kit which it replaces."""
    key: bytes
    node_key: bytes | None


class Amended(Schema):
    """The settings that steer the run from here on."""

    kind: Literal["amended"] = "amended"
    number: int = Field(ge=1)
    line: str
    """The settings under the owner's own signature, which members check."""

    @classmethod
    def signed(cls, owner_signing_key: bytes, number: int, settings: Steering) -> Self:
        return cls(number=number, line=signing.sign(owner_signing_key, "settings", settings).decode())

    def verified(self, owner_key: bytes) -> Steering:
        """Raises ValueError unless the owner signed them."""
        return Steering.model_validate_json(signing.verify(owner_key, "settings", self.line.encode()))

    @cached_property
    def settings(self) -> Steering:
        """For whoever trusts the ledger or the order that this came in."""
        return Steering.model_validate_json(signing.unverified_body(self.line.encode()))


class Finishing(Schema):
    """Training is over for good, and this checkpoint is the final model."""

    kind: Literal["finishing"] = "finishing"
    checkpoint: int | None = None
    """In an order, None asks for whichever is newest."""
    branch: int = 0
    halt: int = 0
    """How many halts and pauses there had been, so that no older order ends a pause."""


class Proceeding(Schema):
    """The owner has found the model sound, and lifts a halt or a pause."""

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
    """None if the sum was not applied. The round is then held again."""
    evaluation: dict[str, float] = Field(default_factory=dict)
    tested: int = 0
    """The evaluation is of the checkpoint that was delivered, on so many samples."""
    best: int | None = None
    """The checkpoint that is kept as the best so far."""
    config: RoundConfig = Field(default_factory=dict)


class Halted(Schema):
    """A client says that this checkpoint decrypts to garbage. Nothing moves until the owner decides."""

    kind: Literal["halted"] = "halted"
    checkpoint: int
    clients: tuple[str, ...]


class Paused(Schema):
    """The model has collapsed. Nothing moves until the owner decides."""

    kind: Literal["paused"] = "paused"
    reason: str


class Closing(Schema):
    """No delivery follows, beyond those recorded."""

    kind: Literal["closing"] = "closing"
    unconfirmed: dict[str, Fault]
    """Members who have not confirmed their final copy."""


class Confirmed(Schema):
    """These members have confirmed their final copies since the closing."""

    kind: Literal["confirmed"] = "confirmed"
    clients: tuple[str, ...]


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


Membership = Annotated[Enrolled | Revoked | Reissued, Field(discriminator="kind")]


class Resuming(Schema):
    """The owner's order to record a gap and go on."""

    kind: Literal["resuming"] = "resuming"
    since: int
    branch: int
    orders: tuple[Membership | Amended, ...]
    """The changes to members and settings so far, which the restored kit may have lost."""


_Changes = Enrolled | Revoked | Reissued | Amended
Order = Annotated[_Changes | Finishing | Proceeding | Resuming, Field(discriminator="kind")]
"""What the owner can ask for."""
_OfTraining = Joined | Cohort | Delivery | Round | Halted | Paused | Proceeding | Restored | Gap | Finishing
Record = Annotated[Opening | _Changes | _OfTraining | Closing | Confirmed, Field(discriminator="kind")]
AFTER_CLOSING = Confirmed | Reissued
"""All that may follow the closing. No audit depends on them."""
