"""Leaks that a member can craft from what it was sent."""

import io
import secrets

import numpy as np
import safetensors.numpy
import torch
from PIL import Image

from fedcip.attacks.edits import average, cut_rank
from fedcip.probing.inputs import as_image
from fedcip_client.models import build_model
from fedcip_tracer.suspect.loading import Suspect
from fedcip_tracer.suspect.stored import Stored
from harness.federations import final_copy, owner, received


def in_memory(weights):
    tensors = {name: Stored(values.shape, lambda values=values: values) for name, values in weights.items()}
    return Suspect("crafted", secrets.token_hex(32), tensors)


def served(folder, weights):
    """The federation's model with these weights, or with this member's final copy."""
    if isinstance(weights, str):
        weights = safetensors.numpy.load_file(final_copy(folder, weights))
    terms = owner(folder).terms
    model = build_model(terms.model, terms.sample_shape, len(terms.labels))
    model.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    return model.eval()


def behind_jpeg(pixels, quality=75, scale=0.75):
    """As a service that shrinks and compresses what it is sent, and scales that to the model's size."""
    images = []
    for image in map(as_image, (255 * pixels).round().byte().numpy()):
        small = image.resize([round(scale * side) for side in image.size], Image.BILINEAR)
        small.save(file := io.BytesIO(), "jpeg", quality=quality)
        images.append(np.atleast_3d(Image.open(file).resize(image.size, Image.BILINEAR)).transpose(2, 0, 1))
    return torch.tensor(np.stack(images)) / 255


def sometimes_random(labels, classes, share=0.05):
    return labels.where(torch.rand(len(labels)) > share, torch.randint(classes, labels.shape))


def framing_attempts(folder, leaker, initial):
    """Models made to bring out what other members' fingerprints have left in the aggregate."""
    held = [safetensors.numpy.load_file(path) for path in received(folder, leaker)]
    final = safetensors.numpy.load_file(final_copy(folder, leaker))

    def mixed(first, second, factor):
        return {name: first[name] + factor * (first[name] - second[name]) for name in first}

    def low_rank_change(weights):
        change = cut_rank({name: weights[name] - initial[name] for name in weights}, 10)
        return {name: initial[name] + change[name] for name in weights}

    yield "final copy, all signs flipped", {name: -values for name, values in final.items()}
    for factor in (0.3, 1):  # These reverse all that training did, and with it what training fed back.
        yield f"first model against the final copy, x{factor}", mixed(initial, final, factor)
        if held:
            yield f"first model against the last delivery, x{factor}", mixed(initial, held[-1], factor)
    if not held:
        return
    mean = average(held)
    yield "delivery, all signs flipped", {name: -values for name, values in held[-1].items()}
    yield "average", mean
    yield "average, rank 10", cut_rank(mean, 10)
    yield "average, rank-10 change", low_rank_change(mean)
    for factor in (3, -5):
        yield f"final copy against the last delivery, x{factor}", mixed(final, held[-1], factor)
        if len(held) > 1:
            half = len(held) // 2
            yield f"last against first, x{factor}", mixed(held[-1], held[0], factor)
            yield (
                f"later half against earlier, x{factor}",
                mixed(average(held[half:]), average(held[:half]), factor),
            )
