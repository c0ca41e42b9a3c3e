"""Brings the annotations on an image to what a run found, without touching a person's work or doubling anything."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import shapely

from ..parallel import ordered_map
from .connection import PassingError, ServerError
from .history import History, is_edited
from .record import GONE, Prediction, State

log = logging.getLogger(__name__)

_CHUNK = 100  # the server saves them one by one, and a proxy gives up on a long request
_DELETING_THREADS = 4
_SAME_PLACE_UM = 4.0
_MOST_ROUNDS = 5  # two do it, unless people or late uploads interfere


class Layer:
    """Each round looks at the server, writes down what it is about to do, and does it, until nothing is left to do."""

    def __init__(self, history: History) -> None:
        self._history, self._annotations, self._record = history, history.annotations, history.record
        self._user = self._annotations.connection.user["id"]
        self._undeletable: set[int | None] = set()

    def publish(self, wanted: Sequence[Prediction], mpp: float) -> None:
        def attempt() -> None:
            for _ in range(_MOST_ROUNDS):
                self._history.refresh()
                stale, missing = self._plan(wanted, mpp)
                if stale:  # first, since it may show that a place is taken by a person's work
                    self._retire(stale)
                elif missing:
                    self._upload(missing)
                else:
                    return
            raise ServerError("The server does not end up with the nuclei that it says it added and deleted.")

        try:
            self._annotations.connection.retrying(attempt)
        except BaseException:
            with suppress(ServerError):  # without the ids, people's edits from now on could not be told
                self._record.save()
            raise
        self._record.save()
        if self._undeletable:
            log.warning("%d outdated nuclei stay: this account may not delete them.", len(self._undeletable))

    def _plan(self, wanted: Sequence[Prediction], mpp: float) -> tuple[list[Prediction], list[Prediction]]:
        """The untouched predictions to delete, and the wanted ones to upload."""
        lacking, stale = {(one.key, one.term): one for one in wanted}, []
        for one in self._record.predictions:
            if one.state is not State.UNTOUCHED:
                continue
            twin = lacking.get((one.key, one.term))
            frozen = one.job_layer and one.user != self._user
            # Another run's frozen layer does not count: each run's layers show all of its result and nothing else.
            if twin and (not frozen or twin.run == one.run):
                del lacking[one.key, one.term]
            elif not frozen and one.id not in self._undeletable:
                stale.append(one)

        taken, theirs = set(), [one for one in self._record.predictions if one.state in (State.TOUCHED, *GONE)]
        for is_nucleus in (True, False):
            ours, kept = ([one for one in group if one.is_nucleus == is_nucleus] for group in (wanted, theirs))
            if ours and kept:
                centres, places = (shapely.centroid([one.shape for one in group]) for group in (ours, kept))
                _, nearest = shapely.STRtree(centres).query_nearest(places, max_distance=_SAME_PLACE_UM / mpp)
                taken |= {ours[index].key for index in nearest}
        return stale, [one for one in lacking.values() if one.key not in taken]

    def _retire(self, stale: list[Prediction]) -> None:
        for one in stale:
            one.state = State.RETIRING
        self._record.save()

        def retire(one: Prediction) -> None:
            # Looked at again at the last moment, since someone may be working on the image.
            nearby = self._annotations.by_user(one.user, near=one.shape)
            found = next((found for found in nearby if found.id == one.id), None)
            if found is None or is_edited(one, found) or found.domain.has_notes():
                one.state = State.TOUCHED
                return
            try:
                self._annotations.delete(found)
            except ServerError as error:
                if error.status != 403:
                    raise
                self._undeletable.add(one.id)

        for _ in ordered_map(retire, stale, _DELETING_THREADS):
            pass

    def _upload(self, missing: list[Prediction]) -> None:
        fresh = [replace(one) for one in missing]
        self._record.predictions += fresh
        self._record.save()
        failure = None
        for start in range(0, len(fresh), _CHUNK):
            chunk = fresh[start : start + _CHUNK]
            try:
                ids = self._annotations.add([(one.shape, one.term) for one in chunk])
            except PassingError as error:
                if failure:  # twice running: the server needs a pause
                    raise
                failure = error
                continue
            failure = None
            for one, stored_id in zip(chunk, ids, strict=True):
                one.id, one.state = stored_id, State.UNTOUCHED
        if any(one.id is None for one in fresh):
            raise failure or PassingError("The server keeps failing to store some of the nuclei.")
