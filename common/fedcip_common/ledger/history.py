"""The state of a federation, as its ledger's records add up. No I/O."""

from dataclasses import dataclass, field

from fedcip_common.ledger import records
from fedcip_common.ledger.records import Checkpoint, Record

KEPT = 2
"""How many checkpoints the server keeps. The newest may hold garbage that nobody has decrypted yet."""


@dataclass(frozen=True)
class Loss:
    """What restores have cost: who was sent the checkpoints from `since` on, in branches up to `branch`."""

    since: int
    branch: int


@dataclass
class History:
    members: dict[str, records.Enrolled] = field(default_factory=dict)
    """Everyone who was ever enrolled."""
    revoked: set[str] = field(default_factory=set)
    joined: dict[str, records.Joined] = field(default_factory=dict)
    triggers: dict[bytes, tuple[str, int]] = field(default_factory=dict)
    """For each commitment to text triggers, who first gave it, and after how many rounds."""
    cohorts: dict[int, records.Cohort] = field(default_factory=dict)
    deliveries: list[records.Delivery] = field(default_factory=list)
    rounds: list[records.Round] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """Each at the index of its number."""
    upload_digests: set[bytes] = field(default_factory=set)
    halts: int = 0
    halted: records.Halted | None = None
    final: Checkpoint | None = None
    """Once this is set nobody trains again, which keeps final copies' fingerprints out of the model."""
    closing: records.Closing | None = None
    branch: int = 0
    """Goes up with each gap."""
    lost: Loss | None = None
    restored: records.Restored | None = None
    """Set until the owner's order to go on."""

    @property
    def head(self) -> Checkpoint:
        return self.checkpoints[-1]

    @property
    def active(self) -> list[str]:
        return [name for name in self.members if name not in self.revoked]

    @property
    def is_complete(self) -> bool:
        """Every member has confirmed its final copy."""
        return self.closing is not None and not self.closing.unconfirmed

    @property
    def is_trained(self) -> bool:
        return any(each.checkpoint for each in self.rounds)

    @property
    def next_branch(self) -> int:
        return max(self.branch, self.lost.branch if self.lost else 0) + 1

    def apply(self, record: Record) -> None:
        match record:
            case records.Opening():
                self.checkpoints.append(record.checkpoint)
            case records.Enrolled():
                self.members[record.client] = record
            case records.Revoked():
                self.revoked.add(record.client)
            case records.Joined():
                self.joined[record.client] = record
                if record.triggers:
                    self.triggers.setdefault(record.triggers, (record.client, len(self.rounds)))
            case records.Cohort():
                self.cohorts[record.cycle] = record
            case records.Delivery():
                self.deliveries.append(record)
            case records.Round():
                self.rounds.append(record)
                self.upload_digests.update(record.uploads.values())
                if record.checkpoint:
                    self.checkpoints.append(record.checkpoint)
            case records.Halted():
                self.halts, self.halted = self.halts + 1, record
            case records.Proceeding():
                self.halted = None
            case records.Finishing():
                self.final = self.head if record.checkpoint is None else self.checkpoints[record.checkpoint]
                self.halted = None
            case records.Closing():
                self.closing = record
            case records.Restored():
                self.restored = record
                self._lose(record.since, record.branch)
            case records.Gap():
                self.restored, self.branch = None, record.branch
                self._lose(record.since, record.branch - 1)
                if record.checkpoint:
                    self.checkpoints.append(record.checkpoint)

    def _lose(self, since: int, branch: int) -> None:
        before = self.lost or Loss(since, branch)
        self.lost = Loss(min(since, before.since), max(branch, before.branch))
