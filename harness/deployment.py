"""What the tests ask of a federation on a stage."""

import json
from pathlib import Path

import tomli_w

from fedcip.compose.files import write_compose_files
from fedcip_common.config.models import load_config
from fedcip_common.kit.handover import ledger_in
from harness.stage import Stage

REPOSITORY = Path(__file__).parents[1]


def stage_for(root, **tables):
    (root / "federation.toml").write_text(tomli_w.dumps(tables))
    write_compose_files(load_config(root / "federation.toml"), root, REPOSITORY)
    return Stage(root / "compose.yaml", root)


def history(stage):
    """Of the server's ledger, which is verified on each call."""
    return ledger_in(stage.volume("server")).history


def as_owner(stage, *command, **options):
    return stage.run("tracer", "fedcip", *command, "--federation", "/federation", **options)


def status(stage):
    return json.loads(stage.run("tracer", "fedcip", "status", "/federation", "--json"))


def verdict(stage, *suspects):
    """From the tracer's service."""
    stage.wait_for("the tracer", lambda: stage.is_healthy("tracer"))
    access = ["--url", "http://127.0.0.1:8700", "--token-file", "/federation/tracer/token"]
    return json.loads(stage.run("tracer", "fedcip", "trace", *suspects, *access, "--json"))
