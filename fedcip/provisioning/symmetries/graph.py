"""What is known of each tensor in a forward pass."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from fedcip.provisioning.symmetries.wiring import Junction, Runs, Wiring, pin
from fedcip_client.data.batches import tensors_in
from fedcip_common.model.symmetry import Effect, Symmetries


class NoRuleError(Exception):
    """The operation is used in a way that its rule does not cover."""


class Flow(NamedTuple):
    """The channels of an activation. The axis is negative, so that broadcasting leaves it in place."""

    axis: int
    runs: Runs


class Trace:
    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self.wiring = Wiring()
        self.operation = 0
        # Tensors hash by identity.
        self.names: dict[Tensor, list[str]] = {}
        for name, tensor in state.items():
            if tensor.is_floating_point() and tensor.ndim:
                self.names.setdefault(tensor, []).append(name)
        self.flows: dict[Tensor, Flow | None] = {}
        """Everything computed from the weights, with None where the channels were lost sight of."""

    def flow(self, tensor: Tensor) -> Flow:
        flow = self.flows.get(tensor)
        if flow is None:
            raise NoRuleError
        return flow

    def channels(self, tensor: Tensor, axis: int) -> Runs:
        """The wires along a negative axis. They are pinned unless the tensor has its channels there."""
        flow = self.flows.get(tensor)
        if flow and flow.axis == axis:
            return flow.runs
        self.give_up(tensor)
        runs = self.wiring.start(tensor.shape[axis])
        pin(runs, unknown=tensor in self.flows or tensor in self.names)
        return runs

    def attach(
        self, tensor: Tensor | None, axis: int, runs: Runs, effect: Effect | None, epsilon: float = 0.0
    ) -> None:
        """Note that an axis of a state-dict tensor lies along these wires."""
        if tensor is None:
            return
        if tensor not in self.names:
            raise NoRuleError
        use = self.wiring.uses[self.names[tensor][0]].setdefault(self.operation, {})
        use.setdefault(axis % tensor.ndim, []).append(Junction(runs, effect, epsilon))

    def give_up(self, tensor: Tensor) -> None:
        if flow := self.flows.get(tensor):
            pin(flow.runs, unknown=True)
        if tensor in self.names:
            self.wiring.opaque.add(self.names[tensor][0])

    def finish(self, output: object) -> Symmetries:
        for tensor in tensors_in(output):
            if flow := self.flows.get(tensor):
                pin(flow.runs)
        return self.wiring.symmetries({names[0]: names for names in self.names.values()})
