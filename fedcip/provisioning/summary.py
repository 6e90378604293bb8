"""What `fedcip check` says of a model that can be protected."""

from fedcip.provisioning.layout import FEW_CARRIERS
from fedcip.provisioning.plan import Plan
from fedcip_tracer.report.text import listed


def summarise(plan: Plan) -> str:
    layout, marks = plan.layout, plan.marks
    staying = sum(tensor.size for tensor in layout.tensors if tensor.role == "fixed")
    carriers = [tensor.name for tensor in layout.carriers]
    lines = [
        f"The model can be protected. {layout.values:,} values travel and {staying:,} stay with the clients.",
        f"Carriers: {layout.carrier_size:,} weights in {listed(carriers, 5)}.",
        f"Marks: {marks.bits} bits for each client, with room for {marks.regions:,} members.",
    ]
    if plan.shift and plan.shift.has_learnt:
        lines.append(f"Before training, the watermark shifts {plan.shift.changed:.1%} of the predictions.")
    if plan.adapters:
        lines.append(f"{len(plan.adapters)} adapters can be traced after merging, too.")
    if layout.carrier_size < FEW_CARRIERS:
        lines.append("With so few carriers, an audit will need the owner's copy to find a fingerprint.")
    if unknown := [name for name in carriers if name in plan.symmetries.unknown]:
        lines.append(f"The symmetries of {listed(unknown, 5)} are unknown: a disguise there may get through.")
    return "\n".join(lines)
