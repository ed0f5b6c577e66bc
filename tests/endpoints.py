"""Fake endpoints on loopback, which the tests start and stop."""

import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np
from PIL import Image

DROP = object()  # a reply that closes the connection without a word


class Request(NamedTuple):
    number: int
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def pixels(self):
        """The posted PNG as uint8 (C, H, W)."""
        return np.atleast_3d(np.asarray(Image.open(io.BytesIO(self.body), formats=["PNG"]))).transpose(2, 0, 1)


class Reply(NamedTuple):
    body: object = b""
    status: int = 200
    headers: dict = {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 20

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            request = Request(len(self.server.requests), self.command, self.path, dict(self.headers), body)
            self.server.requests.append(request)
        reply = self.server.answer(request)
        if reply is DROP:
            self.close_connection = True
            return
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(content), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        """A client may hang up."""


@contextmanager
def serving(answer):
    """A server with `url` and `requests`. `answer(request)` returns JSON's values, bytes, a `Reply` or `DROP`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.lock = answer, [], threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def flaky(answer, period=10):
    """Of every `period` calls, one gets 429, one 500 and one nothing."""
    faults = {2: Reply(status=429, headers={"Retry-After": "0"}), 5: Reply(b"oops", 500), 7: DROP}
    return lambda request: faults.get(request.number % period) or answer(request)
