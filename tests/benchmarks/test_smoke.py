"""Each benchmark at a tiny size. The one that fetches a model runs only if FEDCIP_TEST_DOWNLOADS is set."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fedcip_textwm.documents import write_csv
from tests.text.corpus import corpus

pytestmark = pytest.mark.smoke

REPOSITORY = Path(__file__).parents[2]
SHORT = "--data-dir {tmp}/images --runs {tmp}/runs --seeds 1 --most-rounds 2"
BENCHMARKS = {
    "attacks": (f"cnn {SHORT} --attacks prune-50", r"`prune-50` .* 1 of 1 \|"),
    "audit_speed": (f"{SHORT} --model mlp --large mlp", r"1000 deliveries, disguised: .* MiB\. .*client-01"),
    "commands": ("small", r"\| `fedcip.trace` \| \d"),
    "cost": (
        "lora --data-dir {tmp}/few --runs {tmp}/runs --seeds 1 --most-rounds 1",
        r"`lora` \| \d.* 1 of 1 \|",
    ),
    "deployment": ("rounds --rounds 2", r"most MB in rounds 1 to \d+: ServerApp \d"),
    "fidelity": (f"{SHORT} --only mlp", r"mlp: protected \d.* lowest WMdacc \d"),
    "flower_app": (SHORT, r"FedCIP \d.*stock Flower \d"),
    "formats": (
        "--runs {tmp}/runs --most-rounds 2 --models lstm --forms zip",
        r"zip .* by the API and the page",
    ),
    "fuzz": ("--uploads 20 --files 5", r'"wrapped checkpoint": {.*"refused"'),
    "innocents": (f"{SHORT} --only escape chance --audits 4 --tasks mlp cnn", r"(?s)rank 4: .*2 audits: "),
    "leaks_needed": ("--trials 2", r"\| 100 \| 0.5 \| 7 \| \d+%"),
    "mixes": ("--stories 1 --mixes 2", r'"mixes": 2'),
    "paper": (f"{SHORT} --rounds 1 --only iid pruning", r"\| pruning \| 0.9 \| default \| \d"),
    "probing": (
        f"mlp {SHORT} --queries 32 --slow-queries 16 --innocents 4 --cost",
        r"(?s)1,000 probes take .*`distilled` \| 0 of 1 .*0 innocents named",
    ),
    "realign": (
        "{tmp}/images --parts recovery chance cost --models mlp --steps 8 --seeds 1",
        r"mlp, PyTorch: .* MiB, \[",
    ),
    "scale": ("large --millions 0", r"MB private to the ServerApp's"),
    "service": ("--gigabytes 0", r"(?s)its bundle .*A page of 1,000 members"),
    "speed": ("--alone --models mlp --repeats 1", r"`mlp`, 199,210 \| FedCIP \| \d"),
    "tables": ("diabetes --seeds 1 --most-rounds 1", r"`diabetes` \| \d"),
    "text_false_claims": (
        "{tmp}/few/train.csv --documents 300 --trials 1",
        r"marked with another key +claims 0 of 1",
    ),
    "text_federation": ("{tmp}/many --runs {tmp}/runs --seeds 1 --rounds 1", r"named \('client-07',\)"),
    "text_fidelity": ("{tmp}/few/train.csv --seeds 1", r"unmarked, des triggers +\| accuracy \d"),
    "text_scale": ("{tmp}/few/train.csv --sizes 300", r"(?s)verify --url .*text.verify +\d"),
    "transport": ("--megabytes 1", r"FedCIP \| \d.*\n\| curl \| \d"),
    "whole": (
        "simulated --model mlp --data-dir {tmp}/images --rounds 2",
        r"\| FedCIP \| \d.*\n\| Plaintext FedAvg \| \d.*\n\| SecAgg\+ \| \d",
    ),
}
"""The arguments, and a pattern that the output must hold."""


def write_images(folder, margin):
    """The digits in the format of MNIST and Fashion-MNIST, for which they stand in."""
    folder.mkdir()
    digits = load_digits()
    images = np.pad(15 * digits.images, [(0, 0), (margin, margin), (margin, margin)])
    for part, rows in (("train", slice(300)), ("t10k", slice(300, 400))):
        for kind, values in (("images-idx3", images[rows]), ("labels-idx1", digits.target[rows])):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (folder / f"{part}-{kind}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())


def write_texts(folder, per_class):
    folder.mkdir()
    for seed, (part, size) in enumerate((("train", per_class), ("test", 20))):
        write_csv(folder / f"{part}.csv", *corpus({"0": size, "1": size}, length=16, seed=seed))


@pytest.mark.parametrize("name", BENCHMARKS)
def test_it_runs(name, tmp_path, request):
    if name == "cost" and not os.environ.get("FEDCIP_TEST_DOWNLOADS"):
        pytest.skip("FEDCIP_TEST_DOWNLOADS is not set")
    if name in ("deployment", "transport"):
        request.getfixturevalue("caddy")
    write_images(tmp_path / "images", 10 if name == "flower_app" else 0)
    write_texts(tmp_path / "few", 200)
    write_texts(tmp_path / "many", 1500)  # One client's tenth must be enough for triggers.
    arguments, pattern = BENCHMARKS[name]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            f"benchmarks.{name}",
            *(each.format(tmp=tmp_path) for each in arguments.split()),
        ],
        cwd=REPOSITORY,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(pattern, done.stdout), done.stdout


def test_every_benchmark_is_listed():
    scripts = {path.stem for path in REPOSITORY.glob("benchmarks/*.py") if "__main__" in path.read_text()}
    assert scripts - {"flare_round"} == set(BENCHMARKS)  # That one runs only in FLARE's own environment.
