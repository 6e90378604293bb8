"""The keyed choice of documents, and of the partner of each."""

from collections.abc import Iterator, Mapping, Sequence

from fedcip_textwm.triggers import rank

COMFORTABLE_PAIRS = 30
"""With this many trigger pairs, a mark is still found after a third of them are lost."""


def default_pairs(documents: int) -> int:
    """Triggers are 1% of the documents, up to the paper's 200 for IMDB. More would cost accuracy."""
    return min(100, max(COMFORTABLE_PAIRS, documents // 200))


def quotas(sizes: Mapping[str, int], pairs: int, sparing: bool) -> dict[str, int]:
    """How many documents each class gives towards `pairs` pairs.

    The classes give equally, and larger ones make up for those that cannot. None gives over half of its
    documents, nor, when `sparing`, over a tenth unless the mark would be too weak without them.
    """
    limits = {
        name: min(size // 2, max(size // 10, 2 * COMFORTABLE_PAIRS) if sparing else size)
        for name, size in sizes.items()
    }
    for level in range(pairs + 1):
        shares = {name: min(limit, level) for name, limit in limits.items()}
        total = sum(shares.values())
        if min(total // 2, total - max(shares.values())) >= pairs:
            break
    return shares


def partners(pools: Mapping[str, Sequence[int]], key: bytes) -> Iterator[tuple[int, int]]:
    """Pair the pools' documents, each with one of another class, for as long as two classes have any."""
    left = {name: list(reversed(pool)) for name, pool in pools.items() if pool}
    turn = 0
    while len(left) > 1:
        # Drawing from the fullest pools leaves no class without partners; the key breaks their ties.
        first, second = sorted(left, key=lambda name: (-len(left[name]), rank(key, f"turn {turn}", name)))[:2]
        yield left[first].pop(), left[second].pop()
        left = {name: pool for name, pool in left.items() if pool}
        turn += 1
