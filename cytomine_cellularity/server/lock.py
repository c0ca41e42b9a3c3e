"""Lets one job at a time write results to an image. The server has no locks, so a property stands in for one."""

import logging
import random
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from ..errors import CellularityError
from .connection import Json, PassingError, ServerError, tolerating
from .metadata import Domain

log = logging.getLogger(__name__)

LOCK = "cellularity_lock"
_SHORTEST_RENEWAL_S = 1.0


class LockLostError(CellularityError):
    """From then on, nothing may be written."""


class ImageLock:
    """A job holds it if, after adding its claim, it sees no other. A claim that is not renewed lapses."""

    def __init__(self, image: Domain) -> None:
        self._image, self._token = image, uuid.uuid4().hex
        self._lapse_s = sum(image.connection.patience.pauses_s)  # by then a job that cannot get through has given up
        self._claims: list[Json] = []  # more than one if a reply was lost
        self._renewed, self._renewing = 0.0, threading.Lock()

    def __enter__(self) -> Self:
        try:
            while (left_s := self._claim()) is not None:
                self._withdraw()
                log.info("Another job is writing to image %d, or was until a moment ago. Waiting.", self._image.id)
                self._wait(left_s)
        except BaseException:
            with suppress(ServerError):
                self._image.delete_properties(self._read()[0])
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ServerError):  # it will lapse
            self._withdraw()

    def keep(self) -> None:
        """Call it before each write."""
        with self._renewing:
            if (now := time.monotonic()) - self._renewed < max(self._lapse_s / 4, _SHORTEST_RENEWAL_S):
                return
            with tolerating(404):
                self._image.change_property(self._claims[0], f"{self._token} {uuid.uuid4().hex[:6]}")
                self._renewed = now
                return
        raise LockLostError("This job was held up for so long that another took the image over.")

    def _claim(self) -> float | None:
        """None if the lock is ours, or else the seconds until the other claims lapse."""

        def attempt() -> list[Json]:
            self._image.add_property(LOCK, self._token)
            self._claims, rivals = self._read()
            if not self._claims:
                raise PassingError(f"The server does not keep the property {LOCK}.")
            return rivals

        self._renewed = time.monotonic()
        rivals = self._image.connection.retrying(attempt)
        # Only the server's clock is compared, since the jobs' machines may disagree.
        silent_s = min(((_changed_ms(self._claims[0]) - _changed_ms(one)) / 1000 for one in rivals), default=None)
        if silent_s is not None and silent_s < self._lapse_s:
            return self._lapse_s - silent_s
        self._image.delete_properties(rivals)
        return None

    def _wait(self, most_s: float) -> None:
        """The pauses are random, so that two jobs that withdrew at once do not collide again."""
        deadline = time.monotonic() + most_s
        while True:
            time.sleep(random.uniform(0, self._lapse_s / 16))
            if time.monotonic() > deadline or not self._read()[1]:
                return

    def _withdraw(self) -> None:
        self._image.delete_properties(self._claims)

    def _read(self) -> tuple[list[Json], list[Json]]:
        """Our claims, and those of others."""
        claims = [one for one in self._image.properties() if one["key"] == LOCK]
        mine = [one for one in claims if one["value"].startswith(self._token)]
        return mine, [one for one in claims if one not in mine]


def _changed_ms(claim: Json) -> float:
    return float(claim.get("updated") or claim["created"])
