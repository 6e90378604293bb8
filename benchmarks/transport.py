"""A parcel's way between a node and the server, beside curl and a plain HTTPS server behind the same Caddy.

python -m benchmarks.transport [--megabytes 500]
"""

import argparse
import json
import os
import shutil
import ssl
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

from fedcip_common.files import locked
from fedcip_common.flower.control import free_port
from fedcip_common.flower.environment import LOOPBACK, PARCEL_PATH
from fedcip_common.flower.fleet import Fleet
from fedcip_common.flower.superlink import running_superlink
from fedcip_common.kit.credentials import CA_FILE, CERTIFICATE_FILE, KEY_FILE, read_contact
from fedcip_common.protocol.parcels import Parcels
from fedcip_common.supervision import supervised
from fedcip_server.launch.proxy import LISTEN_VARIABLE, SUPERLINK_VARIABLE, write_proxy_config
from harness import federations

NONCE = bytes(16)


@contextmanager
def caddy(kit, upstream, any_size=False):
    """Yields its address."""
    write_proxy_config(kit, path := kit.parent / f"caddy-{upstream}.json")
    if any_size:
        config = json.loads(path.read_text())
        config["apps"]["http"]["servers"]["fleet"]["routes"][1]["handle"][1]["max_size"] = 2**40
        path.write_text(json.dumps(config))
    address = f"{LOOPBACK}:{free_port()}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(kit.parent)}
    environment |= {LISTEN_VARIABLE: address, SUPERLINK_VARIABLE: f"{LOOPBACK}:{upstream}"}
    with supervised(["caddy", "run", "--config", str(path)], environment, subprocess.DEVNULL):
        time.sleep(2)
        yield address


@contextmanager
def plain_server(kit, parcels):
    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(parcels.delivery(NONCE))

        def do_PUT(self):
            with parcels.upload(NONCE).open("wb") as file:
                for left in range(int(self.headers["content-length"]), 0, -(2**20)):
                    file.write(self.rfile.read(min(left, 2**20)))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(kit / CERTIFICATE_FILE, kit / KEY_FILE)
    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def measure(folder, size):
    kit, copy = federations.make(folder) / "server", folder / "copy"
    (parcels := Parcels.of(kit)).folder.mkdir()
    parcels.delivery(NONCE).write_bytes(os.urandom(size))

    def rate(move, result):
        seconds = []
        for _ in range(3):
            result.unlink(missing_ok=True)
            start = time.perf_counter()
            move()
            seconds.append(time.perf_counter() - start)
            assert result.stat().st_size == size
        return f"{size / median(seconds) / 1e6:.0f}"

    with ExitStack() as stack:
        link = stack.enter_context(
            running_superlink(kit, LOOPBACK, port := free_port(), stack.enter_context(locked(kit, "")))
        )
        link.admit([federations.history(folder).members["client-00"].node_key])
        fleet = Fleet(read_contact(folder / "clients" / "client-00"), stack.enter_context(caddy(kit, port)))
        session = stack.enter_context(fleet.session(lambda: None))
        plain = stack.enter_context(
            caddy(kit, stack.enter_context(plain_server(kit, parcels)), any_size=True)
        )
        curl = [
            shutil.which("curl"),
            "-sf",
            "--noproxy",
            "*",
            "--cacert",
            kit / CA_FILE,
            f"https://{plain}{PARCEL_PATH}",
        ]
        ways = {
            "FedCIP": (partial(session.download, NONCE, copy, size), partial(session.upload, NONCE, copy)),
            "curl": [partial(subprocess.run, [*curl, option, copy], check=True) for option in ("-o", "-T")],
        }
        print("| MB a second | Down | Up |\n|---|---|---|")
        for name, (down, up) in ways.items():
            print(f"| {name} | {rate(down, copy)} | {rate(up, parcels.upload(NONCE))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    os.environ["no_proxy"] = LOOPBACK
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch, "run"), parser.parse_args().megabytes * 10**6)
