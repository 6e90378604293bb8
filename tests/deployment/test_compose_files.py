import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import numpy as np
import pytest
import tomli_w
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedcip.compose.files import FILES, write_compose_files
from fedcip.compose.volumes import provision_volumes
from fedcip_client.settings import local_settings
from fedcip_common.config.models import load_config
from fedcip_common.errors import InputError
from fedcip_common.kit.kits import ClientSecrets, open_kit
from harness.deployment import REPOSITORY, stage_for
from tests.deployment.owners_project import write_project

NAMES = ["server", 'a "b": $HOME ${X}', "<c> #d 'é'"]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())


@pytest.fixture
def awkward(tmp_path, fedcip):
    """The folder of compose files for awkward names and an awkward path."""
    np.savez(tmp_path / "my $data: 1.npz", x_train=[[0.0]])
    settings = {"task": {"dataset": "my $data: 1.npz"}, "federation": {"clients": NAMES, "fraction": 1.0}}
    (tmp_path / "f.toml").write_text(tomli_w.dumps(settings))
    fedcip("compose", "write", tmp_path / "f.toml", "--out", tmp_path, "--source", REPOSITORY)
    return tmp_path


def test_the_repositorys_files_are_those_of_its_config(tmp_path):
    shutil.copytree(REPOSITORY / "docker", tmp_path / "docker")
    write_compose_files(load_config(tmp_path / "docker" / "federation.toml"), tmp_path, tmp_path)
    for name in FILES:
        assert (tmp_path / name).read_text() == (REPOSITORY / name).read_text()


def test_each_container_mounts_only_its_own_kit_and_no_member_shares_a_network_with_the_server():
    services = yaml.safe_load((REPOSITORY / "compose.yaml").read_text())["services"]
    assert services.pop("provision")["network_mode"] == "none"
    shared = {"server": {"server", "handover"}, "tracer": {"owner", "handover"}}
    stages = re.findall(r"^FROM \S+ AS (\S+)", (REPOSITORY / "docker" / "Dockerfile").read_text(), re.M)
    for name, service in services.items():
        assert {mount.split(":")[0] for mount in service["volumes"]} == shared.get(name, {name})
        assert ("link" in service["networks"]) == (name in ("proxy", "server"))
        assert service["healthcheck"] and service["restart"] != "no" and "user" not in service
        assert service["build"]["target"] in stages
    assert services["server"]["networks"] == ["link"] and "ports" not in services["server"]


def test_names_and_paths_stay_text(awkward):
    text = (awkward / "compose.yaml").read_text()
    assert "$" not in text.replace("$$", "")
    services = yaml.safe_load(text.replace("$$", "$"))["services"]
    assert [services[f"client-0{index}"]["labels"]["fedcip.client"] for index in range(3)] == NAMES
    config = tomllib.loads(services["provision"]["environment"]["FEDCIP_CONFIG"])
    mount = services["client-02"]["volumes"][1]
    assert config["federation"]["clients"] == NAMES
    assert (mount["source"], mount["target"]) == (str(awkward / "my $data: 1.npz"), config["task"]["dataset"])
    assert len(services["server"]["volumes"]) == 2


