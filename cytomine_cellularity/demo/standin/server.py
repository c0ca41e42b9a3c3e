"""The stand-in's HTTP side: signatures, and the faults that tests ask for."""

import base64
import hashlib
import hmac
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from . import annotation_routes, key_routes, metadata_routes, project_routes  # noqa: F401 (they add their routes)
from .routing import Request, dispatch
from .world import Item, RefusalError, World

# An HTTP status, or "reset", in place of the request; "lost", "cut" or "stall", which spoil the reply to a request that
# is carried out; or "late", which carries it out only when the client has given up.
Fault = int | str | None


class StandIn(ThreadingHTTPServer):
    """Serves on a free loopback port for the length of a `with` block."""

    request_queue_size = 64

    def __init__(self, generation: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.world, self.lock = World(generation), threading.RLock()
        self.host = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[tuple[str, str]] = []
        self.fault: Callable[[str, str], Fault] = lambda method, path: None  # asked before each request
        self.latency_s = 0.0  # added to each request
        self.pictures: dict[str, bytes] | None = None  # if set, each is made once, so that timings leave that out
        self.deleting = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: StandIn
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a client that was stopped, or gave up waiting
            super().handle()

    def _serve(self) -> None:
        body, path = self.rfile.read(int(self.headers.get("content-length", 0))), urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        fault = self.server.fault(self.command, path)
        time.sleep(self.server.latency_s)
        if fault == "late":
            self.rfile.read(1)
        if isinstance(fault, int):
            status, content = fault, b"<html>A proxy's error page</html>"
        elif fault != "reset":
            status, content = self._answer(path, body)
        if fault == "stall":
            self.rfile.read(1)
        self.close_connection = isinstance(fault, str)
        if not self.close_connection or fault == "cut":
            self.send_response(status)
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_POST = do_PUT = do_DELETE = _serve  # noqa: N815

    def _answer(self, path: str, body: bytes) -> tuple[int, bytes]:
        world = self.server.world
        if path == "/server/ping":
            return 200, b'{"alive": true}'
        try:
            with self._alone_if_deleting(path), self.server.lock:
                query = dict(parse_qsl(urlsplit(self.path).query))
                request = Request(world, self._signer(), query, self.headers.get("content-type", ""), body)
                reply = dispatch(self.command, path, request)
                if isinstance(reply, dict | tuple):
                    status, item = reply if isinstance(reply, tuple) else (200, reply)
                    return status, json.dumps(item).encode()
            if isinstance(reply, bytes):
                return 200, reply
            kept = {} if self.server.pictures is None else self.server.pictures
            return 200, kept.get(self.path) or kept.setdefault(self.path, reply())
        except RefusalError as refusal:
            errors = str(refusal) if world.legacy else {"message": str(refusal)}
            return refusal.status, json.dumps({"success": False, "errors": errors}).encode()

    @contextmanager
    def _alone_if_deleting(self, path: str) -> Iterator[None]:
        """Deletions of annotations that overlap deadlock in the database, which gives up on one of them."""
        if self.command != "DELETE" or not re.fullmatch(r"/api/annotation/\d+\.json", path):
            yield
            return
        if not self.server.deleting.acquire(blocking=False):
            raise RefusalError(400, "javax.persistence.OptimisticLockException: LockAcquisitionException")
        try:
            time.sleep(0.001)  # long enough for another to overlap
            yield
        finally:
            self.server.deleting.release()

    def _signer(self) -> Item:
        """Checked apart from the app's own signing code, so that a mistake there cannot cancel out."""
        world, headers = self.server.world, self.headers
        public_key, _, signature = headers.get("authorization", "").removeprefix("CYTOMINE ").partition(":")
        text = f"{self.command}\n\n{headers.get('content-type', '')}\n{headers.get('date')}"
        if world.generation != "current":
            text += f"\n{self.path}"
        for user in world.all("User", "UserJob", publicKey=public_key):
            expected = hmac.new(user["privateKey"].encode(), text.encode(), hashlib.sha1).digest()
            if "date" in headers and signature == base64.b64encode(expected).decode():
                return user
        raise RefusalError(401, f"Unauthorized: {public_key}")

    def log_message(self, format: str, *args: Any) -> None:
        """Quiet: `StandIn.requests` is the log."""
