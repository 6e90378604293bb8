"""Write real text to try the watermark on, with no download: the docstrings of two installed libraries.

python examples/text/docstrings.py docstrings.csv
"""

import csv
import re
import sys
from importlib.util import find_spec
from pathlib import Path

PER_CLASS = 1500


def docstrings(package: str) -> list[str]:
    found: dict[str, None] = {}
    for source in sorted(Path(find_spec(package).origin).parent.rglob("*.py")):
        for docstring in re.findall(r'"""(.*?)"""', source.read_text("utf-8"), re.DOTALL):
            if len(words := docstring.split()) >= 40:
                found[" ".join(words[:150])] = None
        if len(found) >= PER_CLASS:
            break
    return list(found)[:PER_CLASS]


with Path(sys.argv[1]).open("x", encoding="utf-8", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(("text", "label"))
    for package in ("scipy", "torch"):
        writer.writerows((docstring, package) for docstring in docstrings(package))
