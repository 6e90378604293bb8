"""`fedcip text`: the black-box watermark for text classifiers."""

import json
import reprlib
import sys
from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fedcip.cli.endpoints import pairs, with_endpoint
from fedcip.cli.status import NO_EVIDENCE
from fedcip_common.bound import DEFAULT_BOUND
from fedcip_common.errors import InputError
from fedcip_common.files import refuse_existing
from fedcip_textwm.documents import Documents
from fedcip_textwm.labels import spelling
from fedcip_textwm.reading import read

if TYPE_CHECKING:
    from fedcip_textwm.verdict import Finding

app = typer.Typer(
    help="Watermark a text classifier, and verify one by its predictions.", no_args_is_help=True
)

Data = Annotated[Path, Argument(help="CSV, TSV or JSON Lines, gzipped or not, or a folder for each class.")]
TextColumn = Annotated[
    str | None, Option(help="The column of texts, if not 'text'. A number, if there is no header.")
]
LabelColumn = Annotated[str | None, Option(help="The column of labels, if not 'label'. Likewise.")]
Encoding = Annotated[str | None, Option(help="The files' encoding, if not UTF-8.")]


class WordOrder(StrEnum):
    asc = "asc"
    des = "des"


@app.command()
def make(
    data: Data,
    out: Annotated[Path, Option(help="The folder for train.csv and triggers.json.")],
    per_class: Annotated[
        int | None, Option("--per-class", "-B", help="Triggers for each class. [default: from the data]")
    ] = None,
    words: Annotated[int, Option("--words", "-K", help="The most words that a pair exchanges.")] = 80,
    order: Annotated[
        WordOrder,
        Option(case_sensitive=False, help="Exchange the lowest (asc) or highest (des) TF-IDF scores."),
    ] = WordOrder.asc,
    copies: Annotated[int, Option(help="How often each trigger is mixed in.")] = 5,
    key_file: Annotated[
        Path | None, Option(help="A file of secret bytes, for a repeatable result. [default: a fresh key]")
    ] = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
) -> None:
    """Write a training set with triggers mixed in, and the secret that verifies them."""
    refuse_existing(out / "triggers.json", out / "train.csv")
    key = key_file.read_bytes() if key_file else None
    texts, labels = _read(data, text_column, label_column, encoding)

    from fedcip_textwm import marking
    from fedcip_textwm.pairing import COMFORTABLE_PAIRS

    marked = marking.make(
        texts, labels, per_class=per_class, words=words, order=order.value, copies=copies, key=key
    )
    marked.save(out)
    triggers = marked.triggers
    count = len(triggers.trained)
    print(f"Made {count} triggers and {count} controls from {len(texts):,} documents.")
    print(f"Classes:    {', '.join(map(repr, triggers.classes))}")
    print(f"Train on:   {out / marking.TRAIN_FILE} ({len(marked.texts):,} rows)")
    print(f"Keep safe:  {out / marking.TRIGGER_FILE} (secret; nothing can be verified without it)")
    print(f"Commitment: {triggers.commitment} (publish or timestamp it before you train)")
    if per_class and count < per_class * len(triggers.classes) - 1:
        _note(f"Note: the documents allow only {count} of the {per_class * len(triggers.classes)} triggers.")
    if count < 2 * COMFORTABLE_PAIRS:
        _note(f"Note: with under {2 * COMFORTABLE_PAIRS} triggers, a model must learn nearly all to verify.")


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(help="A .safetensors file for the fast model, or a folder with --base.")],
    base: Annotated[
        str | None, Option(help="A Hugging Face name or folder to fine-tune. [default: the fast model]")
    ] = None,
    test: Annotated[Path | None, Option(help="Documents on which to report accuracy.")] = None,
    epochs: Annotated[int | None, Option(help="[default: 5, or 3 with --base]")] = None,
    learning_rate: Annotated[float | None, Option(help="[default: by size, or 5e-5 with --base]")] = None,
    batch_size: Annotated[int | None, Option(help="[default: by size, or 16 with --base]")] = None,
    max_tokens: Annotated[int | None, Option(help="With --base, where texts are cut. [default: 512]")] = None,
    seed: int = 0,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
) -> None:
    """Train a classifier, usually on the train.csv from `make`."""
    refuse_existing(out)
    documents = _read(data, text_column, label_column, encoding)
    held_out = test and read(test, text_column=text_column, label_column=label_column, encoding=encoding)
    if held_out and (odd := set(map(spelling, held_out.labels)) - set(map(spelling, documents.labels))):
        raise InputError(f"{test} has the label {min(odd)!r}, which {data} lacks.")
    out.parent.mkdir(parents=True, exist_ok=True)  # Better to fail now than after the training.

    from fedcip_textwm.classifiers import models

    model = models.train(
        *documents,
        base=base,
        epochs=epochs,
        learning_rate=learning_rate,
        batch_size=batch_size,
        max_tokens=max_tokens,
        seed=seed,
        progress=lambda epoch, loss: _note(f"Epoch {epoch}: loss {loss:.4f}"),
    )
    model.save(out)
    print(f"Saved {out}")
    if held_out:
        answers = zip(model(held_out.texts), held_out.labels, strict=True)
        right = sum(spelling(answer) == spelling(label) for answer, label in answers)
        print(f"Accuracy: {right / len(held_out.texts):.2%} on {len(held_out.texts):,} documents")


