"""The tutorial, followed to the letter from an empty folder."""

import re
import subprocess
from pathlib import Path

from fedcip_common.flower.environment import flower_environment

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def test_the_tutorial_ends_with_the_leaker_named(tmp_path):
    """A block after a file's name is that file. Shell blocks are run, and must print what follows them."""
    printed = ""
    for name, kind, block in re.findall(
        r"(?:`(\w+\.\w+)`:\n\n)?```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.S
    ):
        if name:
            (tmp_path / name).write_text(block)
        elif kind == "sh":
            options = {"cwd": tmp_path, "env": flower_environment(), "capture_output": True, "text": True}
            done = subprocess.run(["bash", "-e", "-c", block], **options)
            assert done.returncode == 0, done.stdout + done.stderr
            printed = done.stdout
        else:
            for line in block.splitlines():
                assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed
    assert "bay-clinic is named" in re.sub(r"<.*?>", "", (tmp_path / "report.html").read_text())
