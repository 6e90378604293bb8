import shutil
import socket
import ssl
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from fedcip_client.launch.node import changed_settings
from fedcip_common.config.loading import load_settings
from fedcip_common.config.models import LocalSettings
from fedcip_common.errors import InputError
from fedcip_common.flower.control import free_port
from fedcip_common.flower.environment import LOOPBACK
from fedcip_common.flower.fleet import Fleet
from fedcip_common.kit.credentials import read_contact
from harness import federations


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # The commands would take over SIGTERM.
    return federations.make(tmp_path / "made", federation={"clients": 3, "fraction": 1.0, "join-timeout": 1})


def test_a_moved_server_waits_only_so_long_and_names_who_is_missing(caddy, folder, tmp_path, fedcip):
    kit = shutil.move(folder / "server", tmp_path / 'a $b "c" {env.d}')
    shutil.rmtree(folder)
    error = fedcip("server", "start", kit, "--listen", f"{LOOPBACK}:{free_port()}", expect=2)
    assert "Missing: client-00 (absent), client-01 (absent), client-02 (absent)" in error
    assert "stopped. A round needs 3" in fedcip("status", kit)
    assert not (kit / "link").exists()


def test_a_server_that_no_restart_would_help_says_why(caddy, folder, fedcip, monkeypatch):

    def refusal(*options, kit=folder / "server"):
        return fedcip("server", "start", kit, *options, expect=2)

    with socket.create_server((LOOPBACK, 0)) as taken:
        assert "Cannot listen" in refusal("--listen", f"{LOOPBACK}:{taken.getsockname()[1]}")
    assert "is no address" in refusal("--listen", "{env.HOME}:1")
    assert "no server kit" in refusal(kit=folder / "owner")
    monkeypatch.setenv("PATH", "")
    assert "needs Caddy" in refusal()
    shutil.copy(folder / "clients" / "client-00" / "kit.json", folder / "server" / "stray.json")
    assert "holds a CKKS secret key" in refusal()


def test_a_server_whose_run_is_complete_starts_nothing(folder, fedcip, monkeypatch):
    federations.run(folder)
    monkeypatch.setenv("PATH", "")
    assert "complete already" in fedcip("server", "start", folder / "server")


def test_a_client_checks_its_data_before_it_connects_or_keeps_the_setting(folder, fedcip):
    kit = folder / "clients" / "client-00"
    before = (kit / "client.toml").read_text()
    assert "nothing at" in fedcip("client", "start", kit, "--data", folder / "missing.npz", expect=2)
    assert "should be auto, cpu" in fedcip("client", "start", kit, "--device", "tpu", expect=2)
    assert "is no address" in fedcip("client", "start", kit, "--server", "https://x/", expect=2)
    assert (kit / "client.toml").read_text() == before and "share" in tomllib.loads(before)


def test_a_node_follows_no_redirect(folder):
    asked = []

    class Redirect(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(307)
            self.send_header("location", "/elsewhere")
            self.send_header("content-length", "0")
            self.end_headers()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server" / "server.crt", folder / "server" / "server.key")
    with HTTPServer((LOOPBACK, 0), Redirect) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fleet = Fleet(read_contact(folder / "clients" / "client-00"), f"{LOOPBACK}:{server.server_port}")
        with pytest.raises(httpx.HTTPStatusError, match="307"), fleet.session(lambda: None):
            pass
        server.shutdown()
    assert asked == ["/v1/fleet/activate-node"]


def test_only_the_data_that_the_owner_dealt_out_is_cut_down_to_a_share(folder):
    kit = folder / "clients" / "client-01"
    issued, contact = load_settings(LocalSettings, kit / "client.toml"), read_contact(kit)
    assert changed_settings(issued, {}, contact) == issued
    assert changed_settings(issued, {"data-dir": "/moved", "device": "cpu"}, contact).share.index == 1
    assert changed_settings(issued, {"dataset": "digits"}, contact).share is None
    assert changed_settings(issued.model_copy(update={"dataset": "own.npz"}), {}, contact).share is None
    own = changed_settings(issued.model_copy(update={"loaders": "a:b"}), {"dataset": "/own"}, contact)
    assert (own.share, own.data_dir) == (None, "/own")


@pytest.mark.parametrize("address", ["fl.example.org:443", "10.0.0.1:9092", "[::1]:9092"])
def test_the_servers_address_reaches_each_kit(tmp_path, address):
    folder = federations.make(tmp_path, deployment={"server": address})
    assert read_contact(folder / "clients" / "client-02").server == address


@pytest.mark.parametrize("address", ["fl.example.org", ":9092", "a b:1", "a:0", "a:65536", "é:1"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(InputError, match=r"deployment\.server: .* is no address"):
        federations.config(deployment={"server": address})


def test_no_kit_holds_what_an_upgrade_of_flower_would_outdate(folder, tmp_path, fedcip):
    federations.run(folder)
    files = [path for kit in ("owner", "server", "clients") for path in (folder / kit).rglob("*.*")]
    assert not [path for path in files if path.suffix == ".fab" or b"/v1/fleet" in path.read_bytes()]
    fedcip("server", "proxy-config", folder / "server", "--out", tmp_path / "caddy.json")
    assert "/v1/fleet/" in (tmp_path / "caddy.json").read_text()
