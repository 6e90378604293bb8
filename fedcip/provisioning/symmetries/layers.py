"""Rules for the functions that take weights. Their parameters are named as in `torch.nn.functional`."""

from collections.abc import Callable, Sequence
from functools import partial
from math import lcm
from typing import Any

from torch import Tensor

from fedcip.provisioning.symmetries.graph import Flow, NoRuleError, Trace
from fedcip.provisioning.symmetries.wiring import Runs, limit


def _produce(trace: Trace, runs: Runs, weight: Tensor | None, bias: Tensor | None, axis: int = 0) -> Runs:
    trace.attach(weight, axis, runs, "multiply")
    trace.attach(bias, axis if bias is not None and bias.ndim > 1 else 0, runs, "multiply")
    if weight is None:
        limit(runs)
    return runs


def linear(
    trace: Trace, out: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None, *, rows: int = 0
) -> Flow:
    """Also a convolution. `rows` is the axis of the weight that holds the output channels."""
    if weight.ndim < 2:
        raise NoRuleError
    axis = 1 - weight.ndim
    trace.attach(weight, 1 - rows, trace.channels(input, axis), "divide")
    return Flow(axis, _produce(trace, trace.wiring.start(weight.shape[rows]), weight, bias, rows))


def matmul(trace: Trace, out: Tensor, input: Tensor, other: Tensor) -> Flow:
    if other.ndim != 2:
        raise NoRuleError
    return linear(trace, out, input, other, rows=1)


def convolution(
    trace: Trace,
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *_: Any,
    rows: int = 0,
    **__: Any,
) -> Flow:
    axis = 1 - weight.ndim
    if (input.shape[axis], out.shape[axis]) == (weight.shape[1 - rows], weight.shape[rows]):
        return linear(trace, out, input, weight, bias, rows=rows)
    if weight.shape[1] != 1 or input.shape[axis] != out.shape[axis]:
        raise NoRuleError  # Grouped, but not depthwise.
    runs = trace.channels(input, axis)
    trace.attach(weight, 0, runs, "divide")
    return Flow(axis, _produce(trace, trace.wiring.follow(runs), weight, bias))


def embedding(trace: Trace, out: Tensor, input: Tensor, weight: Tensor, *_: Any, **options: Any) -> Flow:
    trace.give_up(input)
    runs = _produce(trace, trace.wiring.start(weight.shape[1]), weight, None, 1)
    limit(runs, signs=options.get("mode") != "max", magnitudes=options.get("max_norm") is None)
    return Flow(-1, runs)


def batch_norm(
    trace: Trace,
    out: Tensor,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **_: Any,
) -> Flow:
    """Also InstanceNorm."""
    axis = 1 - input.ndim
    runs = trace.channels(input, axis)
    trace.attach(running_mean, 0, runs, "multiply")
    trace.attach(running_var, 0, runs, "variance", eps)
    trace.attach(weight, 0, runs, "sign")
    limit(runs, signs=weight is not None, magnitudes=running_var is not None)
    return Flow(axis, _produce(trace, trace.wiring.follow(runs), weight, bias))


def group_norm(
    trace: Trace,
    out: Tensor,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
) -> Flow:
    axis = 1 - input.ndim
    runs = trace.channels(input, axis)
    if num_groups > 1 and (len(runs) > 1 or runs[0].wire.size % num_groups):
        raise NoRuleError
    if num_groups < input.shape[axis]:
        runs[0].wire.parts = lcm(runs[0].wire.parts, num_groups)
    limit(runs)
    return Flow(axis, _produce(trace, trace.wiring.follow(runs), weight, bias))


def layer_norm(
    trace: Trace,
    out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> Flow:
    """Also RMSNorm."""
    axis = -len(normalized_shape)
    runs = trace.channels(input, axis)
    limit(runs)
    return Flow(axis, _produce(trace, trace.wiring.follow(runs), weight, bias))


def prelu(trace: Trace, out: Tensor, input: Tensor, weight: Tensor) -> Flow:
    flow = trace.flow(input)
    if weight.numel() > 1:
        trace.attach(weight, 0, trace.channels(input, 1 - input.ndim), None)
    limit(flow.runs, magnitudes=True)
    return flow


def attention(
    trace: Trace, out: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **_: Any
) -> Flow:
    """Follows the channels into and out of attention. What the heads allow between the two stays unknown."""
    in_weight, out_weight, out_bias = rest[2], rest[8], rest[9]
    if in_weight not in trace.names or out_weight not in trace.names:
        raise NoRuleError
    runs = trace.channels(query, -1)
    for other in (key, value):
        trace.wiring.join(runs, trace.channels(other, -1))
    trace.attach(in_weight, 1, runs, "divide")
    trace.wiring.unknown |= {trace.names[in_weight][0], trace.names[out_weight][0]}
    return Flow(-1, _produce(trace, trace.wiring.start(out_weight.shape[0]), out_weight, out_bias))


RULES: dict[str, Callable[..., Flow]] = {
    "linear": linear,
    "matmul mm": matmul,
    "conv1d conv2d conv3d": convolution,
    "conv_transpose1d conv_transpose2d conv_transpose3d": partial(convolution, rows=1),
    "embedding embedding_bag": embedding,
    "batch_norm instance_norm": batch_norm,
    "group_norm": group_norm,
    "layer_norm rms_norm": layer_norm,
    "prelu": prelu,
    "multi_head_attention_forward": attention,
}
