"""From matched pairs to a verdict.

The coin puts exactly half of the pairs among the triggers. For any classifier that never saw the coin,
however good, bad or odd, the number of matched pairs that fall in that half is hypergeometric. So Fisher's
one-sided p-value is exact, and needs no assumption about the data or the model.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import count
from math import comb
from typing import Any, Literal

from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.errors import InputError
from fedcip_textwm.triggers import Triggers


@dataclass(frozen=True)
class Matches:
    """How one half of the pairs fared. A pair matches when both of its documents do."""

    pairs: int
    pairs_matched: int
    documents_matched: int

    @property
    def rate(self) -> float:
        """The share of documents matched, which is the paper's figure."""
        return self.documents_matched / (2 * self.pairs)


@dataclass(frozen=True)
class Finding:
    commitment: str
    triggers: Matches
    controls: Matches
    p_value: float
    bound: float
    threshold: float | None

    @property
    def verified(self) -> bool:
        return self.p_value <= self.bound

    @property
    def verdict(self) -> Literal["verified", "no-evidence"]:
        return "verified" if self.verified else "no-evidence"

    @property
    def threshold_met(self) -> bool | None:
        """The paper's rule. It has no bound on false claims, so it never decides the verdict."""
        return None if self.threshold is None else self.triggers.rate >= self.threshold

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": "fedcip-text-finding/1",
            "verdict": self.verdict,
            "trigger_rate": self.triggers.rate,
            "control_rate": self.controls.rate,
            **asdict(self),
            "threshold_met": self.threshold_met,
        }


def fewest_pairs(bound: float = DEFAULT_BOUND) -> int:
    """The fewest trigger pairs with which a perfect result reaches `bound`."""
    if not 0 < bound <= 0.05:
        raise InputError(f"The bound must be above 0 and at most 0.05, not {bound}.")
    return next(pairs for pairs in count(1) if 1 / comb(2 * pairs, pairs) <= bound)


def fisher(pairs: int, triggers: int, controls: int) -> float:
    """The chance that a fair coin gives the triggers at least this many of the matched pairs."""
    from scipy.stats import hypergeom  # Takes half a second, which a refusal should not wait for.

    return float(hypergeom.sf(triggers - 1, 2 * pairs, triggers + controls, pairs))


def judge(triggers: Triggers, matched: Sequence[int], bound: float, threshold: float | None) -> Finding:
    """`matched` says, for each pair, how many of its two documents got their exchanged label."""

    def half(side: bool) -> Matches:
        counts = [each for each, coin in zip(matched, triggers.coin, strict=True) if coin == side]
        return Matches(len(counts), counts.count(2), sum(counts))

    trained, controls = half(True), half(False)
    p_value = fisher(trained.pairs, trained.pairs_matched, controls.pairs_matched)
    return Finding(triggers.commitment, trained, controls, p_value, bound, threshold)
