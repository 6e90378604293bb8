"""Watches the torch functions that a model calls.

Unlike symbolic tracing, this sees real shapes, follows Python control flow and looks inside torch's modules.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedcip.provisioning.symmetries import layers, operations
from fedcip.provisioning.symmetries.graph import Flow, NoRuleError, Trace
from fedcip_client.data.batches import tensors_in

RULES: dict[str, Callable[..., Flow]] = {
    name: rule for names, rule in (layers.RULES | operations.RULES).items() for name in names.split()
}
"""A rule takes the trace, the result and the function's own arguments, and returns the result's channels."""


class Recorder(TorchFunctionMode):
    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.trace = Trace(state)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.strip("_")
        outputs = list(tensors_in(args[0] if name == "setitem" else result))
        trace = self.trace
        inputs = [t for t in tensors_in((args, kwargs)) if t in trace.flows or t in trace.names]
        if outputs and inputs:
            trace.operation += 1
            flow = None
            try:
                if name not in RULES:
                    raise NoRuleError
                flow = RULES[name](trace, outputs[0], *args, **(kwargs or {}))
            except NoRuleError, TypeError:  # A TypeError is an overload that the rule does not take.
                for tensor in inputs:
                    trace.give_up(tensor)
            trace.flows |= dict.fromkeys(outputs) | {outputs[0]: flow}
        return result
