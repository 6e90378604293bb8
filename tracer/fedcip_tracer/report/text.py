"""A report in plain words. No verdict is worded to claim more than it rests on."""

from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from unicodedata import category

from fedcip_tracer.report.schema import Leak, Report, Source

MOST_FILES = 4
"""A headline names this many files in one breath, and gives this many a sentence of their own."""


def listed(names: Sequence[str], most: int = 12) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def printable(name: str) -> str:
    """Spaces of every width stay, and so do the joiners without which Persian is misspelt."""
    return "".join(
        each if each.isprintable() or category(each) == "Zs" or each in "\u200c\u200d" else "?"
        for each in name
    )


def odds(chance: float) -> str:
    """Rounded so that it never claims more."""
    powers = {3: "thousand", 6: "million", 9: "billion", 12: "trillion"}
    cases = int(1 / max(chance, 1e-14) * (1 + 1e-9))
    if (power := max((each for each in powers if 10**each <= cases), default=0)) and cases % 10**power == 0:
        count = cases // 10**power
        return f"one in {'a' if count == 1 else count} {powers[power]}"
    return f"one in {cases:,}" if cases > 1 else f"{chance:.0%}"


def gist(leak: Leak) -> str:
    """What one file shows by itself, in a sentence."""
    if leak.accused:
        return f"It was made from the final copy sent to {listed(leak.accused)}."
    if leak.is_ours:
        who = f"{listed(leak.candidates, 4)} may have held it" if leak.candidates else "No one member held it"
        return f"It is the federation's model. {who}. It accuses nobody."
    return " ".join(leak.lacking) or "Nothing was found in it."


def found(report: Report) -> str:
    """The kinds of evidence behind the verdict."""
    resting = report.resting
    kinds = {source.kind for leak in resting for source in leak.sources}
    if "final" in kinds:
        return "A fingerprint: a faint pattern that only one member's copy of the finished model was given."
    if kinds:
        return "The fingerprint of a model that was sent to a member during training."
    if any(leak.marks for leak in resting):
        return "The federation's watermark, which shows whose model this is and from when."
    return "Answers that only the federation's model, or a copy of it, would give."


def summary(report: Report) -> str:
    """The verdict, the files that it rests on, and what each of the others shows."""
    resting = report.resting
    sentences = [_headline(report, resting)]
    if len(report.leaks) > 1 and report.verdict != "no-evidence":
        apart = [leak for leak in report.leaks if leak not in resting or report.verdict == "conflict"]
        if resting and report.verdict != "conflict":
            sentences.append(f"That rests on {_files(report, resting)}.")
        ours = [leak for leak in apart if leak.is_ours]
        sentences += [_aside(report, leak) for leak in ours[:MOST_FILES]]
        if ours[MOST_FILES:]:
            sentences.append(f"See the findings of {_files(report, ours[MOST_FILES:])} too.")
        for verdict, words in (("no-evidence", "Nothing was found in"), ("not-examined", "Not examined:")):
            if others := [leak for leak in apart if leak.verdict == verdict]:
                sentences.append(f"{words} {_files(report, others)}.")
    return " ".join(sentences)


def _headline(report: Report, resting: Sequence[Leak]) -> str:
    names = [printable(name) for name in dict.fromkeys(leak.federations[0] for leak in resting) if name]
    ours = f"The model is from {listed(names)}" if names else "The model is this federation's"
    candidates, sources = report.candidates, [source for leak in resting for source in leak.sources]
    match report.verdict:
        case "named":
            final, training = (_members(sources, kind) for kind in ("final", "training"))
            copies = "copy" if len(final) == 1 else "copies"
            headline = f"The leak was made from the final {copies} sent to {listed(final, len(final))}."
            if others := [name for name in training if name not in final]:
                return f"{headline} It is mixed with a model sent to {listed(others)} for training."
            return headline + " It is a mix." * any(leak.mixed for leak in resting)
        case "narrowed" if not candidates:
            return f"{ours}, and no member was sent it: it is the owner's copy, or a decrypted checkpoint."
        case "conflict":
            return f"{ours}, and no single member held everything that leaked."
        case "sole-suspect":
            return f"{ours}, and the evidence leaves one candidate: {candidates[0]}."
        case "narrowed" if any(leak.mixed for leak in resting):
            traced = _members(sources, "training")
            rest = [name for name in candidates if name not in {source.member for source in sources}]
            more = f", and of one held by someone among {listed(rest)}" if rest else ""
            return f"{ours}, and is a mix of models sent to {listed(traced)} for training{more}."
        case "narrowed" if all(leak.kind == "triggers" for leak in resting):
            return f"{ours}, or learnt from the same text triggers. They do not show who leaked it."
        case "narrowed":
            everyone = set(candidates) >= set(report.ledger.members)
            who = f"any of its {len(candidates):,} members" if everyone else f"one of {listed(candidates)}"
            if not sources and report.thresholds.final_score:
                return (
                    f"{ours}, and has no member's fingerprint. It may be the owner's copy, a decrypted "
                    f"checkpoint, or a copy from which {who} removed the fingerprint."
                )
            if everyone:
                return f"{ours}, and {who} may have leaked it."
            return f"{ours}, and the leaker is among {listed(candidates)}."
        case "no-evidence":
            return f"Nothing above chance ties this to the federation{'s' * bool(report.other_ledgers)}."
        case "not-examined":
            return "The audit lacks something that it needs, so it cannot tell whose this is."


def _members(sources: Iterable[Source], kind: str) -> list[str]:
    return list(dict.fromkeys(_member(source) for source in sources if source.kind == kind))


def _member(source: Source) -> str:
    return source.member + (f" in {printable(source.federation)}" if source.federation else "")


