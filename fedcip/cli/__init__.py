"""The command line. Commands import what they need when they run, so that `--help` stays quick."""

import sys
import traceback

import click
import typer
import typer.core

from fedcip.cli import attack, case, deployment, federation, member, owner, probe, text, trace, tracer
from fedcip.cli.status import BAD_INPUT, FAULT, INTERRUPTED, OUTPUT_CLOSED
from fedcip_common.errors import InputError

typer.core.HAS_RICH = False  # Or it escapes the brackets in plain help too.

app = typer.Typer(
    help="Encrypted federated learning that can trace a leaked model to its source.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print local variables, keys among them.
    rich_markup_mode=None,
)
app.add_typer(federation.app)
app.add_typer(deployment.app)
app.add_typer(owner.app)
app.add_typer(member.app)
app.add_typer(trace.app)
app.add_typer(probe.app)
app.add_typer(attack.app)
app.add_typer(tracer.app, name="tracer")
app.add_typer(case.app, name="case")
app.add_typer(text.app, name="text")


def run(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status. No failure gives 1, which means "no evidence"."""
    try:
        return int(app(arguments, prog_name="fedcip", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        return BAD_INPUT
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return BAD_INPUT
    except click.Abort:
        return INTERRUPTED
    except (Exception, SystemExit) as error:
        if isinstance(error.__context__, BrokenPipeError):  # Typer's answer to a reader such as `head`.
            return OUTPUT_CLOSED
        traceback.print_exc()
        print("This is a fault in FedCIP, and says nothing about your input.", file=sys.stderr)
        return FAULT


def main() -> None:
    sys.exit(run())
