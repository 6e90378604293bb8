"""A kit is all that a member needs besides its data, and tells nothing of the owner's machine."""

import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import fedcip as api
from fedcip.provisioning.layout import describe
from fedcip.testing import run
from fedcip_client.known_answer import check_known_answer, make_known_answer
from fedcip_client.sensitivity import Call
from fedcip_client.settings import local_settings
from fedcip_client.weights import fixed_of
from fedcip_common.errors import InputError
from fedcip_common.flower.control import free_port
from fedcip_common.kit.kits import ClientSecrets, open_kit
from harness.federations import history, make
from tests.deployment.owners_project import LAYERS, write_project
from tests.support.models import TINY


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owners-machine")
    api.init(folder / "run", write_project(folder, server=f"127.0.0.1:{free_port()}"))
    return folder


@pytest.fixture
def kit(project, tmp_path):
    return shutil.copytree(project / "run" / "clients" / "north", tmp_path / "sent" / "kit")


def check(kit, *options):
    """In a process that has not imported the owner's modules."""
    command = [sys.executable, "-P", "-m", "fedcip", "client", "check", kit, *options]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"no_proxy": "*"})
    assert done.returncode == 2, done.stderr
    return done.stdout + done.stderr


def test_no_kit_holds_a_path_of_the_owners(project, tmp_path, fedcip):
    run_folder = shutil.copytree(project / "run", tmp_path / "run")
    fedcip("enrol", "west", "--federation", run_folder)
    files = [
        path for part in ("clients", "server") for path in (run_folder / part).rglob("*") if path.is_file()
    ]
    assert len(files) > 30 and not [path for path in files if b"owners-machine" in path.read_bytes()]


def test_the_check_says_what_to_mend(kit):
    said = check(kit)
    assert "with 2 pinned files" in said and "ok    Model" in said and "ok    Device  cpu" in said
    assert "MEND  Server" in said and "cannot be reached directly" in said
    assert "MEND  Data" in said and "Give --data" in said and "not ready: see server, data" in said


def test_a_member_whose_model_computes_something_else_is_found_out(project, kit, tmp_path):
    own = shutil.copytree(kit / "code", tmp_path / "own")
    (own / "nets" / "layers.py").write_text(LAYERS.replace("ReLU", "Sigmoid"))
    said = check(kit, "--data", project / "data" / "north.csv", "--import-path", own)
    assert "MEND  Model" in said and "computes something else" in said


def test_such_a_member_never_joins(tmp_path, monkeypatch):
    folder = make(tmp_path, task=TINY)
    path = folder / "clients" / "client-01" / "known-answer.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        form, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
    safetensors.torch.save_file(tensors | {"outputs": 1.1 * tensors["outputs"]}, path, form)

    def in_a_process_of_its_own(name, request, respond):
        monkeypatch.setattr("fedcip_client.task._models", {})
        return respond(request)

    run(folder, in_a_process_of_its_own)
    assert set(history(folder).members) - set(history(folder).joined) == {"client-01"}
    assert "computes something else" in path.with_name("client.log").read_text()


@pytest.mark.parametrize(
    ("name", "state"),
    [("nets/layers.py", "was edited"), ("torch.py", "was added"), ("nets/model.py", "is missing")],
)
def test_code_that_is_not_the_pinned_code_is_never_run(kit, name, state):
    (path := kit / "code" / name).write_text("")
    if state == "is missing":
        path.unlink()
    with pytest.raises(InputError, match=f"{path} {state}"):
        local_settings(open_kit(ClientSecrets, kit))


def test_compiled_code_that_nobody_could_read_is_dropped(kit):
    (compiled := kit / "code" / "nets" / "__pycache__").mkdir(exist_ok=True)
    (compiled / "layers.cpython-314.pyc").write_bytes(b"")
    assert local_settings(open_kit(ClientSecrets, kit)).import_path == [str(kit / "code")]
    assert not compiled.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_another_users_file_above_a_kit_names_no_code(project, kit, tmp_path):
    shutil.copy(project / "run" / "paths.json", tmp_path)
    assert str(project) in local_settings(open_kit(ClientSecrets, kit)).import_path
    os.chown(tmp_path / "paths.json", 12345, -1)
    assert str(project) not in local_settings(open_kit(ClientSecrets, kit)).import_path


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (["*"], "is data or a key"),
        (["nets/layers.py"], "lacks nets/model.py"),
        (["nets", "net"], "matches no file"),
        (["../other"], "inside a folder"),
    ],
)
def test_what_should_not_be_shipped_is_refused(project, code, words):
    with pytest.raises(InputError, match=words):
        api.check(project / "federation.toml", code=code)


class Reader(nn.Module):
    def __init__(self, activation="relu", heads=4, norm_first=False):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 32), nn.Linear(32, 3)
        layer = nn.TransformerEncoderLayer(
            32, heads, 64, activation=activation, batch_first=True, norm_first=norm_first
        )
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def forward(self, batch, pool=True):
        return {"logits": self.head(self.layers(self.words(batch["ids"]) * batch["mask"][..., None]).mean(1))}


@pytest.mark.parametrize("change", [{"activation": "gelu"}, {"heads": 2}, {"norm_first": True}], ids=str)
def test_the_known_answer_tells_close_models_apart_and_holds_no_sample(tmp_path, change):
    layout, ids = describe(model := Reader()), torch.randint(2, 50, (8, 12))
    call, fixed = Call(({"ids": ids, "mask": ids > 0},), {"pool": True}), fixed_of(model, layout)
    (path := tmp_path / "answer").write_bytes(make_known_answer(model, Reader(), layout, fixed, call))
    check_known_answer(path, Reader(), layout, fixed)
    assert safetensors.torch.load_file(path)["0"].max() == 1
    with pytest.raises(InputError, match="computes something else"):
        check_known_answer(path, Reader(**change), layout, fixed)


def test_a_model_that_draws_noise_or_takes_text_has_no_known_answer():
    class Noisy(nn.Linear):
        def forward(self, x, note=None):
            return super().forward(x) + torch.randn(len(x), 1)

    layout = describe(model := Noisy(8, 8))
    for call in (Call((torch.ones(4, 8),), {}), Call((torch.ones(4, 8), "a patient's name"), {})):
        assert make_known_answer(model, model, layout, {}, call) is None


def test_a_model_that_is_never_built_the_same_twice_has_no_known_answer():
    class Sketched(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.register_buffer("sketch", torch.randn(8, 8), persistent=False)

        def forward(self, x):
            return super().forward(x @ self.sketch)

    layout, call = describe(model := Sketched()), Call((torch.ones(4, 8),), {})
    assert make_known_answer(model, model, layout, {}, call)
    assert make_known_answer(model, Sketched(), layout, {}, call) is None
