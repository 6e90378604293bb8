"""`fedcip text`: the black-box watermark for text classifiers."""

import typer

app = typer.Typer(help="Watermark a text classifier, and verify one by its predictions.", no_args_is_help=True)
