"""The attacks that `fedcip attack` stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedcip.attacks import edits
from fedcip.attacks.attacker import Attacker
from fedcip.attacks.disguise import disguise
from fedcip_common.model.layout import Weights


@dataclass(frozen=True)
class Attack:
    name: str
    make: Callable[[Sequence[Weights]], Weights]
    """Takes the final copies of the leakers."""
    leakers: int = 1
    as_onnx: bool = False


def catalogue(attacker: Attacker, epochs: int) -> list[Attack]:
    rng, terms = attacker.rng, attacker.terms

    def alone(name: str, *steps: Callable[[Weights], Weights], as_onnx: bool = False) -> Attack:
        def make(copies: Sequence[Weights]) -> Weights:
            weights = copies[0]
            for step in steps:
                weights = step(weights)
            return weights

        return Attack(name, make, as_onnx=as_onnx)

    def disguised(
        shuffle: bool = True, flip: bool = True, rescale: bool = True
    ) -> Callable[[Weights], Weights]:
        return lambda weights: disguise(
            weights, terms.symmetries, rng, shuffle=shuffle, flip=flip, rescale=rescale
        )

    def erased(weights: Weights) -> Weights:
        return edits.erase_marks(weights, terms.layout, attacker.marked_positions, rng)

    attacks = [
        alone("none"),
        alone("prune-50", lambda weights: edits.prune(weights, 0.5)),
        alone("prune-80", lambda weights: edits.prune(weights, 0.8)),
        alone("prune-90", lambda weights: edits.prune(weights, 0.9)),
        alone("prune-99", lambda weights: edits.prune(weights, 0.99)),
        alone("quantise-8", lambda weights: edits.quantise(weights, 8)),
        alone("quantise-4", lambda weights: edits.quantise(weights, 4)),
        alone("quantise-2", lambda weights: edits.quantise(weights, 2)),
        alone("noise-0.5", lambda weights: edits.add_noise(weights, 0.5, rng)),
        alone("noise-2", lambda weights: edits.add_noise(weights, 2, rng)),
        alone("rank-32", lambda weights: edits.cut_rank(weights, 32)),
        alone("rank-10", lambda weights: edits.cut_rank(weights, 10)),
        alone("fine-tune-sgd", lambda weights: attacker.fine_tune(weights, "sgd", epochs)),
        alone("fine-tune-adam", lambda weights: attacker.fine_tune(weights, "adam", epochs)),
        alone("shuffle", disguised(flip=False, rescale=False)),
        alone("flip", disguised(shuffle=False, rescale=False)),
        alone("rescale", disguised(shuffle=False, flip=False)),
        alone("shuffle-flip-rescale", disguised()),
        alone("erase-marks", erased),
        alone("onnx", as_onnx=True),
        alone(
            "combined",
            erased,
            lambda weights: edits.prune(weights, 0.5),
            lambda weights: attacker.fine_tune(weights, "sgd", max(1, epochs // 10)),
            disguised(),
            lambda weights: edits.quantise(weights, 4),
            as_onnx=True,
        ),
        Attack("average-2", edits.average, leakers=2),
        Attack("average-5", edits.average, leakers=5),
        Attack("splice-5", lambda copies: edits.splice(copies, rng), leakers=5),
        alone("distil", lambda weights: attacker.distil(weights, epochs)),
    ]
    return [
        each
        for each in attacks
        if attacker.example is not None or not (each.as_onnx or each.name == "distil")
    ]
