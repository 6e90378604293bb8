"""Tables of scores: each pattern against some residuals of each view of a suspect."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from fedcip_common.model.layout import Floats, Weights
from fedcip_common.watermark.fingerprints import strength_of
from fedcip_common.watermark.stamp import stamp_carriers
from fedcip_tracer.evidence import Evidence
from fedcip_tracer.residuals import Carrier, Residuals
from fedcip_tracer.scoring import Scorer, scores

Table = NDArray[np.float64]
Choose = Callable[[str, Residuals], list[Floats]]
"""Some residuals of the carrier of this name."""


def rows_of(
    carriers: dict[str, Carrier], views: list[Weights], choose: Choose
) -> Iterator[tuple[str, list[list[Floats]]]]:
    """For each carrier that any view has, some residuals of each view's. Views often share a layer."""
    for name, carrier in carriers.items():
        layers = {id(view[name]): view[name] for view in views if name in view}
        if made := {key: choose(name, Residuals(carrier, values)) for key, values in layers.items()}:
            some = next(iter(made.values()))
            nothing = [np.zeros_like(some[0])] * len(some)
            yield name, [made.get(id(view.get(name)), nothing) for view in views]


def table_of(carriers: dict[str, Carrier], scorer: Scorer, views: list[Weights], choose: Choose) -> Table:
    """A row for each pattern, and a column for each chosen residual of one view after another."""
    rows = rows_of(carriers, views, choose)
    return scores(np.sum([scorer.sums(name, [row for one in each for row in one]) for name, each in rows], 0))


def carriers_of(evidence: Evidence) -> dict[str, Carrier]:
    layout, history, copy = evidence.terms.layout, evidence.ledger.history, evidence.owners_copy
    marked = {tensor.name: indices for tensor, _, indices in layout.locate(evidence.marked_positions.ravel())}
    stamped = stamp_carriers(layout)
    return {
        tensor.name: Carrier(
            evidence.initial[tensor.name],
            copy[tensor.name] if copy else None,
            marked.get(tensor.name, np.empty(0, np.int64)),
            strength_of(level),
            tensor.step,
            tensor in stamped,
        )
        for tensor, level in zip(layout.carriers, (history.final or history.head).levels, strict=True)
    }
