"""Talks to every generation of Cytomine through the Python client, adding time-outs, retries and real errors."""

import base64
import hmac
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import requests
from cytomine import Cytomine
from requests.adapters import HTTPAdapter

from ..errors import CellularityError

Json = dict[str, Any]
Outcome = TypeVar("Outcome")

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# Spring answers 400 when two writes collide in its database, as when two people delete annotations at once.
_COLLISION = re.compile("OptimisticLock|LockAcquisition|EntityNotFound")
_KEPT_CONNECTIONS = 64
_READ_BYTES = 2**20  # the library's 10 kB take five times the CPU for a tile


class ServerError(CellularityError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class PassingError(ServerError):
    """Worth another try. If it was a write, the server may have carried it out all the same."""


def server_error(message: str, status: int) -> ServerError:
    """A `PassingError` if the HTTP status or the message suggests that another try may work."""
    return (PassingError if status in _PASSING_STATUSES or _COLLISION.search(message) else ServerError)(message, status)


@contextmanager
def tolerating(status: int) -> Iterator[None]:
    """Leaves the block if the server refuses with this status."""
    try:
        yield
    except ServerError as error:
        if error.status != status or _COLLISION.search(str(error)):
            raise


@dataclass(frozen=True)
class Credentials:
    host: str
    public_key: str = field(repr=False)
    private_key: str = field(repr=False)


@dataclass(frozen=True)
class Patience:
    connect_s: float = 5.0
    reply_s: float = 120.0
    pauses_s: tuple[float, ...] = (0.2, 1, 3, 8, 20)  # one before each retry


class _Session(requests.Session):
    """Takes the place of the client's own session, which has no time-out and knows one form of signature."""

    def __init__(self, credentials: Credentials, patience: Patience) -> None:
        super().__init__()
        self._credentials, self._timeout = credentials, (patience.connect_s, patience.reply_s)
        self.signs_path = True  # servers before December 2025 want the path in the signature; later ones refuse it
        for scheme in ("http://", "https://"):
            self.mount(scheme, HTTPAdapter(pool_maxsize=_KEPT_CONNECTIONS))

    def request(self, *arguments: Any, **options: Any) -> requests.Response:
        ours: Json = {"auth": self._sign, "timeout": self._timeout, "allow_redirects": False, "stream": True}
        response = super().request(*arguments, **options | ours)
        response._content = b"".join(response.iter_content(_READ_BYTES))
        return response

    def _sign(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        lines = [str(request.method), "", str(request.headers.get("content-type", "")), str(request.headers["date"])]
        if self.signs_path:
            lines.append(request.path_url[request.path_url.index("/api/") :])
        digest = hmac.digest(self._credentials.private_key.encode(), "\n".join(lines).encode(), "sha1")
        request.headers["authorization"] = (
            f"CYTOMINE {self._credentials.public_key}:{base64.b64encode(digest).decode()}"
        )
        return request


class _Client(Cytomine):  # type: ignore[misc]
    def _start(self) -> None:
        """The client's own start waits two minutes for a dead host, and makes itself a process-wide singleton."""


class Connection:
    """Safe to share between threads. The client's public calls hide every error, so its raw ones are used."""

    def __init__(self, credentials: Credentials, patience: Patience | None = None) -> None:
        self.patience = patience or Patience()
        self._keys = credentials.public_key, credentials.private_key
        if not all(key.isascii() and key.isprintable() and key == key.strip() for key in self._keys):
            raise CellularityError("A key holds a space, a line break or another stray character. Copy it again.")
        self._client = _Client(
            credentials.host, *self._keys, use_cache=False, protocol="https", configure_logging=False
        )
        self._session = self._client._session = _Session(credentials, self.patience)
        self.address: str = self._client._base_url(with_base_path=False)
        self.user = self._log_in()

    def __reduce__(self) -> tuple[Any, ...]:
        """The keys do not travel, since a cluster's traffic is neither encrypted nor kept out of its logs."""
        return _on_worker, (self.address, self.user["id"], self.patience)

    def get(self, path: str, **query: Any) -> Json:
        """`path` follows /api/. Like `put` and `delete`, it retries, and raises `ServerError` when it gives up."""
        return self.retrying(lambda: self._json(self._send("GET", path, self._client._get, query)))

    def listing(self, path: str, **query: Any) -> list[Json]:
        """Every item. Most lists come whole; those that do not are paged in both of the ways that servers know."""
        reply = self.get(path, **query)
        items: list[Json] = reply["collection"]
        page_size = len(items)
        while len(items) < reply["size"] and reply["collection"]:
            paging = {"page": len(items) // page_size, "size": page_size, "offset": len(items), "max": page_size}
            reply = self.get(path, **query | paging)
            items += reply["collection"]
        return items

    def download(self, path: str, decode: Callable[[bytes], Outcome], **query: Any) -> Outcome:
        """`decode` may raise `PassingError` to have the bytes fetched again."""
        return self.retrying(lambda: decode(self._send("GET", path, self._client._get, query).content))

    def put(self, path: str, body: Json) -> None:
        self.retrying(lambda: self._send("PUT", path, self._client._put, json.dumps(body)))

    def delete(self, path: str) -> None:
        with tolerating(404):
            self.retrying(lambda: self._send("DELETE", path, self._client._delete))

    def delete_once(self, path: str) -> Json:
        """Returns the reply. What is already gone counts as deleted, with an empty one."""
        with tolerating(404):
            return self._json(self._send("DELETE", path, self._client._delete))
        return {}

    def post(self, path: str, body: Json | list[Json]) -> Json:
        """Sent once, since nothing on the server de-duplicates. Wrap it in `retrying` with a look at what is there."""
        return self._json(self._send("POST", path, self._client._post, json.dumps(body)))

    def upload(self, path: str, filename: str, content: bytes, /, **query: Any) -> Json:
        """Sent once, like `post`."""

        def send(path: str) -> requests.Response:
            url, files = self._client._base_url() + path, {"files[]": (filename, content)}
            return self._session.post(url, files=files, params=query, headers=self._client._headers())

        return self._json(self._send("POST", path, send))

    def retrying(self, attempt: Callable[[], Outcome], retries: int | None = None) -> Outcome:
        """Calls `attempt` again after each `PassingError`, as often as `patience` allows or at most `retries` times."""
        pauses_s = list(self.patience.pauses_s[:retries])
        while True:
            try:
                return attempt()
            except PassingError as error:
                if not pauses_s:
                    raise ServerError(str(error), error.status) from error
                time.sleep(pauses_s.pop(0))

    def settling(self, attempt: Callable[[], Outcome], retries: int | None = None) -> Outcome:
        """Like `retrying`, for an attempt that first looks at what is there.

        A write that timed out may arrive while it is sent again, so after any failure there is one more look.
        """
        attempts = 0

        def counted() -> Outcome:
            nonlocal attempts
            attempts += 1
            return attempt()

        outcome = self.retrying(counted, retries)
        return self.retrying(attempt) if attempts > 1 else outcome

    @property
    def person(self) -> str:
        """Whose keys these are, or who launched the job."""
        return str(self.user["humanUsername"] or self.user["username"])

    @property
    def is_monorepo(self) -> bool:
        """Whether this is the Cytomine that followed Community Edition 2025.1. Its form of signature gives it away."""
        return not self._session.signs_path

    def link(self, image: Json) -> str:
        """The address at which the web UI shows an image."""
        return f"{self.address}{'' if self.is_monorepo else '/#'}/project/{image['project']}/image/{image['id']}"

    def close(self) -> None:
        self._session.close()

    def _log_in(self) -> Json:
        path = "user/current.json"
        for self._session.signs_path in (True, False):
            try:
                user = self.retrying(lambda: self._json(self._send("GET", path, self._client._get, None)), retries=2)
            except ServerError as error:
                refusal = error
                if error.status not in (302, 401, 403):
                    raise ServerError(f"No Cytomine answers at {self.address}. {error}") from error
            else:
                # Not the whole reply, which holds the keys.
                return {key: user.get(key) for key in ("id", "algo", "job", "username", "humanUsername")}
        raise ServerError(f"{self.address} does not accept these keys. Copy them from your account page. {refusal}")

    def _send(self, method: str, path: str, call: Callable[..., requests.Response], *more: Any) -> requests.Response:
        try:
            response = call(path, *more)
        except requests.RequestException as error:
            raise PassingError(self._without_keys(f"{method} {path}: {_first_cause(error)}")) from error
        status = response.status_code
        if status in (200, 206):
            return response
        reason = f"redirected to {response.headers['location']}" if response.is_redirect else _complaint(response)
        raise server_error(self._without_keys(f"{method} {path} gave HTTP {status}: {reason}"), status)

    def _without_keys(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, "[key]")
        return text

    @staticmethod
    def _json(response: requests.Response) -> Json:
        try:
            return dict(response.json())
        except (ValueError, TypeError) as error:
            raise PassingError(f"The reply to {response.request.path_url} is not Cytomine's JSON.", 200) from error


def _first_cause(error: BaseException) -> BaseException:
    """Such as "Connection refused", without the three layers that the libraries wrap it in."""
    while not isinstance(error, OSError) or isinstance(error, requests.RequestException):
        if (cause := error.__cause__ or error.__context__) is None:
            break
        error = cause
    return error


def _on_worker(address: str, user: int, patience: Patience) -> Connection:
    keys = [os.environ.get(f"CYTOMINE_{name}", "") for name in ("HOST", "PUBLIC_KEY", "PRIVATE_KEY")]
    connection = Connection(Credentials(*keys), patience) if all(keys) else None
    if not connection or (connection.address, connection.user["id"]) != (address, user):
        raise CellularityError(
            "A worker needs the host and the keys of the same account, in CYTOMINE_HOST, CYTOMINE_PUBLIC_KEY and "
            "CYTOMINE_PRIVATE_KEY."
        )
    return connection


def _complaint(response: requests.Response) -> str:
    try:
        errors = response.json()["errors"]
        first = errors[0] if isinstance(errors, list) else errors
        return str(first["message"] if isinstance(first, dict) else first)
    except (ValueError, LookupError, TypeError):
        return str(response.reason)
