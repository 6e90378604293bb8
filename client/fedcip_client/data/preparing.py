"""Turns a table's features into a model's inputs, the same way at every member, and back. No I/O."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedcip_client.data.tables import MOST_CATEGORIES, Rows
from fedcip_common.errors import InputError
from fedcip_common.kit.preparation import Category, Number, Preparation
from fedcip_common.model.layout import Floats


def fit(parts: Sequence[Rows], scale: bool) -> Preparation:
    """From tables with the same columns."""
    columns = (
        _fitted(pd.concat([each.features[name] for each in parts]), scale) for name in parts[0].features
    )
    targets = pd.concat([each.targets for each in parts if each.targets is not None]).rename(parts[0].label)
    target = _number(targets, scale) if targets.dtype.kind == "f" else None
    return Preparation(columns=tuple(columns), label=parts[0].label, target=target)


def _fitted(column: pd.Series[Any], scale: bool) -> Number | Category:
    if column.dtype.kind == "f":
        return _number(column, scale)
    if len(values := sorted(column.unique())) > MOST_CATEGORIES:
        raise InputError(
            f"The column {column.name!r} has {len(values):,} categories, and the limit is "
            f"{MOST_CATEGORIES:,}."
        )
    return Category(name=str(column.name), values=tuple(values))


def _number(column: pd.Series[float], scale: bool) -> Number:
    from sklearn.preprocessing import StandardScaler  # Costs a second, which members need not pay.

    if column.isna().all():
        raise InputError(f"The column {column.name!r} is empty. Put it in task.ignore-columns.")
    scaler = StandardScaler().fit(column.to_numpy()[:, None])
    mean = float(scaler.mean_[0])
    spread = (
        float(scaler.scale_[0]) if column.max() > column.min() else max(abs(mean), 1)
    )  # It may vary elsewhere.
    centre, spread = (mean, spread) if scale else (0, 1)
    return Number(
        name=str(column.name), centre=centre, scale=spread, fill=mean, flags_gaps=bool(column.isna().any())
    )


def inputs_of(rows: Rows, preparation: Preparation) -> Floats:
    spans = list(_spans(preparation))
    inputs = np.zeros((spans[-1][1].stop, len(rows.features)), np.float32)
    for column, span in spans:
        values = rows.features[column.name]
        if isinstance(column, Category):
            codes = pd.Index(column.values).get_indexer(pd.Index(values))
            inputs[span] = codes == np.arange(len(column.values))[:, None]
            continue
        if (is_gap := values.isna()).any() and column.fill is None:
            raise InputError(
                f"{rows.table.where(is_gap.idxmax())}: {column.name} is blank, and this federation takes no "
                "gaps."
            )
        inputs[span.start] = (values.fillna(column.fill or 0) - column.centre) / column.scale
        inputs[span][1:] = is_gap
    return np.ascontiguousarray(inputs.T)


def strangers(rows: Rows, preparation: Preparation) -> Iterator[str]:
    """Says which categories the federation does not know. Raises InputError if they are most of a column."""
    for column in preparation.columns:
        if isinstance(column, Category):
            values = rows.features[column.name]
            if len(unknown := values[~values.isin([*column.values, ""])]):
                found = (
                    f"{len(unknown):,} rows have a {column.name} that the federation does not know, such as "
                    f"{unknown.iloc[0]!r:.40}"
                )
                if len(unknown) > max(len(values) / 2, 10):
                    raise InputError(
                        f"{rows.table.source}: {found}. It knows {', '.join(map(repr, column.values[:10]))}."
                    )
                yield f"{found}. That column tells the model nothing there."


def record_of(inputs: Floats, preparation: Preparation) -> dict[str, float | str | None]:
    """The row of a table that gives these inputs. None is a gap."""
    record: dict[str, float | str | None] = {}
    for column, span in _spans(preparation):
        if isinstance(column, Category):
            record[column.name] = column.values[inputs[span].argmax()] or None if inputs[span].any() else None
        else:
            value = float(inputs[span.start]) * column.scale + column.centre
            digits = 6 - int(np.ceil(np.log10(max(abs(value), abs(column.centre), column.scale))))
            record[column.name] = None if inputs[span][1:].any() else round(value, digits)
    return record


def _spans(preparation: Preparation) -> Iterator[tuple[Number | Category, slice]]:
    start = 0
    for column in preparation.columns:
        width = len(column.values) if isinstance(column, Category) else 1 + column.flags_gaps
        yield column, slice(start, start := start + width)
