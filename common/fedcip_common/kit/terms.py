"""What a federation has agreed on. Every kit holds the same file, and the ledger opens with its digest."""

from typing import Literal

import numpy as np
from pydantic import Field

from fedcip_common.config.models import Federation, Watermark
from fedcip_common.config.schedule import Schedule
from fedcip_common.config.steering import Evaluation, Objective, Steering, Training
from fedcip_common.crypto.keys import AuditSecret
from fedcip_common.ledger.history import KEPT, History
from fedcip_common.model.layout import Floats, Integers, Layout, Weights
from fedcip_common.model.symmetry import Symmetries
from fedcip_common.schema import Schema
from fedcip_common.watermark.marks import MarkPlan, regions

MOST_RETAINED = 32
RETAINED_BLOCKS = 160
"""About 70 MB."""


class Adapter(Schema):
    """A low-rank pair that can be merged into a frozen weight, as `base + scale * up @ down`."""

    base: str
    down: str
    up: str
    scale: float | None = None
    """None if it could not be measured."""
    turned: bool = False
    """Whether the base is stored transposed."""

    def change(self, weights: Weights) -> Floats:
        """What merging adds to the base. Zero if the scale is unknown."""
        product: Floats = np.float32(self.scale or 0) * (weights[self.up] @ weights[self.down])
        return product.T if self.turned else product


class Predecessor(Schema):
    """The federation from whose final model a successor starts."""

    commitment: bytes
    checkpoint: int


class Terms(Schema):
    """Public: no key, weight or path."""

    format: Literal["fedcip-terms/1", "fedcip-terms/2"] = "fedcip-terms/2"
    model: str
    sample_shape: tuple[int, ...]
    labels: tuple[str, ...]
    """In the order of the model's outputs."""
    columns: tuple[str, ...] = ()
    """Of a table, in the order of the model's inputs."""
    objective: Objective = "classification"
    federation: Federation
    training: Training
    evaluation: Evaluation = Evaluation()
    """These three are as the run began. See `steering`."""
    watermark: Watermark
    marks: MarkPlan
    layout: Layout
    symmetries: Symmetries
    adapters: tuple[Adapter, ...] = ()
    initial_digest: bytes
    """Of the owner's file of initial weights, which holds the adapters' bases and anchors too."""
    key_id: bytes
    owner_key: bytes
    server_key: bytes
    after: Predecessor | None = None
    code: dict[str, bytes] = Field(default_factory=dict)
    """The SHA-256 of each file in a kit's folder of code."""

    @property
    def retained(self) -> int:
        """How many of the newest checkpoints are kept. A small model's fingerprints are too short to be
        found in an edited training delivery without them."""
        fitting = min(MOST_RETAINED, RETAINED_BLOCKS // len(self.layout.blocks)) * self.watermark.fingerprint
        return max(KEPT, fitting)

    def steering(self, history: History | None = None) -> Steering:
        """The settings in force at the end of this history, or else at the start."""
        if history and history.amendments:
            return history.amendments[-1].settings
        return self.federation.steering(self.training, self.evaluation)

    def schedule(self, rounds: int) -> Schedule:
        return Schedule(rounds, self.federation.cycle_rounds, self.federation.rounds)

    def regions(self, secret: AuditSecret, count: int) -> Integers:
        """The positions of the first `count` members' marks, one member to a row."""
        return regions(secret.region_key, self.layout, self.marks.bits, count)
