"""A forward proxy that takes every host name for this machine."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def forward_proxy():
    """Yields its port, and the host and the login of each request."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            host, _, port = self.path.rpartition(":")
            requests.append((host, self.headers["Proxy-Authorization"]))
            with socket.create_connection(("127.0.0.1", int(port))) as far, suppress(OSError):
                self.send_response_only(200)
                self.end_headers()
                ends = {far: self.connection, self.connection: far}
                while data := (ready := select.select(ends, [], [])[0][0]).recv(2**16):
                    ends[ready].sendall(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, requests
        server.shutdown()
