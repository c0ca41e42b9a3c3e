"""One job at a time writes to an image, and one watcher works on a project.

The server has no locks, so properties stand in for them.
"""

import logging
import math
import random
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Self

from ..errors import CellularityError
from .connection import Json, PassingError, ServerError, tolerating
from .metadata import Domain, changed_ms

log = logging.getLogger(__name__)

LOCK, WATCHER = "cellularity_lock", "cellularity_watcher"
_SHORTEST_RENEWAL_S = 1.0
_MISSED_BEATS = 12


class LockLostError(CellularityError):
    """From then on, nothing may be written."""


class _Claim:
    """A property that claims its holder. It counts if, once it is added, no other is there.

    Of two that are added at once, at least the later sees the other. A claim that is not renewed lapses.
    """

    def __init__(self, holder: Domain, key: str) -> None:
        self._holder, self._key, self._token = holder, key, secrets.token_hex(8)
        self._own: list[Json] = []  # more than one if a reply was lost
        self._renewals = 0

    def claim(self, note: str = "") -> list[Json]:
        """Returns the claims of others."""

        def attempt() -> list[Json]:
            self._holder.add_property(self._key, self._token + note)
            rivals = self._rivals()
            if not self._own:
                raise PassingError(f"The server does not keep the property {self._key}.")
            return rivals

        try:
            return self._holder.connection.retrying(attempt)
        except BaseException:
            with suppress(ServerError):
                self._rivals()
                self.release()
            raise

    def release(self) -> None:
        self._holder.delete_properties(self._own)

    def _renew(self, note: str = "") -> bool:
        """Whether it is still held."""
        self._renewals += 1
        with tolerating(404):
            self._holder.change_property(self._own[0], f"{self._token}, update {self._renewals}{note}")
            return True
        return False

    def _rivals(self) -> list[Json]:
        """Reads the claims of others, and notes our own."""
        claims = [stored for stored in self._holder.properties() if stored["key"] == self._key]
        self._own = [claim for claim in claims if claim["value"].startswith(self._token)]
        return [claim for claim in claims if claim not in self._own]


class _HeldImage(Domain):
    """No other job changes our files on it, so they are listed once, and after a failed upload each time again."""

    def __init__(self, image: Domain) -> None:
        super().__init__(image.connection, image.class_name, image.id)
        self._files: dict[int, Json] | None = None
        self._is_sure, self._changing = True, threading.Lock()

    def _stored_files(self) -> list[Json]:
        if not self._is_sure:
            return super()._stored_files()
        with self._changing:
            if self._files is None:
                self._files = {file["id"]: file for file in super()._stored_files()}
            return [self._files[key] for key in sorted(self._files)]

    def _upload(self, filename: str, content: bytes) -> int:
        try:
            file_id = super()._upload(filename, content)
        except BaseException:
            self._is_sure = False  # it may have arrived, or may yet
            raise
        with self._changing:
            if self._files is not None:
                self._files[file_id] = {"id": file_id, "filename": filename}
        return file_id

    def delete_file(self, file_id: int) -> None:
        super().delete_file(file_id)
        with self._changing:
            (self._files or {}).pop(file_id, None)


class ImageLock(_Claim):
    """Held for one `with` block, which waits for its turn. Within it, reach the image's files through `image`."""

    def __init__(self, image: Domain) -> None:
        super().__init__(image, LOCK)
        self.image: Domain = _HeldImage(image)
        self._lapse_s = sum(image.connection.patience.pauses_s)  # by then a job that cannot get through has given up
        self._renewed, self._renewing = 0.0, threading.Lock()

    def __enter__(self) -> Self:
        while wait_s := self._take():
            log.info("Another job is writing to image %d, or was until a moment ago. Waiting.", self._holder.id)
            deadline, is_held = time.monotonic() + wait_s, True
            while is_held:  # the pauses are random, so that two jobs that withdrew at once do not collide again
                time.sleep(random.uniform(0, self._lapse_s / 16))
                is_held = time.monotonic() < deadline and bool(self._rivals())
        return self

    @contextmanager
    def if_free(self) -> Iterator[Self | None]:
        """Does not wait, but gives None if another job holds the image."""
        if self._take():
            yield None
            return
        try:
            yield self
        finally:
            self.__exit__()

    def _take(self) -> float:
        """0 if it is ours now, or else the seconds until the other's claim would lapse."""
        self._renewed, rivals = time.monotonic(), self.claim()
        # Only the server's clock is compared, since the jobs' machines may disagree.
        silent_s = min((changed_ms(self._own[0]) - changed_ms(claim) for claim in rivals), default=math.inf) / 1000
        if silent_s >= self._lapse_s:
            self._holder.delete_properties(rivals)
            return 0
        self.release()
        return self._lapse_s - silent_s

    def __exit__(self, *_: object) -> None:
        with suppress(ServerError):  # it will lapse
            self.release()

    def keep(self) -> None:
        """Call it before each write. Raises `LockLostError` if another job has taken over."""
        with self._renewing:
            if (now := time.monotonic()) - self._renewed >= max(self._lapse_s / 4, _SHORTEST_RENEWAL_S):
                if not self._renew():
                    raise LockLostError("This job was held up for so long that another took the image over.")
                self._renewed = now


class Lease(_Claim):
    """A watcher's hold on a project, which also shows its progress. It is to be renewed `every_s` seconds."""

    def __init__(self, project: Domain, every_s: float) -> None:
        super().__init__(project, WATCHER)
        self._every_s = every_s
        self._first_seen: dict[tuple[int, str], float] = {}

    def is_free(self) -> bool:
        """Writes nothing, except to remove the claims of watchers that have fallen silent."""
        seen, self._first_seen = self._first_seen, {}  # if the server fails now, the holder could not renew either
        now, live = time.monotonic(), {}
        for claim in self._rivals():
            since = seen.get(sign := (claim["id"], claim["value"]), now)
            # Judged by this machine's clock alone, at the pace that the holder states.
            pace = re.search(r"every ([\d.]+) s", claim["value"])
            if now - since > _MISSED_BEATS * (float(pace[1]) if pace else self._every_s):
                self._holder.delete_properties([claim])
            else:
                live[sign] = since
        self._first_seen = live
        self.release()  # one of our own that an outage left behind
        return not live

    def acquire(self) -> bool:
        """Whether it is ours now. If not, nothing is left behind."""
        if rivals := self.claim(self._note("Starting")):
            self.release()
        return not rivals

    def renew(self, doing: str) -> bool:
        """Shows what the watcher is doing. Returns whether the lease is still held."""
        return self._renew(self._note(doing))

    def _note(self, doing: str) -> str:
        return f" at {datetime.now(UTC):%H:%M:%S} UTC, every {self._every_s:g} s: {doing}"
