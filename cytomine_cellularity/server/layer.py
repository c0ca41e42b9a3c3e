"""Brings the annotations on an image to what a run found, without touching a person's work or doubling anything."""

import logging
import math
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import shapely

from ..parallel import concurrently, ordered_map
from .annotations import PARTLY_STORED
from .connection import PassingError, ServerError, tolerating
from .history import History, is_edited
from .locks import ImageLock
from .record import GONE, Prediction, State

log = logging.getLogger(__name__)

_CHUNK = 25  # a request's cost to the server grows with the square of its size; see docs/servers.md
# The server takes a project's writes in turn. Threads only hide the network's delay, and people's edits wait for them.
_MOST_THREADS, _QUEUE_S = 8, 1.0
_FAILURES_RUNNING = 4  # then the server needs a pause
_SAME_PLACE_UM = 4.0
_MOST_ROUNDS = 6  # three do it, unless people or late uploads interfere


class Layer:
    """Each round looks at the server, writes down what it is about to do, and does it, until nothing is left to do."""

    def __init__(self, history: History, lock: ImageLock) -> None:
        """`history` was read under the lock."""
        self._history, self._annotations, self._record = history, history.annotations, history.record
        self._lock, self._user = lock, self._annotations.connection.user["id"]
        self._undeletable: set[int | None] = set()
        self._has_written = False
        self._once_saved: Callable[[], None] | None = None

    def publish(self, wanted: Sequence[Prediction], mpp: float, first: Callable[[], None]) -> None:
        """Upload and delete until the server has `wanted`, except where a person's work takes the place.

        It calls `first` once the record is saved, before it touches an annotation. The caller saves the record again,
        even on failure, for the ids that came back.
        """
        self._once_saved = first

        def attempt() -> None:
            for _ in range(_MOST_ROUNDS):
                if self._has_written:
                    self._history.refresh()
                stale, missing = self._plan(wanted, mpp)
                if not stale and not missing:
                    return
                self._has_written = True
                if stale:  # first, since it may show that a place is taken by a person's work
                    self._retire(stale)
                else:
                    self.upload(missing)
            raise ServerError("The server does not end up with the nuclei that it says it added and deleted.")

        try:
            self._annotations.connection.retrying(attempt)
            if not self._has_written:
                self.save()
        finally:
            self._once_saved = None
        if self._undeletable:
            log.warning("%d outdated nuclei stay: this account may not delete them.", len(self._undeletable))

    def save(self) -> None:
        self._lock.keep()
        self._record.save()
        if first := self._once_saved:
            self._once_saved = None
            first()
            self.save()  # what it showed, or after a kill a value that a person typed over it would pass for ours

    def _plan(self, wanted: Sequence[Prediction], mpp: float) -> tuple[list[Prediction], list[Prediction]]:
        """The untouched predictions to delete, and the wanted ones to upload."""
        lacking, stale = {(entry.key, entry.term): entry for entry in wanted}, []
        for entry in self._record.predictions:
            if entry.state is not State.UNTOUCHED:
                continue
            twin = lacking.get((entry.key, entry.term))
            frozen = entry.job_layer and entry.user != self._user
            # Another run's frozen layer does not count: each run's layers show all of its result and nothing else.
            if twin and (not frozen or twin.run == entry.run):
                del lacking[entry.key, entry.term]
            elif not frozen and entry.id not in self._undeletable:
                stale.append(entry)

        taken, theirs = set(), self._record.in_state(State.TOUCHED, *GONE)
        for is_nucleus in (True, False):
            ours, kept = ([entry for entry in group if entry.is_nucleus == is_nucleus] for group in (wanted, theirs))
            if ours and kept:
                centres, places = (shapely.centroid([entry.shape for entry in group]) for group in (ours, kept))
                _, nearest = shapely.STRtree(centres).query_nearest(places, max_distance=_SAME_PLACE_UM / mpp)
                taken |= {ours[index].key for index in nearest}
        return stale, [entry for entry in lacking.values() if entry.key not in taken]

    def _retire(self, stale: list[Prediction]) -> None:
        """One at a time: on a real server, deletions that overlap deadlock. `History` relies on the order too."""
        batch = uuid.uuid4().hex[:8]
        for entry in stale:
            entry.state, entry.batch = State.RETIRING, batch
        self.save()
        for entry in stale:
            if entry.state is State.RETIRING and not self._delete(entry, stale):
                self.save()

    def _delete(self, entry: Prediction, stale: list[Prediction]) -> bool:
        """Whether it went as planned. Each attempt looks again, since someone may be working on the image."""
        has_notes, tried = partial(self._annotations.has_notes, self._history.on_server[entry.id or 0]), False

        def attempt() -> bool:
            nonlocal tried
            self._lock.keep()
            nearby, noted = concurrently(partial(self._annotations.by_user, entry.user, near=entry.shape), has_notes)
            found = next((found for found in nearby if found.id == entry.id), None)
            if found is None and tried:
                return True
            if found is None or noted or is_edited(entry, found):
                entry.state = State.TOUCHED
                return False
            with tolerating(403):
                tried = True
                deleted = self._annotations.delete(found)
                if deleted and is_edited(entry, deleted[0]):  # in the moment since the look
                    entry.id, entry.state = self._annotations.restore(*deleted), State.TOUCHED
                    return False
                return True
            for other in stale[stale.index(entry) :]:
                if other.user == entry.user:  # the right depends on whose layer it is
                    other.state = State.UNTOUCHED
                    self._undeletable.add(other.id)
            return False

        return self._annotations.connection.retrying(attempt)

    def upload(self, missing: list[Prediction]) -> None:
        """Sent once, without a look. Outlines go last, so that no suggested field is there before its nuclei."""
        fresh = [replace(entry) for entry in missing]
        stages = [_chunks([entry for entry in fresh if entry.is_nucleus == is_nucleus]) for is_nucleus in (True, False)]
        self._record.predictions += fresh
        self.save()
        for chunks in filter(None, stages):
            self._send_all(chunks)

    def _send_all(self, chunks: list[list[Prediction]]) -> None:
        """The first goes alone, to show how quick the server is."""
        start = time.perf_counter()
        first = self._send(chunks[0])
        threads = min(math.ceil(_QUEUE_S / (time.perf_counter() - start)), _MOST_THREADS)
        failure, running = None, 0
        with closing(ordered_map(self._send, chunks[1:], threads)) as others:
            for error in chain([first], others):
                failure, running = error or failure, running + 1 if error else 0
                if running == _FAILURES_RUNNING:
                    break
        if failure:
            raise failure

    def _send(self, chunk: list[Prediction]) -> PassingError | None:
        self._lock.keep()
        try:
            ids = self._annotations.add([(entry.shape, entry.term) for entry in chunk])
        except ServerError as error:
            if error.status == PARTLY_STORED:
                for entry in chunk:
                    entry.batch = None  # those that are missing were never there
            if isinstance(error, PassingError):
                return error
            raise
        for entry, stored_id in zip(chunk, ids, strict=True):
            entry.id, entry.state = stored_id, State.UNTOUCHED
        return None


def _chunks(predictions: list[Prediction]) -> list[list[Prediction]]:
    """Each is spread over the image, so that clearing an area after a crash leaves enough to show that it arrived."""
    count = math.ceil(len(predictions) / _CHUNK)
    chunks = [predictions[first::count] for first in range(count)]
    for chunk in chunks:
        batch = uuid.uuid4().hex[:8]
        for entry in chunk:
            entry.batch = batch
    return chunks
