"""What the source imports is declared, and nothing else is."""

import ast
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def imported_modules():
    for package in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        for path in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield node.module


def test_the_dependencies_are_just_what_is_imported():
    tops = {name.partition(".")[0] for name in imported_modules()} - sys.stdlib_module_names
    sources = metadata.packages_distributions()
    imported = {canonicalize_name(sources[top][0]) for top in tops if not top.startswith("fedcip")}
    extras = PROJECT["project"]["optional-dependencies"]
    lines = [*PROJECT["project"]["dependencies"], *extras["huggingface"], *extras["tensorboard"]]
    assert imported == {canonicalize_name(Requirement(line).name) for line in lines}
