"""Who can have held what, from the ledger alone. No I/O.

The rules:

1. Only a mark that is found counts. Insiders can erase marks, so a missing one says nothing.
2. A mark's holders are its writer, and the recipients of every checkpoint that lists it.
3. While the ledger is open, a mark may yet go to anyone if it stands in a checkpoint that the server still
   keeps, or if no checkpoint lists it so far.
"""

from collections import defaultdict

from fedcip_common.checkpoints import KEPT
from fedcip_common.history import History
from fedcip_common.records import Checkpoint
from fedcip_common.schedule import Schedule

Mark = tuple[str, int]
"""A writer and a cycle."""


class Lineage:
    def __init__(self, history: History) -> None:
        self._history = history
        self._recipients: dict[int, set[str]] = defaultdict(set)
        for delivery in history.deliveries:
            self._recipients[delivery.checkpoint].add(delivery.client)
        self.everyone = frozenset(history.members)

    def listing(self, mark: Mark) -> list[Checkpoint]:
        writer, cycle = mark
        return [each for each in self._history.checkpoints if cycle in each.marks.get(writer, ())]

    def is_past_the_ledger(self, mark: Mark) -> bool:
        return not self._history.closing and not self.listing(mark)

    def holders(self, mark: Mark) -> frozenset[str]:
        numbers = [checkpoint.number for checkpoint in self.listing(mark)]
        if not self._history.closing and (not numbers or numbers[-1] > self._history.head.number - KEPT):
            return self.everyone
        return frozenset({mark[0]}.union(*(self._recipients[number] for number in numbers)))

    def candidates(self, newest: dict[str, int]) -> frozenset[str]:
        """Those who held the newest mark found in each region."""
        return self.everyone.intersection(*map(self.holders, newest.items()))

    def federated_mark(self, cycle: int, found: list[str]) -> list[str]:
        """The writers whose bits make up this cycle's mark, in the first model that has those found."""
        for checkpoint in self._history.checkpoints:
            if all(cycle in checkpoint.marks.get(writer, ()) for writer in found):
                return [writer for writer, cycles in checkpoint.marks.items() if cycle in cycles]
        return found


def possible_training_deliveries(history: History, schedule: Schedule) -> dict[str, list[int]]:
    """The checkpoints that each client was sent, and those that it may have been since an open ledger's end.

    A model from still later carries marks that the ledger does not list, which gives it away.
    """
    sent: dict[str, set[int]] = defaultdict(set)
    for delivery in history.deliveries:
        if delivery.round is not None:
            sent[delivery.client].add(delivery.checkpoint)
    if not history.final:
        head = history.head.number
        for client in history.active:
            sent[client].update(range(head, min(head + schedule.cycle_rounds + 1, schedule.rounds)))
    return {client: sorted(numbers) for client, numbers in sent.items() if numbers}
