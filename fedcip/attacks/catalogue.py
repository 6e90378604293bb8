"""The attacks that `fedcip attack` stages."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import torch

from fedcip.attacks import attention, edits, informed
from fedcip.attacks.attacker import Attacker
from fedcip.attacks.disguise import disguise
from fedcip_common.model.layout import Weights

Step = Callable[[Weights], Weights]


@dataclass(frozen=True)
class Attack:
    name: str
    make: Callable[[Sequence[Weights]], Weights]
    """Takes one model of each leaker's."""
    leakers: int = 1
    as_onnx: bool = False


def catalogue(attacker: Attacker, epochs: int) -> list[Attack]:
    """Those that suit the model."""
    rng, is_classifier = attacker.rng, attacker.example is not None
    attacks = [
        *_blind(attacker, epochs),
        *_informed(attacker, epochs),
        *_of_transformers(attacker, epochs),
        Attack("average-2", edits.average, leakers=2),
        Attack("average-5", edits.average, leakers=5),
        Attack("splice-5", lambda copies: edits.splice(copies, rng), leakers=5),
        *[_alone("distil", partial(attacker.distil, epochs=epochs))] * is_classifier,
        _alone("trained-alone", lambda _: attacker.alone(attacker.leaker, attacker.history)),
    ]
    return [each for each in attacks if isinstance(attacker.example, torch.Tensor) or not each.as_onnx]


def _alone(name: str, *steps: Step, as_onnx: bool = False) -> Attack:
    return Attack(name, lambda copies: reduce(lambda held, step: step(held), steps, copies[0]), 1, as_onnx)


def _disguised(attacker: Attacker, **kinds: bool) -> Step:
    return lambda weights: disguise(attacker.whole(weights), attacker.terms.symmetries, attacker.rng, **kinds)


