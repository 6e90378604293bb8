"""Turns local training into an update of steps, on the device that trained."""

import numpy as np
import torch

from fedcip_client.weights import Flat
from fedcip_common.model.layout import Layout

CHUNK = 2**15
"""So many values at a time stay in the processor's cache, and torch wakes no other thread for them."""


def change_in_steps(
    layout: Layout, before: Flat, after: Flat, share: float, rng: np.random.Generator
) -> torch.Tensor:
    """`share * (after - before)`, by position.

    In a large cohort that is often less than a step. So it is rounded up or down at random, with the chances
    that make it right on average. Wide tensors have the precision to do without.
    """
    device = after[layout.packed[0].name].device
    # NumPy asks for huge pages. With torch's small ones, page faults take as long as all the rest.
    update = torch.from_numpy(np.empty(layout.size, np.int32))
    update = update if device.type == "cpu" else torch.empty_like(update, device=device)
    dither = torch.as_tensor(rng.random(CHUNK, np.float32), device=device)
    for tensor in layout.packed:
        old, new, steps = before[tensor.name], after[tensor.name], update[layout.spans[tensor.name]]
        if tensor.wide:
            change = share * (new.double() - old)
            steps[:], update[layout.remainders[tensor.name]] = tensor.in_two(change, torch)
            continue
        for start in range(0, tensor.size, CHUNK):
            part = slice(start, start + CHUNK)
            change = (new[part] - old[part]).mul_(share / tensor.step)
            steps[part] = change.add_(dither[: len(change)]).floor_()
    return update
