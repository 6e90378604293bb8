"""Each example in a short form. Those that fetch a model run only if FEDCIP_TEST_DOWNLOADS is set."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import fedcip
from fedcip.cli import run as main
from fedcip.testing import run

EXAMPLES = Path(__file__).parents[2] / "examples"
SHORT = {"clients": 3, "fraction": 1, "rounds": 1, "epochs": 1}
IMAGES, LABELS = (load_digits().images[:60] * 15).astype(np.uint8), load_digits().target[:60]


def short_run(folder, config=None, **settings):
    federation = fedcip.init(folder / "run", config, **settings | SHORT)
    run(federation.folder)
    assert fedcip.trace(federation.final_copy("client-01"), federation=federation).accused == ("client-01",)
    return federation


def fetch(model):
    if not os.environ.get("FEDCIP_TEST_DOWNLOADS"):
        pytest.skip("FEDCIP_TEST_DOWNLOADS is not set")
    from huggingface_hub import hf_hub_download

    hf_hub_download(model, "model.safetensors")


@pytest.mark.parametrize("config", sorted(EXAMPLES.glob("paper/*.toml")), ids=lambda path: path.stem)
def test_the_papers_settings(tmp_path, config):
    np.savez(tmp_path / "few.npz", x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:9], y_test=LABELS[:9])
    short_run(tmp_path, config, dataset=tmp_path / "few.npz")


def test_own_model_as_a_script_on_flowers_engine(tmp_path):
    script = EXAMPLES / "own_model" / "own_model.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("final copy sent to client-03.\n"), done.stderr


def test_opacus_with_its_defaults(tmp_path):
    from examples.private import private

    own = {"model": private.build, "loaders": private.loaders, "train": private.train}
    run(federation := fedcip.init(tmp_path, **own, **private.SETTINGS | {"rounds": 3}))
    assert federation.metrics[-1].accuracy > 0.5
    assert fedcip.trace(federation.final_copy("client-01"), federation=federation).accused == ("client-01",)


def test_pretrained(tmp_path):
    fetch("timm/resnet18.a1_in1k")
    from examples.pretrained import pretrained

    for number, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (folder := tmp_path / "images" / str(label % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((40 + number, 50)).save(folder / f"{number}.jpg")
    short_run(tmp_path, model=pretrained.build, dataset=tmp_path / "images", **pretrained.SETTINGS)


def test_lora(tmp_path):
    fetch("sentence-transformers/all-MiniLM-L6-v2")
    from examples.lora import lora

    rows = (f"The {number}th film was {['dull', 'fine'][number % 2]},{number % 2}\n" for number in range(300))
    (tmp_path / "train.csv").write_text("text,label\n" + "".join(rows))
    (tmp_path / "test.csv").write_text("text,label\n" + "It was fine,1\n" * 3)
    federation = short_run(
        tmp_path, model=lora.build, loaders=lora.loaders, data_dir=tmp_path, **lora.SETTINGS
    )
    assert (
        main(["save-pretrained", str(federation.kit("client-01")), "--out", str(tmp_path / "adapters")]) == 0
    )
    assert (tmp_path / "adapters" / "adapter_config.json").exists()
    assert fedcip.trace(tmp_path / "adapters", federation=federation).accused == ("client-01",)
    lora.merge(federation.final_copy("client-02"), tmp_path / "merged")
    assert fedcip.trace(tmp_path / "merged", federation=federation).accused == ("client-02",)
