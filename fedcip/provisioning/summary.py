"""What `fedcip check` says of a model: what will be encrypted, and what can and cannot be traced."""

from collections.abc import Iterator
from math import sqrt

from fedcip.provisioning.layout import FEW_CARRIERS
from fedcip.provisioning.plan import Plan
from fedcip_common.config.models import Config
from fedcip_tracer.report.text import listed

FEW_FOR_EDITS = 1000
"""With fewer weights, light pruning or tuning takes a fingerprint's score under the threshold."""


def summarise(config: Config, plan: Plan) -> str:
    layout = plan.layout
    staying = sum(tensor.size for tensor in layout.tensors if tensor.role == "fixed")
    is_traceable = plan.marks.bits or (config.watermark.fingerprint and layout.carriers)
    lead = "The model can be protected." if is_traceable else "The model can be encrypted, but not traced."
    lines = [
        f"{lead} {layout.values:,} values travel and {staying:,} stay with the clients.",
        *(_fingerprints(plan) if config.watermark.fingerprint else ["Fingerprints are switched off."]),
        *_marks(plan),
    ]
    if plan.shift and plan.shift.has_learnt:
        lines.append(f"Before training, the watermark shifts {plan.shift.changed:.1%} of the predictions.")
    if plan.adapters:
        lines.append(f"{len(plan.adapters)} adapters can be traced after merging, too.")
    if unknown := [tensor.name for tensor in layout.carriers if tensor.name in plan.symmetries.unknown]:
        lines.append(f"The symmetries of {listed(unknown, 5)} are unknown: a disguise there may get through.")
    return "\n".join(lines)


def _fingerprints(plan: Plan) -> Iterator[str]:
    carriers = plan.layout.carriers
    if not (size := sum(tensor.size for tensor in carriers)):
        yield "No fingerprint: its matrices have too few weights. A leaked copy will name nobody."
        return
    yield f"Fingerprints: on {size:,} weights, in {listed([tensor.name for tensor in carriers], 5)}."
    if size < FEW_CARRIERS:
        edits = "Even light pruning or tuning" if size < FEW_FOR_EDITS else "Heavy pruning or tuning"
        yield (
            f"With so few, an untouched final copy is named with a score of about {sqrt(size):.0f}, against "
            f"a threshold of about 6. {edits} can remove the fingerprint, and a model that was sent for "
            "training may not be traced."
        )


def _marks(plan: Plan) -> Iterator[str]:
    if plan.marks.bits:
        yield f"Marks: {plan.marks.bits} bits for each client, with room for {plan.marks.regions:,} members."
    else:
        yield "No marks: they would cost this model too much. A copy with no fingerprint shows nothing."
