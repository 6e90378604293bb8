"""Measures the files that hold a suspect's answers in place of its weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fedcip_textwm import answers
from fedcip_textwm.triggers import MAX_FILE_BYTES
from fedcip_tracer import transcripts
from fedcip_tracer.examiner import Examiner
from fedcip_tracer.measurement import Measurement, Measurements
from fedcip_tracer.suspect.loading import Suspect


def examine_answers(suspect: Suspect, examiners: Sequence[Examiner]) -> Measurements | None:
    """None for a file that does not claim to be such."""
    if transcripts.FORMAT in suspect.tensors:
        blank = Measurement(suspect.name, suspect.sha256, kind="probes")
        found = [_of_probes(suspect, blank, each) for each in examiners]
        foreign = "It claims to be a transcript, and lacks the signature of this federation's owner."
    elif answers.FORMAT in suspect.tensors:
        blank = Measurement(suspect.name, suspect.sha256, kind="triggers")
        found = [_of_triggers(suspect, blank, each) for each in examiners]
        foreign = "It claims to hold answers to text triggers, and to none that the ledger records."
    else:
        return None
    if any(found):
        return tuple(each or blank for each in found)
    # A leaker may dress a model so, to have its weights passed over.
    return tuple(each.examine(replace(suspect, unread=[foreign, *suspect.unread])) for each in examiners)


def _of_probes(suspect: Suspect, blank: Measurement, examiner: Examiner) -> Measurement | None:
    if not (transcript := transcripts.read_transcript(suspect, examiner.evidence.terms)):
        return None
    if examiner.evidence.owners_copy is None:
        return replace(blank, lacking=["A transcript rests on the owner's copy, which the hand-over lacks."])
    record = transcript.record
    return replace(
        blank,
        final=examiner.patterns.along(transcript.direction, transcripts.LOOKS),
        notes=[f"It is a transcript of {len(record.answers):,} answers from {record.suspect!r}."],
    )


def _of_triggers(suspect: Suspect, blank: Measurement, examiner: Examiner) -> Measurement | None:
    content = suspect.tensors[answers.FORMAT].raw()
    if len(suspect.tensors) > 1 or content.nbytes > MAX_FILE_BYTES:
        return None
    with suppress(ValueError, KeyError):
        given = answers.Answers.model_validate_json(content.tobytes())
        client, rounds = examiner.evidence.ledger.history.triggers[bytes.fromhex(given.triggers.commitment)]
        finding = given.finding()
        note = (
            f"It holds answers to the text triggers that {client} committed to after {rounds:,} rounds: "
            f"{finding.triggers.pairs_matched} of {finding.triggers.pairs} pairs match, and "
            f"{finding.controls.pairs_matched} of the controls (p-value {finding.p_value:.2g})."
        )
        return replace(blank, mark_tests=1, trigger_chance=finding.p_value, notes=[note])
    return None
