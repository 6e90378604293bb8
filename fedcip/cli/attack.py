"""The command that shows an owner what the protection is worth."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fedcip.cli.options import AsJson, FederationFolder, Handover

if TYPE_CHECKING:
    from fedcip.attacks.run import Outcome

app = typer.Typer()
ROW = "{:<22}{:>9}{:>8}{:>8}{:>10}{:>11}  {}"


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
    )
    if as_json:
        typer.echo(json.dumps({"attacks": [outcome.model_dump() for outcome in outcomes]}, indent=2))
        return
    for number, outcome in enumerate(outcomes):
        if number == 0:
            typer.echo(
                ROW.format("attack", "accuracy", "WMdacc", "leaker", "innocent", "threshold", "verdict")
            )
        typer.echo(_row(outcome))


def _row(outcome: "Outcome") -> str:
    figures = [
        (outcome.accuracy, ".2%"),
        (outcome.wmdacc, ".3f"),
        (outcome.leaker_score, ".1f"),
        (outcome.innocent_score, ".1f"),
        (outcome.threshold, ".1f"),
    ]
    verdict: str = outcome.verdict
    if outcome.accused:
        verdict += f", {len(set(outcome.accused) & set(outcome.leakers))} of {len(outcome.leakers)}"
    elif outcome.verdict == "sole-suspect" and outcome.candidates[0] not in outcome.leakers:
        verdict += f", wrongly {outcome.candidates[0]}"
    if innocents := set(outcome.accused) - set(outcome.leakers):
        verdict += f", and wrongly {', '.join(sorted(innocents))}"
    return ROW.format(
        outcome.attack, *("-" if value is None else format(value, form) for value, form in figures), verdict
    )
