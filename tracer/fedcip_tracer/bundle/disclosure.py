"""What the owner gives an arbiter in confidence, so that the arbiter can repeat an audit.

It is a safetensors file with each federation's audit secret, file of initial weights, owner's copy
and earlier checkpoints.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fedcip_common.crypto import keys
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.kits import INITIAL_FILE
from fedcip_common.kit.relatives import find_family
from fedcip_common.kit.terms import Terms
from fedcip_common.ledger.file import Ledger
from fedcip_common.model.layout import Tensor, Weights
from fedcip_tracer.bundle.archive import Bundle, Cited, prefix, weights_digest
from fedcip_tracer.evidence import Evidence, Scope, open_evidence, open_scope

FORMAT = "fedcip-disclosure/1"
COPY = "copy/"


def write_disclosure(
    path: Path, bundle: Bundle, federations: Sequence[Path], handovers: Sequence[Path]
) -> None:
    kits = {kit.secrets.commitment: kit for kit in find_family(federations).kits}
    stores = [each for each in (*handovers, federations[0] / "tracer") if (each / "handovers").is_dir()]
    scope = open_scope(federations, [each for each in handovers if each not in stores])
    opened = {each.ledger.opening.commitment: each for each in scope.federations}
    tensors: dict[str, NDArray[np.generic]] = {}
    for index, (cited, (terms, ledger)) in enumerate(
        zip(bundle.statement.federations, bundle.federations, strict=True)
    ):
        if not (evidence := opened.get(ledger.opening.commitment)):
            more = f" Give {cited.name!r} as another --federation." if cited.name else ""
            raise InputError(f"The bundle is another federation's.{more}")
        folder = kits[ledger.opening.commitment].folder
        tensors[f"{prefix(index)}secret"] = np.frombuffer(evidence.secret.key, np.uint8)
        tensors[f"{prefix(index)}initial"] = np.frombuffer((folder / INITIAL_FILE).read_bytes(), np.uint8)
        pattern = f"handovers*/{ledger.head.entries:07}-{ledger.head.digest.hex()[:8]}*"
        copies = (open_evidence(folder, copy) for store in stores for copy in store.glob(pattern))
        for each in chain([evidence], copies):
            if (weights := _cited_weights(each, _models(cited, terms))) is not None:
                tensors |= {prefix(index) + name: values for name, values in weights.items()}
                break
        else:
            raise InputError(
                "The bundle was made with another checkpoint than this hand-over's. Give the tracer's store "
                "as --handover: it keeps each copy that a bundle cites."
            )
    write_durably(path, safetensors.numpy.save(tensors, {"format": FORMAT}))


def _cited_weights(
    evidence: Evidence, models: Mapping[str, tuple[Sequence[Tensor], bytes]]
) -> Weights | None:
    """Those of the models that a bundle cites, if this hand-over has them all."""
    held = {COPY: evidence.owners_copy} | {_earlier(n): each for n, each in evidence.earlier().items()}
    weights = Weights()
    for start, (parts, digest) in models.items():
        if not (model := held.get(start)) or weights_digest(parts, model) != digest:
            return None
        weights |= {start + name: np.ascontiguousarray(each) for name, each in model.items()}
    return weights


def read_disclosure(path: Path, bundle: Bundle) -> Scope:
    """Raises InputError unless each secret opens its commitment, and the weights are those signed."""
    try:
        with safe_open(path, "numpy") as file:
            if (file.metadata() or {}).get("format") != FORMAT:
                raise InputError(f"{path} is no disclosure that this release knows.")
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or no disclosure: {error}.") from None
    federations = (
        _evidence(path, _under(prefix(index), tensors), cited, *bundle.federations[index])
        for index, cited in enumerate(bundle.statement.federations)
    )
    return Scope(tuple(federations), bundle.statement.missing)


def _earlier(number: int) -> str:
    return f"checkpoint-{number}/"


def _models(cited: Cited, terms: Terms) -> dict[str, tuple[Sequence[Tensor], bytes]]:
    """The tensors and the digest of each model that the bundle cites, by the start of its names."""
    copy = {COPY: (terms.layout.packed, cited.owners_copy)} if cited.owners_copy else {}
    return {**copy, **{_earlier(n): (terms.layout.carriers, digest) for n, digest in cited.earlier.items()}}


def _under(start: str, tensors: Weights) -> Weights:
    return {name.removeprefix(start): values for name, values in tensors.items() if name.startswith(start)}


def _evidence(path: Path, tensors: Weights, cited: Cited, terms: Terms, ledger: Ledger) -> Evidence:
    secret, initial = (tensors[name].tobytes() if name in tensors else b"" for name in ("secret", "initial"))
    # The commitment is over the secret and the terms' digest end to end, so the length is part of the check.
    if len(secret) != keys.KEY_BYTES or keys.digest(initial) != terms.initial_digest:
        raise InputError(f"{path} does not hold this federation's secret and initial weights.")
    for start, (parts, digest) in _models(cited, terms).items():
        model = _under(start, tensors)
        shapes = {name: values.shape for name, values in model.items()}
        if shapes != {each.name: each.shape for each in parts} or weights_digest(parts, model) != digest:
            raise InputError(f"{path} does not hold the owner's copy with which the bundle was made.")
    return Evidence(
        terms,
        ledger,
        keys.AuditSecret(secret),
        safetensors.numpy.load(initial),
        _under(COPY, tensors) if cited.owners_copy else None,
        cited.copy_is_current,
        cited.enrolled,
        cited.name,
        lambda: {number: _under(_earlier(number), tensors) for number in cited.earlier},
        cited.ordered,
    )
