"""The commands with which a member uses its final copy."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()

Kit = Annotated[Path, Argument(metavar="KIT", help="The member's kit, with its final copy.")]


@app.command()
def predict(
    kit: Kit,
    data: Annotated[
        Path, Argument(metavar="DATA", help="A table, an image or a folder of them, texts, or .npy.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="A CSV file, with a column `prediction`.")],
    encoding: Annotated[str | None, Option(help="That of DATA, if it is not the kit's.")] = None,
) -> None:
    """Run a member's final copy on raw rows, images or texts."""
    from fedcip.api import predict
    from fedcip_client.predicting import write_predictions
    from fedcip_common.files import refuse_existing

    refuse_existing(out)
    write_predictions(out, predictions := predict(kit, data, encoding=encoding))
    typer.echo(f"{out} holds {len(predictions):,} predictions.")


@app.command("save-pretrained")
def save_pretrained(kit: Kit, out: Annotated[Path, Option(metavar="DIR", help="A new folder.")]) -> None:
    """Write a member's final copy as a Hugging Face folder, or as a folder of PEFT adapters."""
    from fedcip_client.predicting import save_pretrained
    from fedcip_common.kit.kits import ClientSecrets, open_kit

    save_pretrained(open_kit(ClientSecrets, kit), out)
    typer.echo(f"{out} holds the model, for `from_pretrained`. It carries this member's fingerprint.")