def _briefly(attacker: Attacker, epochs: int) -> Step:
    return partial(attacker.fine_tune, optimizer=None, epochs=max(1, epochs // 10))


def _blind(attacker: Attacker, epochs: int) -> Iterator[Attack]:
    rng, layout = attacker.rng, attacker.terms.layout
    erased = partial(edits.erase_marks, layout=layout, positions=attacker.marked_positions, rng=rng)
    yield _alone("none")
    for percent in (50, 80, 90, 99):
        yield _alone(f"prune-{percent}", partial(edits.prune, share=percent / 100))
    for bits in (8, 4, 2):
        yield _alone(f"quantise-{bits}", partial(edits.quantise, bits=bits))
    for strength in (0.5, 2):
        yield _alone(f"noise-{strength}", partial(edits.add_noise, strength=strength, rng=rng))
    for rank in (32, 10):
        yield _alone(f"rank-{rank}", partial(edits.cut_rank, rank=rank))
    yield _alone("fine-tune-sgd", partial(attacker.fine_tune, optimizer="sgd", epochs=epochs))
    yield _alone("fine-tune-adam", partial(attacker.fine_tune, optimizer="adam", epochs=epochs))
    yield _alone("shuffle", _disguised(attacker, flip=False, rescale=False))
    yield _alone("flip", _disguised(attacker, shuffle=False, rescale=False))
    yield _alone("rescale", _disguised(attacker, shuffle=False, flip=False))
    yield _alone("shuffle-flip-rescale", _disguised(attacker))
    yield _alone("erase-marks", erased)
    yield _alone("onnx", as_onnx=True)
    steps = erased, partial(edits.prune, share=0.5), _briefly(attacker, epochs), _disguised(attacker)
    yield _alone("combined", *steps, partial(edits.quantise, bits=4), as_onnx=True)


def _informed(attacker: Attacker, epochs: int) -> Iterator[Attack]:
    base, retrained = attacker.base, _briefly(attacker, epochs)
    fresh = {name: attacker.fresh[name] for name in base}

    def of_change(edit: Step) -> Step:
        return partial(informed.edit_change, base=base, edit=edit)

    def noisiest(others: Weights, share: float, weights: Weights) -> Weights:
        earlier = [each for each in attacker.deliveries(2) if not _is_same(each, weights)]
        return informed.replace_noisiest(weights, earlier[-1] if earlier else base, others, share)

    def projected(share: float, weights: Weights) -> Weights:
        return of_change(partial(informed.project, moments=attacker.input_moments(weights), share=share))(
            weights
        )

    def cancelled(weights: Weights) -> Weights:
        """In every other layer, the difference from another model of its own is turned round."""
        (other,) = attacker.deliveries(1) or [weights]
        return weights | {n: (2 * other[n] - weights[n]).astype(np.float32) for n in list(base)[::2]}

    for percent in (10, 50):
        yield _alone(f"restore-noisy-{percent}", partial(noisiest, fresh, percent / 100))
    yield _alone("zero-noisy-10", partial(noisiest, {name: 0 * each for name, each in base.items()}, 0.1))
    for percent in (50, 90, 99):
        restored = partial(informed.replace_largest, others=fresh, share=percent / 100)
        yield _alone(f"restore-largest-{percent}", restored)
        yield _alone(f"retrain-largest-{percent}", restored, retrained)
    yield _alone("retrain-all", lambda weights: weights | fresh, retrained)
    for rank in (32, 8, 2):
        yield _alone(f"change-rank-{rank}", of_change(partial(edits.cut_rank, rank=rank)))
    for percent in (10, 1):
        yield _alone(f"change-top-{percent}", of_change(partial(informed.keep_largest, share=percent / 100)))
    yield _alone("change-signs", of_change(informed.keep_signs))
    yield _alone("change-noise", of_change(partial(edits.add_noise, strength=1, rng=attacker.rng)))
    yield _alone("change-denoise", of_change(informed.denoise))
    if attacker.example is not None:
        yield _alone("change-project-25", partial(projected, 0.25))
    yield _alone(
        "interpolate", of_change(lambda change: {name: each / np.float32(2) for name, each in change.items()})
    )
    yield _alone("cancel", cancelled)
    cut = of_change(partial(edits.cut_rank, rank=8))
    yield _alone("informed", cut, retrained, _disguised(attacker))
    yield _alone("cut-and-tune", cut, partial(attacker.fine_tune, optimizer="adam", epochs=epochs))


def _is_same(first: Weights, second: Weights) -> bool:
    return all(np.array_equal(values, second[name]) for name, values in first.items())


def _of_transformers(attacker: Attacker, epochs: int) -> Iterator[Attack]:
    adapters, rng = attacker.terms.adapters, attacker.rng
    layers = list(attention.attention_layers(attacker.new_model(), adapters))

    turned = partial(attention.rotate_adapters, adapters=adapters, rng=rng)

    def merged(weights: Weights) -> Weights:
        return attention.merge_adapters(attacker.whole(weights), adapters)

    if adapters:
        yield _alone("rotate-adapters", turned)
    if not all(each.scale for each in adapters):
        return
    if adapters:
        yield _alone("merge", merged)
        yield _alone("merge-quantise-8", merged, partial(edits.quantise, bits=8))
    if layers:
        rotated, shuffled, dropped = (
            partial(step, layers=layers, rng=rng)
            for step in (attention.rotate_attention, attention.shuffle_stream, attention.drop_heads)
        )
        yield _alone("drop-heads", merged, dropped)
        yield _alone("rotate-attention", merged, rotated)
        yield _alone("shuffle-stream", merged, shuffled)
        if adapters:
            yield _alone(
                "shuffle-stream-unmerged", attacker.whole, turned, partial(shuffled, adapters=adapters)
            )
        yield _alone("rotate-shuffle", merged, rotated, shuffled)
        yield _alone("rotate-shuffle-tuned", _briefly(attacker, epochs), merged, rotated, shuffled)
