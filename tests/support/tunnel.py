"""A forward proxy that takes every host name for this machine."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import inf
from types import SimpleNamespace


@contextmanager
def forward_proxy(cut_after=inf):
    """It notes each request's host and login, and cuts each connection after so many bytes."""
    proxy = SimpleNamespace(requests=[], relayed=0)

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            host, _, port = self.path.rpartition(":")
            proxy.requests.append((host, self.headers["Proxy-Authorization"]))
            with socket.create_connection(("127.0.0.1", int(port))) as far, suppress(OSError):
                self.send_response_only(200)
                self.end_headers()
                ends, left = {far: self.connection, self.connection: far}, cut_after
                while left > 0 and (data := (ready := select.select(ends, [], [])[0][0]).recv(2**16)):
                    ends[ready].sendall(data)
                    left -= len(data)
                    proxy.relayed += len(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        proxy.port = server.server_port
        yield proxy
        server.shutdown()
