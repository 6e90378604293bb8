"""What a member can learn: no model without a fingerprint, no other member's data, update or noise."""

import io
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tomli_w
import torch
import yaml
from torch.utils.data import DataLoader

from fedcip.testing import round_of, run, unreachable
from fedcip_client import training
from fedcip_client.data.batches import Loaded, loader_of
from fedcip_common.ckks.ciphertext import Ciphertext
from fedcip_common.ckks.compact import WHOLE_BYTES
from fedcip_common.ckks.secret import CkksKey, GarbageError
from fedcip_common.config.schedule import hides_each, shares
from fedcip_common.crypto import keys, signing
from fedcip_common.errors import InputError
from fedcip_common.kit.checkpoints import MAGIC, load_checkpoint
from fedcip_common.kit.kits import ClientSecrets, open_kit
from fedcip_common.protocol import wire
from fedcip_common.protocol.messages import TrainRequest
from fedcip_common.watermark.fingerprints import rms
from fedcip_tracer.evidence import open_evidence
from harness.deployment import REPOSITORY
from harness.federations import final_copy, history, make
from harness.service import in_thread
from tests.support.models import TINY
from tests.support.tampering import opened, resigned


def contents(*paths):
    """Of every file, and of every file in an archive."""
    for path in (each for top in paths for each in [top, *top.rglob("*")] if each.is_file()):
        yield (content := path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                yield from map(archive.read, archive.namelist())


def models_in(content, kit):
    """Whatever a member's keys get out of these bytes: a state dict, or ciphertext from any offset on."""
    key, layout = CkksKey(kit.secrets.ckks_key), kit.terms.layout
    if content[8:9] == b"{":
        yield safetensors.numpy.load(content)
    start = content.find(WHOLE_BYTES.to_bytes(4, "little"))
    try:
        if start >= 0:
            yield key.weights(Ciphertext(content[start:]), layout)
    except ValueError, GarbageError:
        return


def test_a_member_with_a_hand_over_and_a_bundle_gets_no_model_without_a_fingerprint(
    federation, tmp_path, fedcip
):
    member, evidence = (
        open_kit(ClientSecrets, federation / "clients" / "client-01"),
        open_evidence(federation),
    )
    for out in ("handover", "handover.zip"):
        fedcip("handover", federation / "server", "--out", tmp_path / "sent" / out)
    with in_thread(federation, tmp_path / "store") as tracer:
        tracer.add(case := tracer.open_case(), final_copy(federation, "client-02"))
        (tmp_path / "sent" / "bundle.zip").write_bytes(tracer.get(f"/api/cases/{case}/bundle").content)

    def distances(*paths):
        models = [model for content in contents(*paths) for model in models_in(content, member) if model]
        return [
            min(
                rms(model["3.weight"] - clean["3.weight"]) / rms(clean["3.weight"])
                for clean in (evidence.owners_copy, evidence.initial)
            )
            for model in models
        ]

    assert min(distances(federation / "server")) == 0, "the search does find a checkpoint"
    assert not distances(tmp_path / "sent") and min(distances(member.folder)) > 0.08
    for key in (
        member.secrets.signing_key,
        member.secrets.mark_key,
        keys.digest(member.secrets.ckks_key),
        None,
    ):
        with pytest.raises(InputError, match="owner"):
            load_checkpoint(tmp_path / "sent" / "handover", evidence.ledger.history.head, key)
    assert not any(MAGIC in content for content in contents(tmp_path / "sent"))


@pytest.mark.parametrize(
    "task",
    [
        {"dataset": "data/{client}.csv"},
        {"dataset": "data/{client}.csv", "data-dir": "data"},
        {"loaders": "nets.small:loaders", "data-dir": "data"},
        {"loaders": "nets.small:loaders", "data-dir": "nets/{client}"},
    ],
    ids=str,
)
def test_a_container_sees_the_code_and_its_own_data_and_nothing_else(tmp_path, fedcip, task):
    names = ["north", "south", "east"]
    files = {
        "nets/small.py": "code",
        "nets/__init__.py": "code",
        "public.pt": "weights",
        "all.csv": " ".join(names),
    }
    for name in names:
        files |= {f"data/{name}.csv": name, f"nets/{name}/x.npy": name, f"run/clients/{name}/kit.json": "key"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    settings = {
        "task": task | {"model": "nets.small:build"},
        "federation": {"clients": names, "fraction": 1.0},
    }
    (tmp_path / "f.toml").write_text(tomli_w.dumps(settings))
    write = "compose", "write", tmp_path / "f.toml", "--out", tmp_path, "--source", REPOSITORY, "--with"
    fedcip(*write, tmp_path / "public.pt")
    services = yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]
    for index, name in enumerate(names):
        sources = [Path(mount["source"]) for mount in services[f"client-0{index}"]["volumes"][1:]]
        assert set(contents(*sources)) == {b"code", b"weights", name.encode()}
    assert "to every member" in fedcip(*write, tmp_path, expect=2)


def test_a_sum_that_dropouts_leave_to_one_client_is_never_shown(tmp_path):
    counts = dict(
        zip(("big", "mid-1", "mid-2", "small-1", "small-2"), (5000, 2400, 2400, 100, 100), strict=True)
    )
    folder, asked = (
        make(tmp_path, task=TINY, federation={"clients": list(counts), "fraction": 1, "rounds": 2}),
        [],
    )

    def tamper(name, request, respond):
        if not round_of(request):
            body, _ = opened(folder, reply := respond(request))
            return (
                resigned(folder, request, body, samples=counts[name])
                if body.answer.kind == "joining"
                else reply
            )
        asked.append(
            TrainRequest.model_validate_json(signing.unverified_body(wire.header_of(request.content)))
        )
        return unreachable(request) if name.startswith("mid") and asked[-1].round == 1 else respond(request)

    run(folder, tamper)
    first, second = history(folder).rounds
    assert first.faults == {"mid-1": "unreachable", "mid-2": "unreachable"} and first.checkpoint.number == 1
    assert {each.client: each.share for each in asked[5:8]} == {"big": 0.5, "small-1": 0.25, "small-2": 0.25}
    assert len(second.uploads) == 5


@pytest.mark.parametrize("seed", range(50))
def test_any_whole_cohorts_shares_hide_each_update(seed):
    rng = random.Random(seed)
    samples = {str(number): int(10 ** rng.uniform(0, 9)) for number in range(rng.randint(3, 30))}
    assert hides_each(list(shares(samples).values()))


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
)
@pytest.mark.unseeded
def test_noise_drawn_in_training_is_secret_and_only_the_batch_order_is_not(tmp_path, monkeypatch, device):
    first = make(tmp_path / "first", task=TINY, federation={"clients": 3, "fraction": 1, "rounds": 1})
    second, drawn = shutil.copytree(first, tmp_path / "second"), []

    def train(model, data, settings, rng, hooks):
        order = next(
            iter(loader_of(Loaded(DataLoader(range(1000), 20, shuffle=True)), 1, model, rng))
        ).tolist()
        drawn.append((order, torch.rand(1, device=device).item(), np.random.random(), random.random()))
        torch.manual_seed(0), np.random.seed(0), random.seed(0)  # As a user's code may.

    monkeypatch.setattr(training, "train", train)
    run(first), run(second)
    orders, *noises = zip(*drawn, strict=True)
    assert orders[:3] == orders[3:] and orders[0] != orders[1]
    assert all(len(set(noise)) == 6 for noise in noises)