def test_a_client_with_data_of_its_own_mounts_no_others(tmp_path):
    settings = {"task": {"dataset": "{client}/data.npz"}, "federation": {"clients": 3, "fraction": 1.0}}
    for index in range(3):
        with pytest.raises(InputError, match=f"nothing at .*client-0{index}"):
            stage_for(tmp_path, **settings)
        (tmp_path / f"client-0{index}").mkdir()
        (tmp_path / f"client-0{index}" / "data.npz").touch()
    services = stage_for(tmp_path, **settings).services
    dataset = tomllib.loads(services["provision"]["environment"]["FEDCIP_CONFIG"])["task"]["dataset"]
    _, mount = services["client-01"]["volumes"]
    assert mount["source"] == str(tmp_path / "client-01" / "data.npz")
    assert mount["target"] == dataset.replace("{client}", "client-01")
    assert mount in services["provision"]["volumes"]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_compose_accepts_the_files(awkward):
    for folder in (REPOSITORY, awkward):
        command = ["docker-compose", "-f", FILES[0], "-f", FILES[1], "config"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        client = yaml.safe_load(done.stdout)["services"]["client-01"]
        assert (client["build"]["target"], done.stderr) == ("client-cuda", "")


def test_a_compose_file_of_the_users_own_is_not_overwritten(awkward, fedcip):
    (awkward / "compose.yaml").write_text("services: {}")
    arguments = ("compose", "write", awkward / "f.toml", "--out", awkward, "--source")
    assert "will not be overwritten" in fedcip(*arguments, REPOSITORY, expect=2)
    assert "--source" in fedcip(*arguments, awkward, expect=2)


def test_provisioning_again_touches_no_kit(tmp_path):
    settings = tomli_w.dumps({"federation": {"clients": NAMES, "fraction": 1.0}})
    owner, kits = tmp_path / "federation", tmp_path / "kits"
    provision_volumes(settings, owner, kits, os.getuid())
    assert [open_kit(ClientSecrets, kits / f"client-0{index}").secrets.name for index in range(3)] == NAMES
    assert not (owner / "server").exists() and not any((owner / "clients").iterdir())

    (kits / "server" / "ledger.jsonl").write_text("longer by now")
    provision_volumes(settings, owner, kits, os.getuid())
    provision_volumes(f"{settings}rounds = 2", owner, kits, os.getuid())  # An amendment may have set it.
    with pytest.raises(InputError, match="other settings"):
        provision_volumes(f"{settings}[task]\nmodel = 'cnn'", owner, kits, os.getuid())
    shutil.rmtree(owner)
    with pytest.raises(InputError, match="No kit is overwritten"):
        provision_volumes(settings, owner, kits, os.getuid())
    assert (kits / "server" / "ledger.jsonl").read_text() == "longer by now"


def test_the_images_install_what_the_project_depends_on():
    wanted = {line.replace("[simulation]", "") for line in PROJECT["project"]["dependencies"]}
    groups = PROJECT["dependency-groups"].values()
    assert {line for group in groups for line in group if isinstance(line, str)} <= wanted


def _group(name):
    for line in PROJECT["dependency-groups"][name]:
        yield from [Requirement(line)] if isinstance(line, str) else _group(line["include-group"])


def _installed_with(requirements):
    found, pending = set(), list(requirements)
    while pending:
        requirement = pending.pop()
        for extra in {"", *requirement.extras}:
            if (key := (canonicalize_name(requirement.name), extra)) not in found:
                found.add(key)
                needs = map(Requirement, metadata.requires(requirement.name) or [])
                pending += [
                    each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in found}


@pytest.mark.parametrize(
    ("image", "modules"),
    [
        ("server", "fedcip_server.launch.launcher, fedcip_server.launch.status, fedcip_server.app"),
        ("client", "fedcip_client.launch.node, fedcip.compose.volumes, fedcip.provisioning.issuing"),
        (
            "tracer",
            "fedcip_tracer.service.run, fedcip_tracer.suspect.onnx_file, fedcip.owner.export",
        ),
    ],
)
def test_each_image_can_import_its_commands(image, modules):
    """All that its group would not install is hidden."""
    present = _installed_with(_group(image)) | {"fedcip"}
    hidden = [
        module
        for module, sources in metadata.packages_distributions().items()
        if not present & set(map(canonicalize_name, sources)) and module not in sys.stdlib_module_names
    ]
    assert ("torch" in hidden) == (image == "server")
    script = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import fedcip.cli, {modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_more_packages_and_torchs_index_reach_the_builds(tmp_path, fedcip):
    write = (
        "compose",
        "write",
        REPOSITORY / "docker" / "federation.toml",
        "--out",
        tmp_path,
        "--source",
        REPOSITORY,
    )
    fedcip(
        *write, "--package", "timm>=1", "--package", "monai[all]", "--torch-index", "https://torch.test/cu126"
    )
    plain, gpu = (yaml.safe_load((tmp_path / name).read_text())["services"] for name in FILES)
    for name in ("provision", "client-00", "tracer"):
        assert plain[name]["build"]["args"] == {"PACKAGES": "timm>=1 monai[all]"}
    assert gpu["client-00"]["build"]["args"] == {"TORCH_CUDA_INDEX": "https://torch.test/cu126"}
    assert "is no package" in fedcip(*write, "--package", "timm --index-url x", expect=2)


def test_a_members_volume_gets_the_paths_of_its_container(tmp_path):
    settings = write_project(tmp_path / "mnt").read_text().replace("data/", f"{tmp_path}/mnt/data/")
    settings = settings.replace("nets.model:build", "mlp").replace('"nets",', "")
    provision_volumes(settings, tmp_path / "owner", tmp_path / "volumes", os.getuid())
    kit = open_kit(ClientSecrets, tmp_path / "volumes" / "client-01")
    assert local_settings(kit).dataset == f"{tmp_path}/mnt/data/south.csv"
