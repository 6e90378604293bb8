"""Tracers on loopback, in a thread or as the real command, and ways to talk to them."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn

from fedcip_tracer.service.app import create_app
from fedcip_tracer.service.cases import open_service

TOKEN = "the-token-of-these-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


class Tracer(httpx.Client):
    def __init__(self, url, store, headers=BEARER, **options):
        super().__init__(base_url=url, headers=headers, timeout=120, trust_env=False, **options)
        self.url, self.store = url, store

    def stranger(self):
        return Tracer(self.url, self.store, {})

    def upload(self, path, *files, field="files", **data):
        """Each file is a path, or a name and its content."""
        parts = [(each.name, each.read_bytes()) if isinstance(each, Path) else each for each in files]
        return self.post(path, files=[(field, part) for part in parts], data=data)

    def open_case(self, title="A leak"):
        return ok(self.post("/api/cases", json={"title": title}))["id"]

    def add(self, case, *files, **options):
        return ok(self.upload(f"/api/cases/{case}/files", *files, **options))

    def case(self, case):
        return ok(self.get(f"/api/cases/{case}"))

    def withdraw(self, case, sha256, note=""):
        return ok(self.post(f"/api/cases/{case}/files/{sha256}/withdraw", json={"note": note}))

    def begin(self, path, length, headers=BEARER):
        """A socket on which a multipart request has been sent, but for its body."""
        connection = socket.create_connection((self.base_url.host, self.base_url.port), timeout=60)
        fields = {
            "Host": "tracer",
            "Content-Type": "multipart/form-data; boundary=x",
            "Content-Length": length,
        }
        head = "".join(f"{name}: {value}\r\n" for name, value in (fields | headers).items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode())
        return connection


PART = b'--x\r\nContent-Disposition: form-data; name="files"; filename="leak"\r\n\r\n'
END = b"\r\n--x--\r\n"
MULTIPART = {"Content-Type": "multipart/form-data; boundary=x"}


def ok(response):
    assert response.is_success, response.text
    return response.json()


@contextmanager
def in_thread(federation, store, handover=None, upload_limit=2**33, token=TOKEN):
    federations = federation if isinstance(federation, list) else [federation]
    with (
        open_service(federations, [handover] if handover else [], store, 2) as service,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        app = create_app(service, token, upload_limit)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            with Tracer(url, store) as tracer:
                tracer.service = service
                yield tracer
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def as_command(federation, store, *options, token=TOKEN, **client):
    """It ends with `kill -9`."""
    command = [
        sys.executable,
        "-m",
        "fedcip",
        "tracer",
        "serve",
        "--federation",
        federation,
        "--store",
        store,
    ]
    environment = os.environ | {"FEDCIP_TRACER_TOKEN": token}
    with subprocess.Popen(
        [*command, "--port", "0", *options], stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            with Tracer(process.stdout.readline().split()[-1], store, **client) as tracer:
                tracer.process = process
                yield tracer
        finally:
            process.kill()


def hand_over(federation, out):
    return shutil.copytree(federation / "server", out, ignore=shutil.ignore_patterns("kit.json"))
