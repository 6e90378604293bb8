"""Shortens each input's gradient in a way that keeps inner products.

A dense or convolutional layer's gradient is made of its input and its output's gradient. One pass gives those
for a whole batch, and they are narrowed first, so that no gradient of the layer's size is ever written out.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from math import isqrt, prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

SKETCH = 4093
NARROWED = 2**16
"""The most weights of a narrowed layer."""
_PLAIN = {each.forward for each in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}


class PlainCall(NamedTuple):
    carrier: str
    layer: Any
    input: torch.Tensor
    output: torch.Tensor

    def gradients(self, upstream: torch.Tensor, seed: int) -> torch.Tensor:
        """Of the narrowed layer, for each input. `upstream` is the output's."""
        inputs, (outs, ins, *kernel) = self.input, self.layer.weight.shape
        if getattr(self.layer, "groups", 1) == 1:
            most, axis = isqrt(NARROWED // prod(kernel)) or 1, 1 if kernel else -1
            inputs, upstream = _narrowed(inputs, axis, most, seed), _narrowed(upstream, axis, most, ~seed)
            outs, ins = min(outs, most), min(ins, most)

        def margin(weight: torch.Tensor, one: torch.Tensor, factors: torch.Tensor) -> Any:
            return (functional_call(self.layer, {"weight": weight, "bias": zeros}, one) * factors).sum()

        zeros, weight = inputs.new_zeros(outs), inputs.new_zeros(outs, ins, *kernel)
        return torch.as_tensor(vmap(grad(margin), (None, 0, 0))(weight, inputs, upstream))


@contextmanager
def plain_calls(
    model: nn.Module, carriers: Mapping[str, nn.Parameter], rows: int
) -> Iterator[list[PlainCall]]:
    """The calls of each plain layer that has a carrier to itself, and gets the batch's rows as its own."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    names = {id(each): name for name, each in carriers.items() if uses[id(each)] == 1}
    calls: list[PlainCall] = []

    def record(name: str, layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        if inputs and inputs[0].ndim >= layer.weight.ndim and len(inputs[0]) == rows:
            calls.append(PlainCall(name, layer, inputs[0].detach(), output))
        return output.clone()  # The next layer may work in place.

    with ExitStack() as hooks:
        for layer in model.modules():
            if type(layer).forward in _PLAIN and (name := names.get(id(layer.weight))):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        yield calls


def folded(gradients: torch.Tensor, seed: int) -> torch.Tensor:
    """A sketch of each, on the CPU."""
    by_stride = sorted(range(1, gradients.ndim), key=gradients.stride, reverse=True)
    flat = gradients.permute(0, *by_stride).flatten(1)  # In the order of memory, which saves a copy.
    sketches = _narrowed(flat, 1, SKETCH, seed).cpu()
    return nn.functional.pad(sketches, (0, SKETCH - sketches.shape[1])).roll(977 * seed, 1)


def _narrowed(values: torch.Tensor, axis: int, most: int, seed: int) -> torch.Tensor:
    """Along an axis, values are added up with random signs until at most so many are left."""
    count = values.shape[axis]
    signed = values.movedim(axis, -1) * _signs(count, seed, values.device)
    if count <= most:  # Signed all the same, or layers that share a sketch would have their means in common.
        return signed.movedim(-1, axis)
    sums = torch.unflatten(signed[..., count % most :], -1, (-1, most)).sum(-2)
    sums[..., : count % most] += signed[..., : count % most]
    return sums.movedim(-1, axis)


@cache
def _signs(count: int, seed: int, device: torch.device) -> torch.Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(seed), dtype=torch.int8)
    return (2 * bits - 1).to(device)
