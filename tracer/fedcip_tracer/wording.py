"""A report in plain words. No verdict is worded to claim more than it rests on."""

from collections.abc import Sequence

from fedcip_tracer.report import Leak, Report, Verdict


def listed(names: Sequence[str], most: int = 12) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def summary(verdict: Verdict, candidates: Sequence[str], members: int) -> str:
    match verdict:
        case "named":
            copies = "copy" if len(candidates) == 1 else "copies"
            return f"The leak was made from the final {copies} sent to {listed(candidates, len(candidates))}."
        case "conflict":
            return "The model is this federation's, and no single member held everything that leaked."
        case "sole-suspect":
            return f"The model is this federation's, and the evidence leaves one candidate: {candidates[0]}."
        case "narrowed":
            if len(candidates) == members:
                return (
                    f"The model is this federation's, and any of its {members:,} members may have leaked it."
                )
            return f"The model is this federation's, and the leaker is among {listed(candidates)}."
        case "no-evidence":
            return "Nothing above chance ties this to the federation."


def basis(verdict: Verdict, bound: float, closed: bool) -> str:
    by_chance = f"Chance alone would give this evidence less often than {bound:g}."
    open_ledger = "" if closed else " The ledger is still open, so its newest marks exclude nobody."
    match verdict:
        case "named":
            return (
                f"The chance that this audit accuses any innocent member is under {bound:g}, provided that "
                "neither the server nor the owner has framed one."
            )
        case "conflict":
            return f"More than one member has leaked, so read each file's own finding. {by_chance}"
        case "sole-suspect":
            return (
                "This is no accusation. That member is the leaker if one member alone produced "
                f"these files; if several did, it may be innocent. {by_chance}{open_ledger}"
            )
        case "narrowed":
            return f"This assumes that one member alone produced these files. {by_chance}{open_ledger}"
        case "no-evidence":
            return (
                f"Nothing passed the bound of {bound:g}. That does not prove the model to be someone else's: "
                "distillation, for one, leaves no mark."
            )


def findings(leak: Leak, report: Report) -> list[str]:
    """What one file shows, a sentence to each thing."""
    thresholds, lines = report.thresholds, []
    for name in leak.accused:
        lines.append(
            f"It carries the fingerprint of {name}'s final copy: score {leak.final_scores[name]:.1f}, "
            f"against a threshold of {thresholds.final_score:.1f}."
        )
    if leak.cycle is not None:
        stage = "the final model" if leak.cycle == report.ledger.final_cycle else f"cycle {leak.cycle}"
        everyone = len(leak.holders) == len(report.ledger.members)
        holders = "every member" if everyone else listed(leak.holders) or "no one member"
        lines.append(f"It carries the mark of {stage} (WMdacc {leak.wmdacc:.3f}).")
        lines.append(f"The marks in it were held by {holders}.")
    if leak.recipient:
        lines.append(
            f"It carries the fingerprint of a model sent to {leak.recipient} for training: score "
            f"{leak.training_scores[leak.recipient]:.1f}, against a threshold of "
            f"{thresholds.training_score:.1f}."
        )
    if not lines:
        is_ours = leak.verdict != "no-evidence"
        lines.append(
            "It carries fingerprints from training, and none stands out."
            if is_ours
            else "Nothing was found in it."
        )
    return [*lines, *leak.notes]


def as_text(report: Report) -> str:
    lines = [f"Verdict: {report.verdict}", report.summary, report.basis]
    for leak in report.leaks:
        name = "".join(each if each.isprintable() else "?" for each in leak.name)
        lines += ["", f"{name} (sha256 {leak.sha256[:16]}): {leak.verdict}"]
        lines += [f"  {line}" for line in findings(leak, report)]
    state = "closed" if report.ledger.closed else "open"
    return "\n".join(
        [
            *lines,
            "",
            f"Ledger: {report.ledger.entries:,} records, {state}, head {report.ledger.head.hex()[:16]}",
        ]
    )
