"""Three members have the wheel, a kit and their own data, on networks such as hospitals have: `make e2e`.

A round needs all three. One is behind Squid, one behind a Squid that inspects TLS, and one on a bad link.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from math import inf
from pathlib import Path

import pytest

from fedcip_common.kit.credentials import read_contact
from harness.deployment import REPOSITORY
from harness.federations import history, trace
from harness.network import Network, can_isolate
from tests.deployment.owners_project import MEMBERS, write_project

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.skipif(
        not (can_isolate() and shutil.which("squid") and os.access("/dev/net/tun", os.W_OK)),
        reason="needs namespaces, TUN devices and Squid",
    ),
]

NAME, CUT_SECONDS = "fl.consortium.test", 300


def install_wheel(venv):
    """The libraries are this environment's, without its link to the source."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = sys.executable, "-m", "pip", "--quiet"
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", venv, REPOSITORY], check=True)
    subprocess.run(
        [*pip, "--python", venv, "install", "--no-deps", "--no-index", *venv.glob("*.whl")], check=True
    )
    (next(venv.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    where = [venv / "bin" / "python", "-I", "-c", "import fedcip_client as each; print(each.__file__)"]
    assert Path(subprocess.check_output(where, text=True)).is_relative_to(venv)
    return venv / "bin" / "fedcip"


def test_members_behind_proxies_and_on_a_bad_link_train_from_their_kits_alone(caddy, tmp_path, fedcip):
    project, run, command = tmp_path / "project", tmp_path / "run", install_wheel(tmp_path / "venv")
    fedcip("init", write_project(project, server=f"{NAME}:9092"), "--out", run)
    for name in MEMBERS:
        (tmp_path / name).mkdir()
        (run / "clients" / name).move(tmp_path / name / "kit")
        (project / "data" / f"{name}.csv").move(tmp_path / name / "own.csv")
    shutil.rmtree(project)

    with Network() as network:
        for host in ("server", "squid", *MEMBERS):
            network.add_host(host)
        names = {NAME: network.wire("squid", "server")}
        squid = network.start_squid("squid", names, ("ward", "p@ss"), read_contact(run / "server").ca)
        proxies = {
            "north": f"http://ward:p%40ss@{network.wire('north', 'squid')}:3128",
            "south": f"http://ward:p%40ss@{network.wire('south', 'squid')}:3129",
        }
        address, link = network.bad_wire("east", "server", delay=0.08, loss=0.01)
        options = {
            "north": [],
            "south": ["--proxy-ca", squid / "ca.crt"],
            "east": ["--server", f"{address}:9092"],
        }
        logs = {}

        def client(name, verb, *more, proxy=None):
            environment = {"PATH": os.defpath, "HOME": tmp_path / name, "OMP_NUM_THREADS": "1"}
            environment |= {"https_proxy": proxy or proxies.get(name, "")}
            arguments = command, "client", verb, "kit", "--data", "own.csv", *more
            return spawn(name, *arguments, env=environment, cwd=tmp_path / name)

        def spawn(host, *arguments, **settings):
            logs[host] = tmp_path / f"{host}.log"
            with logs[host].open("w") as log:
                return network.spawn(host, *arguments, stdout=log, stderr=log, **settings)

        def wait_for(condition):
            deadline = time.monotonic() + 240
            while not condition():
                assert time.monotonic() < deadline, "\n".join(each.read_text() for each in logs.values())
                time.sleep(0.2)

        server = spawn("server", sys.executable, "-m", "fedcip", "server", "start", run / "server")
        wait_for(lambda: "0 of 2 rounds done" in logs["server"].read_text())
        checks = {
            "refuses the login": (
                "north",
                client("north", "check", proxy=proxies["north"].replace("p%40", "")),
            ),
            "give its CA with --proxy-ca": ("south", client("south", "check")),
            "it admits this node": ("east", client("east", "check", *options["east"])),
        }
        for words, (name, check) in checks.items():
            assert (check.wait(240), words in (said := logs[name].read_text())) == (
                2 * (name != "east"),
                True,
            ), said
            assert "computes what the owner's does" in said and "p%40ss" not in said

        link.cut_at = link.sent + 350_000
        clients = [client(name, "start", *options[name]) for name in MEMBERS]
        wait_for(lambda: link.sent >= link.cut_at and len(list(run.glob("server/parcels/*.upload"))) == 1)
        time.sleep(CUT_SECONDS)
        (upload,) = run.glob("server/parcels/*.upload")
        arrived, before = upload.stat().st_size, link.sent
        whole = upload.with_suffix(".delivery").stat().st_size
        assert whole / 2 < arrived < whole and not history(run).rounds
        link.cut_at = inf
        wait_for(lambda: history(run).rounds)
        assert link.sent - before < whole - arrived / 2, "it goes on from where it stopped"

        wait_for(lambda: all(each.poll() is not None for each in (server, *clients)))
        assert [each.returncode for each in (server, *clients)] == [0] * 4
        seen = (squid / "access.log").read_text()
    assert f"CONNECT {NAME}:9092" in seen and f"PUT https://{NAME}:9092/v1/parcel" in seen
    assert [(sorted(each.uploads), each.faults) for each in history(run).rounds] == [
        (sorted(MEMBERS), {})
    ] * 2
    for name in MEMBERS:
        assert trace(run, tmp_path / name / "kit" / "model.safetensors").accused == (name,)
