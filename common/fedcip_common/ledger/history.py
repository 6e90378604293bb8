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
    reissued: dict[str, records.Reissued] = field(default_factory=dict)
    amendments: list[records.Amended] = field(default_factory=list)
    amendment_of: dict[int, records.Amended] = field(default_factory=dict)
    """For each round that was held under one."""
    revoked: set[str] = field(default_factory=set)
    joined: dict[str, records.Joined] = field(default_factory=dict)
    triggers: dict[bytes, tuple[str, int]] = field(default_factory=dict)
    """For each commitment to text triggers, who first gave it, and after how many rounds."""
    cohorts: dict[int, records.Cohort] = field(default_factory=dict)
    """The latest of each cycle."""
    ever_drawn: dict[int, set[str]] = field(default_factory=dict)
    deliveries: list[records.Delivery] = field(default_factory=list)
    rounds: list[records.Round] = field(default_factory=list)
    """Also those that were not applied."""
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """Each at the index of its number."""
    round_of: dict[int, int] = field(default_factory=dict)
    """For each checkpoint, how many rounds lie behind it."""
    measured: dict[int, dict[str, float]] = field(default_factory=dict)
    """The members' evaluation of each checkpoint that was trained on."""
    best: int | None = None
    upload_digests: set[bytes] = field(default_factory=set)
    halts: int = 0
    """Pauses count too."""
    halted: records.Halted | None = None
    paused: records.Paused | None = None
    paused_for: set[int | None] = field(default_factory=set)
    """The best checkpoint at each pause. The owner is asked about a fall from it only once."""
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
    def done(self) -> int:
        """How many rounds have been applied."""
        return max(self.round_of.values(), default=0)

    def keys_of(self, client: str) -> records.Enrolled | records.Reissued:
        return self.reissued.get(client) or self.members[client]

    def kept(self, newest: int) -> list[Checkpoint]:
        """So many of the newest, with the best and the final one. Oldest first."""
        numbers = {each.number for each in (*self.checkpoints[-newest:], self.final or self.head)}
        return [self.checkpoints[each] for each in sorted(numbers | {self.best or self.head.number})]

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
                self._add(record.checkpoint, 0)
            case records.Reissued():
                self.reissued[record.client] = record
            case records.Amended():
                self.amendments.append(record)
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
                self.ever_drawn.setdefault(record.cycle, set()).update(record.drawn)
            case records.Delivery():
                self.deliveries.append(record)
            case records.Round():
                self.rounds.append(record)
                self.upload_digests.update(record.uploads.values())
                if record.checkpoint:
                    self.measured[self.head.number], self.best = record.evaluation, record.best
                    self._add(record.checkpoint, record.round)
                if self.amendments:
                    self.amendment_of[record.round] = self.amendments[-1]
            case records.Halted():
                self.halts, self.halted = self.halts + 1, record
            case records.Paused():
                self.halts, self.paused = self.halts + 1, record
                self.paused_for.add(self.best)
            case records.Proceeding():
                self.halted = self.paused = None
            case records.Finishing():
                self.final = self.head if record.checkpoint is None else self.checkpoints[record.checkpoint]
                self.halted = self.paused = None
            case records.Closing():
                self.closing = record
            case records.Confirmed() if self.closing:
                left = {
                    name: why for name, why in self.closing.unconfirmed.items() if name not in record.clients
                }
                self.closing = records.Closing(unconfirmed=left)
            case records.Restored():
                self.restored = record
                self._lose(record.since, record.branch)
            case records.Gap():
                self.restored, self.branch = None, record.branch
                self._lose(record.since, record.branch - 1)
                if record.checkpoint:
                    self._add(record.checkpoint, self.done)

    def _add(self, checkpoint: Checkpoint, round_number: int) -> None:
        self.checkpoints.append(checkpoint)
        self.round_of[checkpoint.number] = round_number

    def _lose(self, since: int, branch: int) -> None:
        before = self.lost or Loss(since, branch)
        self.lost = Loss(min(since, before.since), max(branch, before.branch))
