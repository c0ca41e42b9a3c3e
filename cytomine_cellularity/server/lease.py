"""Lets one of several watchers work on a project, and shows its progress. Those that stand by write nothing."""

import re
import secrets
import time
from datetime import UTC, datetime

from .connection import Json, tolerating
from .metadata import Domain

KEY = "cellularity_watcher"
_MISSED_BEATS = 12


class Lease:
    """A watcher holds it only if its property is the only one. Of two that post at once, the later sees the other."""

    def __init__(self, project: Domain, every_s: float) -> None:
        self._project, self._every_s = project, every_s
        self._name, self._beats, self._id = secrets.token_hex(4), 0, 0
        self._first_seen: dict[tuple[int, str], float] = {}

    def is_free(self) -> bool:
        """Removes the properties of watchers that have fallen silent."""
        seen, self._first_seen = self._first_seen, {}  # if the server fails now, the holder could not renew either
        now, live = time.monotonic(), {}
        for stored in self._stored():
            since = seen.get(sign := (stored["id"], stored["value"]), now)
            # Judged by this machine's clock alone, at the pace that the holder states.
            pace = re.search(r"every ([\d.]+) s", stored["value"])
            if self._is_own(stored) or now - since > _MISSED_BEATS * (float(pace[1]) if pace else self._every_s):
                self._project.delete_properties([stored])
            else:
                live[sign] = since
        self._first_seen = live
        return not live

    def acquire(self) -> bool:
        self.claim()
        if len(present := self._stored()) == 1 and self._is_own(present[0]):
            self._id = present[0]["id"]
            return True
        self.release()
        return False

    def claim(self) -> None:
        def attempt() -> None:
            if not any(map(self._is_own, self._stored())):
                self._project.add_property(KEY, self._value("Starting"))

        self._project.connection.retrying(attempt)

    def renew(self, doing: str) -> bool:
        """Whether it is still held."""
        with tolerating(404):
            self._project.change_property({"id": self._id, "key": KEY}, self._value(doing))
            return True
        return False

    def release(self) -> None:
        self._project.delete_properties(list(filter(self._is_own, self._stored())))

    def _value(self, doing: str) -> str:
        self._beats += 1
        when = f"{datetime.now(UTC):%H:%M:%S} UTC"
        return f"{self._name}, update {self._beats} at {when}, every {self._every_s:g} s: {doing}"

    def _is_own(self, stored: Json) -> bool:
        return str(stored["value"]).startswith(self._name)

    def _stored(self) -> list[Json]:
        return [stored for stored in self._project.properties() if stored["key"] == KEY]
