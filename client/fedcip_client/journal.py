"""What a member keeps for itself: the causes of its errors, and its own figures of each round."""

import logging
from contextlib import suppress
from datetime import UTC, datetime

from fedcip_common.kit.kits import LOG_FILE, ClientKit
from fedcip_common.kit.progress import append_metrics, describe_figures
from fedcip_common.schema import Schema

logger = logging.getLogger(__name__)


class OwnMetrics(Schema):
    round: int | None
    """None for the final copy."""
    rounds: int
    evaluation: dict[str, float]
    training: dict[str, float]

    def describe(self) -> str:
        stage = "final copy" if self.round is None else f"round {self.round}/{self.rounds}"
        return f"{stage}  {describe_figures(self.evaluation, self.training)}"


def note_error(kit: ClientKit, kind: str, detail: str) -> None:
    with suppress(OSError), (kit.folder / LOG_FILE).open("a") as log:
        print(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {kind}: {detail}", file=log)
    logger.warning("%s: %s; see %s in its kit.", kit.secrets.name, kind, LOG_FILE)


def note_metrics(kit: ClientKit, metrics: OwnMetrics) -> None:
    with suppress(OSError):
        append_metrics(kit.folder, metrics)
    logger.info(metrics.describe())