def _files(report: Report, leaks: Sequence[Leak]) -> str:
    numbers = {leak.sha256: number for number, leak in enumerate(report.leaks, 1)}
    names = [f"{numbers[leak.sha256]} ({printable(PurePosixPath(leak.name).name)})" for leak in leaks]
    return f"file{'s' * (len(names) > 1)} {listed(names, MOST_FILES)}"


def _aside(report: Report, leak: Leak) -> str:
    """What a file shows by itself, where the verdict does not speak for it."""
    file = f"F{_files(report, [leak])[1:]}"
    if leak.is_owners_copy:
        return f"{file} was sent to no member."
    if not leak.candidates:
        return f"{file} was held by no one member."
    elsewhere = " elsewhere:" if report.accused and not set(report.accused) & set(leak.candidates) else ""
    if traced := _members(leak.sources, "training"):
        what = "a mix of models" if leak.mixed else "a model"
        return (
            f"{file} points{elsewhere} to {what} sent to {listed(traced)} for training, and accuses nobody."
        )
    return f"{file} points{elsewhere} to one of {len(leak.candidates):,} members, and accuses nobody."


def basis(report: Report) -> str:
    bound, resting = report.bound, report.resting
    by_chance = f"Chance alone would give this evidence less often than {odds(bound)}."
    open_ledger = (
        "" if report.ledger.closed else " The ledger is still open, so its newest marks exclude nobody."
    )
    if any(leak.sources for leak in resting):
        by_chance = (
            "Training passes a little of each fingerprint on to the other members, so no bound is claimed "
            "for a model that was sent for training."
        )
    match report.verdict:
        case "named":
            return (
                f"The chance that this audit accuses any innocent member is less than {odds(bound)}, "
                "provided that neither the server nor the owner has framed one."
            )
        case "narrowed" if not report.candidates:
            return (
                "It equals the owner's copy, and every member's differs from that. Ask who could reach the "
                "owner's exports, or the server's checkpoints together with a member's key."
            )
        case "conflict":
            return (
                f"More than one member has leaked, and none is accused. Read each file's finding. {by_chance}"
            )
        case "sole-suspect":
            return (
                "This is no accusation. That member is the leaker if one member alone produced "
                f"these files; if several did, it may be innocent. {by_chance}{open_ledger}"
            )
        case "narrowed" if any(leak.mixed for leak in resting):
            return f"This is no accusation. {by_chance}"
        case "narrowed":
            return (
                "This is no accusation. It assumes that one member alone produced these files. "
                f"{by_chance}{open_ledger}"
            )
        case "no-evidence":
            return (
                f"Nothing was found that chance would give less often than {odds(bound)}. That does not "
                "prove the model to be someone else's: distillation, for one, leaves no mark."
                + " More queries may show what these did not." * any(x.kind == "probes" for x in report.leaks)
                + " The ledger is still open, so try again with a newer hand-over."
                * (not report.ledger.closed)
            )
        case "not-examined":
            return " ".join(dict.fromkeys(reason for leak in report.leaks for reason in leak.lacking))


def findings(leak: Leak, report: Report) -> list[str]:
    """What one file shows, a sentence to each thing."""
    if leak.lacking:
        return ["It could not be examined.", *leak.lacking]
    if not leak.is_ours:
        return ["Nothing was found in it.", *leak.notes]
    thresholds, lines = report.thresholds, []
    for source in leak.sources:
        what, threshold = f"a model sent to {_member(source)} for training", thresholds.training_score
        if source.kind == "final":
            what, threshold = f"the final copy sent to {_member(source)}", thresholds.final_score
        shows = "Its answers show" if leak.kind == "probes" else "It carries"
        lines.append(
            f"{shows} the fingerprint of {what}: score {source.score:.1f}, "
            f"against a threshold of {threshold:.1f}."
        )
    if leak.mixed:
        lines.append("It is a mix: no one member held all that went into it.")
    if leak.is_owners_copy:
        lines.append("It equals the owner's copy, which no member was sent.")
    elif not leak.sources and thresholds.final_score and leak.kind == "weights":
        lines.append("It carries no member's fingerprint.")
    if leak.cycle is not None:
        ledger = next(each for each in report.ledgers if each.name == leak.federations[0])
        stage = "the final model" if leak.cycle == ledger.final_cycle else f"cycle {leak.cycle}"
        stage += f" in {printable(ledger.name)}" if ledger.name else ""
        everyone = set(leak.holders) == set(ledger.members)
        lines.append(f"It carries the mark of {stage} ({leak.wmdacc:.1%} of its bits agree).")
        if not leak.is_owners_copy:
            holders = "every member" if everyone else listed(leak.holders) or "no one member"
            lines.append(f"The marks in it were held by {holders}.")
    return [*lines, *leak.notes]


def as_text(report: Report) -> str:
    lines = [f"Verdict: {report.verdict}", report.summary, report.basis]
    for number, leak in enumerate(report.leaks, 1):
        label = f"File {number}, " * (len(report.leaks) > 1)
        lines += ["", f"{label}{printable(leak.name)} (sha256 {leak.sha256[:16]}): {leak.verdict}"]
        lines += [f"  {line}" for line in findings(leak, report)]
    lines.append("")
    for ledger in report.ledgers:
        label = f"Ledger of {printable(ledger.name)}" if ledger.name else "Ledger"
        state = "closed" if ledger.closed else "open"
        gap = "" if ledger.gap_since is None else f", with a gap after checkpoint {ledger.gap_since}"
        lines.append(f"{label}: {ledger.entries:,} records, {state}, head {ledger.head.hex()[:16]}{gap}")
    return "\n".join(lines)
