"""What `fedcip check` says it has understood of the data, and what can be encrypted and traced."""

from collections.abc import Iterator
from math import sqrt
from statistics import median_low

from fedcip.provisioning.code import own_modules
from fedcip.provisioning.layout import FEW_CARRIERS
from fedcip.provisioning.plan import Plan
from fedcip_common.config.models import Config
from fedcip_common.config.schedule import MAX_SHARE, drawn_size
from fedcip_common.kit.preparation import Category, Number
from fedcip_tracer.report.text import listed

MOST_LISTED = 20
FEW_STEPS = 100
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
    if plan.averaged:
        lines.append(
            f"Averaged too, since training changes them without a gradient: {listed(plan.averaged, 5)}."
        )
    if ":" in config.task.model and not plan.known_answer:
        lines.append(
            "A member's model cannot be compared with this one, which gives no steady outputs on made-up "
            "tensors."
        )
    if plan.code:
        lines.append(f"The kits carry {listed(list(plan.code), 5)}.")
    elif modules := own_modules(config):
        lines.append(
            f"Members on other hosts need {listed(modules)}. deployment.code puts files in their kits."
        )
    return "\n".join([*lines, "", *_data(plan), *plan.notes, "", *_members(config, plan.data.counts)])


def _data(plan: Plan) -> Iterator[str]:
    data = plan.data
    if plan.objective == "regression":
        yield f"A regression{f' of {listed(data.labels, 5)}' * bool(data.labels)}."
    elif data.of_each_class:
        sizes = [f"{label} ({size:,})" for label, size in zip(data.labels, data.of_each_class, strict=True)]
        yield f"{len(sizes):,} classes, with their training samples: {listed(sizes, MOST_LISTED)}."
    if preparation := data.preparation:
        numbers = [each for each in preparation.columns if isinstance(each, Number)]
        categories = [
            f"{each.name} ({len(each.values)})" for each in preparation.columns if isinstance(each, Category)
        ]
        gaps = [each.name for each in numbers if each.flags_gaps]
        yield (
            f"The labels are the column {preparation.label or 'label'}. The features make "
            f"{data.sample_shape[0]:,} inputs."
        )
        for kind, names in (
            ("Numbers", [each.name for each in numbers]),
            ("With gaps", gaps),
            ("Categories", categories),
        ):
            if names:
                yield f"{kind}: {listed(names, MOST_LISTED)}."
    elif data.sample_shape:
        yield f"A sample has the shape {' x '.join(map(str, data.sample_shape))}."
    yield f"Metrics: {listed(plan.metrics) or 'none, since there is no test data or none is declared'}."


def _members(config: Config, counts: dict[str, tuple[int, int]]) -> Iterator[str]:
    members, total = len(config.federation.clients), sum(train for train, _ in counts.values())
    yield (f"A cohort is {drawn_size(config.federation.fraction, members)} of {members:,} members.")
    yield f"{'Training':>10} {'Test':>8} {'Share':>6}  Member"
    for name, (train, test) in list(counts.items())[:MOST_LISTED]:
        capped = "  (counts for half of a cohort at most)" * (
            train > MAX_SHARE * total and len(counts) == members
        )
        yield f"{train:>10,} {test:>8,} {train / total:>6.0%}  {name}{capped}"
    batches = -(-median_low(train for train, _ in counts.values()) // config.training.batch_size)
    if (
        not config.task.loaders
        and (steps := batches * config.training.epochs * config.federation.rounds) < FEW_STEPS
    ):
        yield (
            f"The whole run is only {steps} steps long. If it learns too little, lower training.batch-size "
            "or raise training.learning-rate."
        )
    if (shown := min(len(counts), MOST_LISTED)) < members:
        yield (
            f"The data of the other {members - shown:,} is not "
            f"shown{', or not at hand' * (len(counts) < members)}."
        )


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
