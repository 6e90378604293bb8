"""Stages attacks on a federation's final copies, and audits each result as a file that turned up."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from fedcip.attacks import edits
from fedcip.attacks.attacker import Attacker
from fedcip.attacks.catalogue import Attack, catalogue
from fedcip.attacks.served import Probed, Served
from fedcip.provisioning import stored_config
from fedcip_client.weights import serialise
from fedcip_common.config.models import anchored
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import open_owner_kit
from fedcip_common.model.layout import Weights
from fedcip_common.schema import Schema
from fedcip_tracer.audit import Auditor
from fedcip_tracer.evidence import Scope, open_evidence
from fedcip_tracer.report.schema import Report, Verdict
from fedcip_tracer.suspect.loading import load_suspect

Source = Literal["final", "delivery", "average"]
"""What a leaker starts from: its final copy, its last training delivery, or all of those averaged."""


class Outcome(Schema):
    attack: str
    leakers: tuple[str, ...]
    accuracy: float | None
    verdict: Verdict
    accused: tuple[str, ...]
    candidates: tuple[str, ...]
    wmdacc: float | None
    leaker_score: float | None
    """The lowest among the leakers."""
    innocent_score: float | None
    """The highest among the others."""
    threshold: float | None
    probed: Probed | None = None
    """From its labels alone."""


def stage_attacks(
    federation: Path,
    handover: Path | None = None,
    *,
    leaker: str | None = None,
    only: Sequence[str] = (),
    source: Source = "final",
    epochs: int = 50,
    seed: int = 0,
    data: Path | None = None,
    queries: int = 0,
) -> Iterator[Outcome]:
    """The attacked models carry real members' fingerprints, so none is kept. `queries` probes each too."""
    kit, evidence = open_owner_kit(federation), open_evidence(federation, handover)
    members = list(evidence.ledger.history.members)
    leaker = leaker or members[0]
    if leaker not in members:
        raise InputError(f"{leaker} is no member. The members include {', '.join(members[:5])}.")
    config = stored_config(kit.folder)
    if data:
        key = "data_dir" if config.task.data_dir else "dataset"
        config = config.model_copy(
            update={"task": anchored(config.task.model_copy(update={key: str(data)}), Path.cwd())}
        )
    attacker, auditor = Attacker(kit, evidence, config, leaker, seed), Auditor(Scope((evidence,)))
    attacks = [each for each in catalogue(attacker, epochs) if source == "final" or each.leakers == 1]
    own, test = _own_model(attacker, source), attacker.data(leaker, whole=True)[1]
    served = Served.of(attacker, evidence) if queries and source == "final" else None

    for attack in _chosen(attacks, only):
        leakers = (leaker, *(name for name in members if name != leaker))[: attack.leakers]
        weights = attack.make([own, *map(attacker.final_copy, leakers[1:])])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, attack.name)
            if attack.as_onnx:
                attacker.export_onnx(weights, path)
            else:
                path.write_bytes(serialise(attacker.loaded(weights).state_dict()))
            report = auditor.audit([load_suspect(path)])
        outcome = _outcome(attack.name, leakers, attacker.accuracy(weights, [test]), report, source)
        if served:
            outcome = outcome.model_copy(update={"probed": served.probed(weights, leakers, queries)})
        yield outcome


def _own_model(attacker: Attacker, source: Source) -> Weights:
    if source == "final":
        return attacker.final_copy(attacker.leaker)
    if not (deliveries := attacker.deliveries(1 if source == "delivery" else None)):
        raise InputError(f"{attacker.leaker} was sent no model for training. Choose another leaker.")
    return edits.average(deliveries)


def _chosen(attacks: list[Attack], only: Sequence[str]) -> list[Attack]:
    """`prune` chooses `prune-50` and its like."""
    for word in only:
        if not any(_is_meant(attack, word) for attack in attacks):
            raise InputError(
                f"There is no attack {word!r}. Choose from {', '.join(each.name for each in attacks)}."
            )
    return [attack for attack in attacks if not only or any(_is_meant(attack, word) for word in only)]


def _is_meant(attack: Attack, word: str) -> bool:
    return f"{attack.name}-".startswith(f"{word}-")


def _outcome(
    attack: str, leakers: tuple[str, ...], accuracy: float | None, report: Report, source: Source
) -> Outcome:
    scores, threshold = report.leaks[0].final_scores, report.thresholds.final_score
    if source != "final":
        scores, threshold = report.leaks[0].training_scores, report.thresholds.training_score
    return Outcome(
        attack=attack,
        leakers=leakers,
        accuracy=accuracy,
        verdict=report.verdict,
        accused=report.accused,
        candidates=report.candidates,
        wmdacc=report.leaks[0].wmdacc,
        leaker_score=min((z for name, z in scores.items() if name in leakers), default=None),
        innocent_score=max((z for name, z in scores.items() if name not in leakers), default=None),
        threshold=threshold,
    )
