"""Turns what a training or evaluation function returns into the metrics that may leave a member. No I/O."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from fedcip_common.config.steering import Evaluation
from fedcip_common.errors import InputError

DIGITS = 6
LARGEST = 1e99


def of_evaluation(result: object, declared: Evaluation) -> dict[str, float]:
    """Undeclared and undefined ones too. Raises InputError if it is no metrics."""
    if declared.metrics is not None or isinstance(result, Mapping):
        return _named("task.evaluate", result, declared.names)
    with suppress(InputError):
        accuracy = _named("task.evaluate", result, ["accuracy"])
        if not any(each < 0 or each > 1 for each in accuracy.values()):
            return accuracy
    raise InputError(
        f"task.evaluate returned {result!r:.80}. One number from 0 to 1 is the accuracy. For anything else, "
        "declare the names in evaluation.metrics."
    )


def of_training(result: object, declared: Evaluation) -> dict[str, float]:
    """A training function need not return metrics, unless some are declared."""
    try:
        return _named("task.train", result, declared.train_names)
    except InputError:
        if declared.train_metrics:
            raise
        return {}


def sendable(figures: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """Those that are declared and defined."""
    return {
        name: float(f"{figures[name]:.{DIGITS}g}")
        for name in names
        if abs(figures.get(name, LARGEST)) < LARGEST
    }


def _named(source: str, result: Any, names: Sequence[str]) -> dict[str, float]:
    try:
        if not isinstance(result, Mapping):
            result = dict(zip(names, result if isinstance(result, tuple | list) else [result], strict=True))
        return {str(name): _number(value) for name, value in result.items()}
    except TypeError, ValueError, RuntimeError:
        raise InputError(
            f"{source} must return a dict of numbers, or one number for each of {list(names)}, not "
            f"{result!r:.80}."
        ) from None


def _number(value: Any) -> float:
    if isinstance(value, str):
        raise TypeError
    return float("nan") if value is None else float(value.item() if hasattr(value, "item") else value)
