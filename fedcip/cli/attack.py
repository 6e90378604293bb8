"""The command that shows an owner what the protection is worth."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fedcip.cli.options import AsJson, FederationFolder, Handover

if TYPE_CHECKING:
    from fedcip.attacks.run import Outcome

app = typer.Typer()
ROW = "{:<22}{:>9}{:>8}{:>8}{:>10}{:>11}  {:<22}{}"
HEADS = ("attack", "accuracy", "WMdacc", "leaker", "innocent", "threshold", "verdict", "from labels alone")


@app.command()
def attack(
    federation: FederationFolder,
    handover: Handover = None,
    leaker: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose copy to attack. The first member's if left out.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="ATTACK", help="Such as prune or prune-90. May be repeated.")
    ] = None,
    source: Annotated[
        Literal["final", "delivery", "average"],
        typer.Option(help="The leaker's final copy, its last training delivery, or all of those averaged."),
    ] = "final",
    epochs: Annotated[int, typer.Option(min=1, help="Of fine-tuning and distillation.")] = 50,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The data, if it is not where the settings say.")
    ] = None,
    queries: Annotated[
        int, typer.Option(min=0, help="The most labels with which each result is probed. 0 leaves that out.")
    ] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Of the attacks' random choices.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Attack a final copy in every way known to us, and tabulate accuracy against verdict."""
    from fedcip.attacks.run import stage_attacks

    outcomes = stage_attacks(
        federation,
        handover,
        leaker=leaker,
        only=only or (),
        source=source,
        epochs=epochs,
        seed=seed,
        data=data,
        queries=queries,
    )
    if as_json:
        typer.echo(json.dumps({"attacks": [outcome.model_dump() for outcome in outcomes]}, indent=2))
        return
    for number, outcome in enumerate(outcomes):
        if number == 0:
            typer.echo(ROW.format(*HEADS))
        typer.echo(_row(outcome))


def _row(outcome: Outcome) -> str:
    figures = [
        (outcome.accuracy, ".2%"),
        (outcome.wmdacc, ".3f"),
        (outcome.leaker_score, ".1f"),
        (outcome.innocent_score, ".1f"),
        (outcome.threshold, ".1f"),
    ]
    verdict: str = outcome.verdict + _named(outcome.accused, outcome.leakers)
    if outcome.verdict == "sole-suspect" and outcome.candidates[0] not in outcome.leakers:
        verdict += f", wrongly {outcome.candidates[0]}"
    probing = "-"
    if probed := outcome.probed:
        probing = ("named" if probed.accused else "no-evidence") + _named(probed.accused, outcome.leakers)
        probing += f": {probed.leaker_score:.1f} after {probed.queries:,}"
    cells = ("-" if value is None else format(value, form) for value, form in figures)
    return ROW.format(outcome.attack, *cells, f"{verdict} ", probing)


def _named(accused: Sequence[str], leakers: Sequence[str]) -> str:
    words = f", {len(set(accused) & set(leakers))} of {len(leakers)}" if accused else ""
    innocents = sorted(set(accused) - set(leakers))
    return words + f", and wrongly {', '.join(innocents)}" * bool(innocents)
