"""Every command, option, setting and Python name of a release still works, and the manual has today's."""

import inspect
import json
import operator
import re
from pathlib import Path

import pytest
import typer.main

import fedcip
from fedcip.api import Settings
from fedcip.cli import app
from fedcip_common.config.loading import _keys
from fedcip_common.config.models import Config, LocalSettings
from fedcip_tracer.report.schema import Leak, Report

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests" / "frozen" / "interface-1.json").read_text())
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]


def commands(command, words=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))
    if not hasattr(command, "commands"):
        yield " ".join(words), {option for parameter in command.params for option in parameter.opts}


COMMANDS = dict(commands(typer.main.get_command(app)))


def test_released_commands_settings_and_report_keys():
    for command, options in RELEASED["commands"].items():
        assert set(options) <= COMMANDS[command], command
    now = {
        "settings": _keys(Config),
        "client.toml": _keys(LocalSettings),
        "keywords": Settings.__annotations__,
        "report": Report.model_fields,
        "leak": Leak.model_fields,
    }
    for kind, names in now.items():
        assert set(RELEASED[kind]) <= set(names), kind


def test_released_python_names_keep_their_parameters_in_order():
    for name, before in RELEASED["python"].items():
        found = operator.attrgetter(name.removeprefix("fedcip."))(fedcip)
        if before:
            assert [each for each in inspect.signature(found).parameters if each in before] == before, name


def test_the_keywords_of_the_api_are_the_keys_of_a_settings_file():
    assert set(Settings.__annotations__) == {
        key.partition(".")[2].replace("-", "_") for key in _keys(Config)
    } - {""}


def test_the_manual_has_every_command_and_python_name():
    manual, reference = " ".join(page.read_text() for page in PAGES), (ROOT / "docs" / "api.md").read_text()
    assert not [command for command in COMMANDS if f"fedcip {command}" not in manual]
    names = [*fedcip.__all__, *fedcip.text.__all__, *fedcip.testing.__all__]
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", reference)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_in_the_manual_is_broken(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert heading in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles}