@app.command()
@with_endpoint
def verify(
    endpoint: dict[str, Any],
    triggers: Annotated[Path, Argument(help="The triggers.json from `make`.")],
    model: Annotated[Path | None, Option(help="A fast model's file, or a Hugging Face folder.")] = None,
    url: Annotated[str | None, Option(help="A classifier that answers POST requests.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    label: Annotated[
        list[str] | None, Option(metavar="THEIRS=OURS", help="What one of the suspect's labels means.")
    ] = None,
    bound: Annotated[float, Option(help="The accepted chance of a false claim.")] = DEFAULT_BOUND,
    threshold: Annotated[float | None, Option(help="Also apply the paper's rule, at this share.")] = None,
    commitment: Annotated[str | None, Option(help="Refuse triggers with any other commitment.")] = None,
    ledger: Annotated[
        Path | None, Option(help="For triggers in a client's kit: the folder whose ledger must record them.")
    ] = None,
    queries: Annotated[int | None, Option(help="Refuse to start if it would take more texts.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Keep the answers, with the triggers, for a tracer's case.")
    ] = None,
) -> None:
    """Test whether a classifier learned the triggers. Exit status: 0 verified, 1 no evidence, 2 bad input."""
    from fedcip_textwm import verification
    from fedcip_textwm.triggers import Triggers

    if bool(model) == bool(url):
        raise InputError("Name the suspect with either --model or --url.")
    secret = Triggers.load(triggers)
    committed = _in_ledger(secret.commitment, triggers.parent, ledger) if ledger else None
    labels = pairs(label or [], "=", "--label THEIRS=OURS")
    suspect: verification.Classifier
    if model:
        from fedcip_textwm.classifiers.models import load_model

        suspect = load_model(model, secret.classes)
    else:
        from fedcip_textwm.classifiers.remote import RemoteClassifier

        suspect = RemoteClassifier(str(url), **endpoint)
    finding = verification.verify(
        secret,
        suspect,
        labels=labels,
        bound=bound,
        threshold=threshold,
        commitment=commitment,
        queries=queries,
        out=out,
    )
    if as_json:
        print(json.dumps(finding.to_dict() | ({"ledger": committed} if committed else {}), indent=2))
    else:
        print(_describe(finding))
        if committed:
            print(f"Ledger:     committed by {committed['client']} after {committed['rounds']} rounds")
    if not finding.verified:
        raise typer.Exit(NO_EVIDENCE)


def _read(data: Path, text_column: str | None, label_column: str | None, encoding: str | None) -> Documents:
    documents = read(data, text_column=text_column, label_column=label_column, encoding=encoding)
    if lone := [label for label, count in Counter(documents.labels).items() if count == 1]:
        _note(
            f"Warning: in {data}, the labels {reprlib.repr(lone)} have one document each, and count as "
            "classes. If that is a typo or a row of totals, mend the file."
        )
    return documents


def _in_ledger(commitment: str, kit: Path, folder: Path) -> dict[str, object]:
    """The kit has the key with which the ledger is checked."""
    from fedcip_common.kit.kits import ClientSecrets, open_kit

    recorded = open_kit(ClientSecrets, kit).read_ledger(folder).history.triggers
    if bytes.fromhex(commitment) not in recorded:
        raise InputError(f"The ledger in {folder} does not record the commitment {commitment}.")
    client, rounds = recorded[bytes.fromhex(commitment)]
    return {"client": client, "rounds": rounds}


def _describe(finding: Finding) -> str:
    meaning = (
        "this classifier learned from your triggers"
        if finding.verified
        else "nothing above chance, which does not prove that the classifier is not yours"
    )
    lines = [f"Verdict:    {finding.verdict}: {meaning}"]
    for name, half in (("Triggers:", finding.triggers), ("Controls:", finding.controls)):
        lines.append(f"{name:12}{half.rate:.1%} matched; {half.pairs_matched} of {half.pairs} whole pairs")
    lines.append(f"p-value:    {finding.p_value:.3g} (bound {finding.bound:g})")
    if finding.threshold is not None:
        outcome = "met" if finding.threshold_met else "not met"
        lines.append(f"Threshold:  {finding.threshold:.1%} {outcome} (the paper's rule; it decides nothing)")
    return "\n".join([*lines, f"Commitment: {finding.commitment}"])


def _note(message: str) -> None:
    print(message, file=sys.stderr)
