"""Rules for the functions that only pass channels on: activations, pooling, reshaping and arithmetic."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from fedcip.provisioning.symmetries.graph import Flow, NoRuleError, Trace
from fedcip.provisioning.symmetries.wiring import Span, limit


def channelwise(
    trace: Trace,
    out: Tensor,
    input: Tensor,
    *args: Any,
    signs: bool = False,
    magnitudes: bool = False,
    spatial: int = 0,
    **kwargs: Any,
) -> Flow:
    """A function that treats all channels alike, and mixes values only along the last `spatial` axes."""
    flow = trace.flow(input)
    if flow.axis >= -spatial or out.shape[flow.axis] != input.shape[flow.axis]:
        raise NoRuleError
    limit(flow.runs, signs=signs, magnitudes=magnitudes)
    return flow


def pad(
    trace: Trace, out: Tensor, input: Tensor, pad: Sequence[int], mode: str = "", value: Any = None
) -> Flow:
    return channelwise(trace, out, input, signs=not value, magnitudes=not value, spatial=len(pad) // 2)


def reduce(
    trace: Trace, out: Tensor, input: Tensor, dim: Any, keepdim: bool = False, *, signs: bool = True
) -> Flow:
    flow = trace.flow(input)
    axes = [axis % input.ndim - input.ndim for axis in (dim if isinstance(dim, Sequence) else [dim])]
    if flow.axis in axes or not axes or isinstance(dim, Tensor):
        raise NoRuleError
    limit(flow.runs, signs=signs, magnitudes=True)
    return Flow(flow.axis + (0 if keepdim else sum(axis > flow.axis for axis in axes)), flow.runs)


def reshape(trace: Trace, out: Tensor, input: Tensor, *_: Any, **__: Any) -> Flow:
    """The channels' axis must stay whole, and may swallow the axes after it."""
    flow = trace.flow(input)
    size, before = input.shape[flow.axis], prod(input.shape[: flow.axis])
    for axis in range(-1, -out.ndim - 1, -1):
        if prod(out.shape[:axis]) == before and out.shape[axis] % size == 0:
            return Flow(axis, tuple(Span(wire, r * out.shape[axis] // size) for wire, r in flow.runs))
    raise NoRuleError


def permute(trace: Trace, out: Tensor, input: Tensor, *order: Any, dims: Sequence[int] = ()) -> Flow:
    flow = trace.flow(input)
    dims = dims or (order[0] if isinstance(order[0], Sequence) else order)
    return Flow([dim % input.ndim for dim in dims].index(flow.axis % input.ndim) - input.ndim, flow.runs)


def transpose(trace: Trace, out: Tensor, input: Tensor, dim0: int, dim1: int) -> Flow:
    dims = list(range(input.ndim))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(trace, out, input, dims)


def getitem(trace: Trace, out: Tensor, input: Tensor, index: Any) -> Flow:
    """Plain indexing, such as taking the first token, that keeps every channel."""
    flow = trace.flow(input)
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(isinstance(item, int | slice) for item in items):
        raise NoRuleError
    items += [slice(None)] * (input.ndim - len(items))
    if items[flow.axis] != slice(None):
        raise NoRuleError
    return Flow(-sum(isinstance(item, slice) for item in items[flow.axis :]), flow.runs)


def _leading_flow(trace: Trace, operands: Sequence[Any]) -> Flow:
    for operand in operands:
        if flow := trace.flows.get(operand):
            return flow
    raise NoRuleError


def _is_uniform(trace: Trace, operand: Any, axis: int) -> bool:
    """Whether an operand is the same for every channel."""
    if not isinstance(operand, Tensor):
        return True
    if operand.ndim >= -axis and operand.shape[axis] > 1:
        return False
    if flow := trace.flows.get(operand):
        if operand.shape[flow.axis] > 1:
            raise NoRuleError
        limit(flow.runs)
    return True


def add(trace: Trace, out: Tensor, *operands: Any, alpha: float = 1) -> Flow:
    flow = _leading_flow(trace, operands)
    for operand in operands:
        if _is_uniform(trace, operand, flow.axis):
            limit(flow.runs)
        elif operand in trace.names:
            trace.attach(operand, flow.axis, flow.runs, "multiply")
        else:
            trace.wiring.join(flow.runs, trace.channels(operand, flow.axis))
    return flow


def multiply(trace: Trace, out: Tensor, first: Any, second: Any, *, divide: bool = False) -> Flow:
    """The product keeps the scale of its first factor that has channels. The other must not be scaled."""
    flow = trace.flow(first) if divide else _leading_flow(trace, (first, second))
    other = second if trace.flows.get(first) else first
    if _is_uniform(trace, other, flow.axis):
        return flow
    if other in trace.names:
        trace.attach(other, flow.axis, flow.runs, None)
    else:
        runs = trace.channels(other, flow.axis)
        trace.wiring.join(flow.runs, runs, scale=False)
        limit(runs)
    return flow


def concatenate(trace: Trace, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> Flow:
    axis = _leading_flow(trace, tensors).axis
    if dim % out.ndim - out.ndim != axis:
        return add(trace, out, *tensors)
    return Flow(axis, tuple(run for tensor in tensors for run in trace.channels(tensor, axis)))


_linear = partial(channelwise, signs=True, magnitudes=True)
_rectifying = partial(channelwise, magnitudes=True)

RULES: dict[str, Callable[..., Flow]] = {
    "clone contiguous detach float to neg interpolate dropout dropout1d dropout2d dropout3d": _linear,
    "relu leaky_relu": _rectifying,
    "tanh softsign": partial(channelwise, signs=True),
    "celu elu gelu hardsigmoid hardswish hardtanh mish relu6 selu sigmoid silu softplus": channelwise,
    "softmax log_softmax": channelwise,
    **{f"avg_pool{n}d adaptive_avg_pool{n}d": partial(_linear, spatial=n) for n in (1, 2, 3)},
    **{f"max_pool{n}d adaptive_max_pool{n}d": partial(_rectifying, spatial=n) for n in (1, 2, 3)},
    "pad": pad,
    "mean sum": reduce,
    "amax max": partial(reduce, signs=False),
    "flatten reshape squeeze unflatten unsqueeze view": reshape,
    "permute": permute,
    "transpose": transpose,
    "getitem": getitem,
    "add iadd radd sub isub rsub": add,
    "mul imul rmul": multiply,
    "div truediv itruediv": partial(multiply, divide=True),
    "cat concat": concatenate,
}
