"""Who can have held what, from the ledger alone. No I/O.

The rules:

1. Only a mark that is found counts. Insiders can erase marks, so a missing one says nothing.
2. A mark's holders are its writer, and the recipients of every checkpoint that lists it.
3. While the ledger is open, a mark may yet go to anyone if it stands in one of the two newest
   checkpoints, in the best, or in one on which the owner has ordered the run to end.
4. A mark that the ledger does not list, or that stood when records were lost, may have gone to anyone.
5. A mark in the final model goes on to the members of every successor.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from fedcip_common.config.schedule import Schedule
from fedcip_common.ledger.history import KEPT, History
from fedcip_common.ledger.records import Checkpoint, Finishing, Order
from fedcip_common.watermark.fingerprints import Pattern

Mark = tuple[str, int]
"""A writer and the mark's number."""


class Lineage:
    def __init__(
        self,
        history: History,
        schedule: Schedule,
        heirs: frozenset[str] = frozenset(),
        ordered: Iterable[Order] = (),
    ) -> None:
        """`heirs` are the members of the federations that descend from this one."""
        self._history, self._schedule, self._heirs = history, schedule, heirs
        self._recipients: dict[int, set[str]] = defaultdict(set)
        for delivery in history.deliveries:
            self._recipients[delivery.checkpoint].add(delivery.client)
        self.everyone = frozenset(history.members) | heirs
        self._unrecorded_finals = _unrecorded_finals(history, ordered)

    def listing(self, mark: Mark) -> list[Checkpoint]:
        writer, number = mark
        return [each for each in self._history.checkpoints if number in each.marks.get(writer, ())]

    def is_in_a_gap(self, mark: Mark) -> bool:
        lost, listing = self._history.lost, self.listing(mark)
        if lost is None or self._schedule.branch_of_mark(mark[1]) > lost.branch:
            return False
        return not listing or listing[-1].number >= lost.since

    def is_unknown(self, mark: Mark) -> bool:
        """The file is then from past the ledger's end, or from rounds whose loss nobody noticed."""
        return not self.listing(mark) and not self.is_in_a_gap(mark)

    def are_of_one_model(self, marks: Collection[Mark]) -> bool:
        listings = [
            {each.number for each in self.listing(mark)} for mark in marks if not self.is_in_a_gap(mark)
        ]
        return not listings or bool(set.intersection(*listings))

    def holders(self, mark: Mark) -> frozenset[str]:
        history, numbers = self._history, [checkpoint.number for checkpoint in self.listing(mark)]
        if not numbers or self.is_in_a_gap(mark):
            return self.everyone
        if not self._unrecorded_finals.isdisjoint(numbers):
            return self.everyone
        heirs = self._heirs if history.final and history.final.number in numbers else frozenset()
        return heirs.union({mark[0]}, *(self._recipients[number] for number in numbers))

    def candidates(self, marks: Collection[Mark]) -> frozenset[str]:
        """Those who held them all."""
        if any(map(self.is_unknown, marks)):
            return self.everyone
        return self.everyone.intersection(*map(self.holders, marks))

    def federated_mark(self, number: int, found: list[str]) -> list[str]:
        """The writers whose bits make up this mark, in the first model that has those found."""
        for checkpoint in self._history.checkpoints:
            if all(number in checkpoint.marks.get(writer, ()) for writer in found):
                return [writer for writer, numbers in checkpoint.marks.items() if number in numbers]
        return found


def _unrecorded_finals(history: History, ordered: Iterable[Order]) -> set[int]:
    """The checkpoints that may have gone to anyone, past the ledger's end or in records that were lost."""
    numbers = set() if history.closing else {each.number for each in history.kept(KEPT)}
    if lost := history.lost:
        applied = (
            each for each in history.rounds if each.checkpoint and each.checkpoint.number >= lost.since
        )
        numbers |= {each.best for each in applied if each.best}
    if lost or not history.closing:
        numbers |= {each.checkpoint for each in ordered if isinstance(each, Finishing) and each.checkpoint}
    return numbers


def possible_training_deliveries(history: History, schedule: Schedule) -> list[list[Pattern]]:
    """In pools, each of one client's: those on record or just past an open ledger, and those of each gap.

    A model from still later carries marks that the ledger does not list, which gives it away.
    """
    sent: dict[str, dict[Pattern, None]] = defaultdict(dict)
    for delivery in history.deliveries:
        if delivery.round is not None:
            sent[delivery.client][Pattern(delivery.client, delivery.checkpoint, delivery.branch)] = None
    if not history.final:
        head, branch = history.head.number, history.branch
        for client in history.active:
            for number in range(head, min(head + schedule.cycle_rounds + 1, schedule.rounds + branch)):
                sent[client][Pattern(client, number, branch)] = None
    pools = [list(patterns) for patterns in sent.values()]
    if lost := history.lost:
        pools += [
            # Each gap adds a checkpoint to those of the rounds.
            [Pattern(client, number, branch) for number in range(lost.since, schedule.rounds + branch)]
            for client in history.members
            for branch in range(lost.branch + 1)
        ]
    return [pool for pool in pools if pool]
