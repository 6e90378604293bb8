"""Hosts as network namespaces that have no way out, the links between them, and a real Squid."""

import contextlib
import fcntl
import os
import random
import secrets
import select
import shutil
import struct
import subprocess
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import inf
from pathlib import Path

import psutil

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
SQUID = """
http_port 3128
http_port 3129 ssl-bump tls-cert={home}/ca.crt tls-key={home}/ca.key generate-host-certificates=on
sslcrtd_program /usr/lib/squid/security_file_certgen -s {home}/made -M 4MB
sslcrtd_children 1
ssl_bump bump all
tls_outgoing_options cafile={home}/trusted.crt
auth_param basic program /usr/lib/squid/basic_ncsa_auth {home}/logins
acl known proxy_auth REQUIRED
http_access allow known
http_access deny all
hosts_file {home}/hosts
dns_nameservers 127.0.0.1
visible_hostname proxy
pinger_enable off
pid_filename none
netdb_filename none
strip_query_terms off
access_log stdio:{home}/access.log
cache_log {home}/cache.log
"""


@cache
def can_isolate():
    tools = shutil.which("ip") and shutil.which("unshare")
    return bool(tools) and not subprocess.run(["unshare", "-nm", "true"], capture_output=True).returncode


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def kill(process):
    """A supervisor is left to end the processes that it keeps."""
    if process.poll() is None:
        family = process.children(recursive=True)
        for member in (process, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                if member is process or member.status() == psutil.STATUS_STOPPED:
                    member.kill()
        process.wait()
        psutil.wait_procs(family, timeout=10)


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.prefix, self._links = f"fedcip-{secrets.token_hex(3)}-", 0

    def add_host(self, name):
        ip("netns", "add", namespace := self.prefix + name)
        self.callback(ip, "netns", "delete", namespace)
        ip("-n", namespace, "link", "set", "lo", "up")
        return namespace

    def on(self, host, *command):
        return ["ip", "netns", "exec", self.prefix + host, *map(str, command)]

    def spawn(self, host, *command, **options):
        self.callback(kill, process := psutil.Popen(self.on(host, *command), **options))
        return process

    def wire(self, one, other):
        """Returns the address of `other`."""
        card, far = f"link{self._links}", self.prefix + other
        ip("-n", self.prefix + one, "link", "add", card, "type", "veth", "peer", "name", card, "netns", far)
        return self._number(one, other)

    def bad_wire(self, one, other, delay, loss):
        """Returns the address of `other`, and the link."""
        with ThreadPoolExecutor(1) as elsewhere:  # A thread enters a namespace by itself.
            ends = list(elsewhere.map(self._open_tun, (one, other)))
        link = BadLink(*ends, delay, loss)
        self.callback(link.close)
        return self._number(one, other), link

    def start_squid(self, host, names, login, trusted):
        """Port 3128 passes TLS through, and 3129 inspects it. Returns its folder, with its CA and its log."""
        home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fedcip-squid-")))
        (home / "squid.conf").write_text(SQUID.format(home=home))
        (home / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        (home / "trusted.crt").write_text(trusted)
        user, password = login
        hashed = subprocess.check_output(["openssl", "passwd", "-apr1", password], text=True)
        (home / "logins").write_text(f"{user}:{hashed}")
        for command in (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=Inspector -keyout ca.key -out ca.crt",
            "/usr/lib/squid/security_file_certgen -c -s made -M 4MB",
            "chown -R proxy .",
        ):
            subprocess.run(command.split(), cwd=home, check=True, capture_output=True)
        self.spawn(host, "squid", "-N", "-n", secrets.token_hex(4), "-f", home / "squid.conf", cwd=home)
        return home

    def _open_tun(self, host):
        with Path("/run/netns", self.prefix + host).open() as namespace:
            os.setns(namespace, os.CLONE_NEWNET)
        end = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", f"link{self._links}".encode(), TUN_WITHOUT_HEADER))
        return end

    def _number(self, *hosts):
        for number, host in enumerate(hosts, 1):
            card, address = f"link{self._links}", f"10.78.{self._links}.{number}"
            ip("-n", self.prefix + host, "address", "add", f"{address}/24", "dev", card)
            ip("-n", self.prefix + host, "link", "set", card, "up")
        self._links += 1
        return address


class BadLink:
    """Delays each packet and loses some, in both directions. Not every kernel has netem."""

    def __init__(self, near, far, delay, loss):
        self._near, self._other = near, {near: far, far: near}
        self.sent, self.cut_at = 0, inf
        """The bytes that have gone out from the near end, and after how many the link is down."""
        self._is_open, self._thread = True, threading.Thread(target=self._relay, args=(delay, loss))
        self._thread.start()

    def close(self):
        self._is_open = False
        self._thread.join()
        for end in self._other:
            os.close(end)

    def _relay(self, delay, loss):
        under_way, rng = deque(), random.Random(0)
        while self._is_open:
            wait = max(0, under_way[0][0] - time.monotonic()) if under_way else 0.1
            for end in select.select(self._other, [], [], wait)[0]:
                packet = os.read(end, 2**16)
                if self.sent < self.cut_at and rng.random() >= loss:
                    self.sent += len(packet) * (end == self._near)
                    under_way.append((time.monotonic() + delay, self._other[end], packet))
            while under_way and under_way[0][0] <= time.monotonic():
                with contextlib.suppress(OSError):  # That end is not up yet.
                    os.write(*under_way.popleft()[1:])
