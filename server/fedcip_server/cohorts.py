"""Who trains in a cycle. A cohort stays for its cycle, unless too few of it can train."""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile

from fedcip_common.config.schedule import MIN_UPLOADS, drawn_size
from fedcip_common.errors import RunStoppedError
from fedcip_common.ledger.history import History
from fedcip_common.ledger.records import Cohort, Round

Sample = Callable[[int, list[str], int], Sequence[str]]
"""From the cycle, the eligible members and how many are wanted, to those who are drawn."""


def failed_attempts(history: History) -> list[Round]:
    """At the coming round, the latest first."""
    return list(takewhile(lambda each: not each.checkpoint, reversed(history.rounds)))


def draw(
    history: History, cycle: int, online: Collection[str], fraction: float, sample: Sample
) -> Cohort | None:
    """None if the cycle's cohort stands. Its sound members stay in a new one, since they hold its marks."""
    failed = {name for each in failed_attempts(history) for name in each.faults}
    before = history.cohorts[cycle].drawn if cycle in history.cohorts else ()
    staying = [name for name in before if name in online and name not in failed]
    if len(staying) >= MIN_UPLOADS:
        return None
    eligible = sorted(set(online) - set(staying) - failed)
    if len(staying) + len(eligible) < MIN_UPLOADS:  # A fault may pass.
        eligible = sorted(set(online) - set(staying))
    size = drawn_size(fraction, len(history.active))
    chosen = set(sample(cycle, eligible.copy(), min(size - len(staying), len(eligible))))
    if strangers := sorted(map(str, chosen - set(eligible))):
        raise RunStoppedError(f"The strategy drew {', '.join(strangers)}, who cannot be drawn now.")
    if len(drawn := tuple(sorted([*staying, *chosen]))) < MIN_UPLOADS:
        raise RunStoppedError(
            f"The strategy drew a cohort of {len(drawn)}. A sum of fewer than {MIN_UPLOADS} updates would "
            "not hide them."
        )
    return None if drawn == before else Cohort(cycle=cycle, eligible=tuple(sorted(online)), drawn=drawn)
