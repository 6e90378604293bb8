"""What the owner gives an arbiter in confidence, so that the arbiter can repeat an audit.

It is a safetensors file with the audit secret, the file of initial weights and the owner's copy.
"""

from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedcip_common import keys
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kits import INITIAL_FILE
from fedcip_tracer.bundle import Bundle, weights_digest
from fedcip_tracer.evidence import Evidence, open_evidence, open_owner_kit

FORMAT = "fedcip-disclosure/1"
COPY = "copy/"


def write_disclosure(path: Path, bundle: Bundle, federation: Path, handover: Path | None) -> None:
    evidence, initial = open_evidence(federation, handover), open_owner_kit(federation).folder / INITIAL_FILE
    if evidence.ledger.opening != bundle.ledger.opening:
        raise InputError("The bundle is another federation's.")
    tensors = {
        "secret": np.frombuffer(evidence.secret.key, np.uint8),
        "initial": np.frombuffer(initial.read_bytes(), np.uint8),
    }
    if wanted := bundle.statement.owners_copy:
        copy = evidence.owners_copy
        if copy is None or weights_digest(evidence.terms.layout, copy) != wanted:
            raise InputError(
                "The bundle was made with another checkpoint than this hand-over's. Give --handover the "
                f"folder handovers/{bundle.ledger.head.entries:07}-* in the tracer's store."
            )
        tensors |= {COPY + name: np.ascontiguousarray(values) for name, values in copy.items()}
    write_durably(path, safetensors.numpy.save(tensors, {"format": FORMAT}))


def read_disclosure(path: Path, bundle: Bundle) -> Evidence:
    """Raises InputError unless the secret opens the ledger's commitment, and the weights are those signed."""
    layout = bundle.terms.layout
    try:
        with safe_open(path, "numpy") as file:
            if (file.metadata() or {}).get("format") != FORMAT:
                raise InputError(f"{path} is no disclosure that this release knows.")
            secret, initial = (file.get_tensor(name).tobytes() for name in ("secret", "initial"))
            copy = {
                name.removeprefix(COPY): file.get_tensor(name)
                for name in file.offset_keys()
                if name.startswith(COPY)
            }
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or no disclosure: {error}.") from None
    # The commitment is over the secret and the terms' digest end to end, so the length is part of the check.
    if len(secret) != keys.KEY_BYTES or keys.digest(initial) != bundle.terms.initial_digest:
        raise InputError(f"{path} does not hold this federation's secret and initial weights.")
    if wanted := bundle.statement.owners_copy:
        shapes = {name: values.shape for name, values in copy.items()}
        if (
            shapes != {each.name: each.shape for each in layout.packed}
            or weights_digest(layout, copy) != wanted
        ):
            raise InputError(f"{path} does not hold the owner's copy with which the bundle was made.")
    return Evidence(
        bundle.terms,
        bundle.ledger,
        keys.AuditSecret(secret),
        safetensors.numpy.load(initial),
        copy if wanted else None,
    )
