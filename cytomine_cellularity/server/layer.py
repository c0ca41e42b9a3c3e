"""Brings the nuclei on an image to what a run found, without touching a person's work or doubling anything."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import shapely

from ..parallel import ordered_map
from .annotations import Annotation, ImageAnnotations
from .connection import PassingError, ServerError
from .record import Prediction, Record, State, shape_key

log = logging.getLogger(__name__)

_CHUNK = 100  # the server saves them one by one, and a proxy gives up on a long request
_DELETING_THREADS = 4
_SAME_NUCLEUS_UM = 4.0


class NucleiLayer:
    """Each round looks at the server, writes down what it is about to do, and does it, until nothing is left to do."""

    def __init__(self, annotations: ImageAnnotations, record: Record, checked_terms: Sequence[int]) -> None:
        self._annotations, self._record, self._checked_terms = annotations, record, checked_terms
        self._user = annotations.connection.user["id"]
        self._on_server: dict[int, Annotation] = {}
        self._in_doubt: list[Prediction] = []  # sent without an answer: a copy may still turn up
        self._undeletable: set[int | None] = set()

    def reconcile(self) -> None:
        """Update the record from what is on the server now."""
        record = self._record
        users = {self._user, *(one.user for one in record.predictions)}
        self._on_server = {found.id: found for user in sorted(users) for found in self._annotations.by_user(user)}
        self._adopt_unconfirmed()

        # A job's layer can only be deleted whole. That clears a run away, and says nothing about its nuclei.
        present = {found.user for found in self._on_server.values()}
        cleared = {one for one in record.predictions if one.job_layer and one.user not in present}
        if record.finished and any(one.run == record.finished["run"] for one in cleared):
            record.finished = None
        retired = {one for one in record.predictions if one.state is State.RETIRING and one.id not in self._on_server}
        record.predictions = [one for one in record.predictions if one not in cleared and one not in retired]

        checked = self._annotations.with_terms(self._checked_terms)
        for one in record.predictions:
            found = self._on_server.get(one.id or 0)
            if found is None:
                one.state = State.DELETED
            elif one.state is State.TOUCHED or _is_touched(one, found, checked):
                one.state = State.TOUCHED
            else:
                one.state = State.UNTOUCHED

    def publish(self, wanted: Sequence[Prediction], mpp: float) -> None:
        def attempt() -> None:
            self.reconcile()
            stale, missing = self._plan(wanted, mpp)
            while stale or missing:
                if stale:  # first, since it may show that a place is taken by a person's work
                    self._retire(stale)
                else:
                    self._upload(missing)
                self.reconcile()
                stale, missing = self._plan(wanted, mpp)

        self._annotations.connection.retrying(attempt)
        if self._undeletable:
            log.warning("%d outdated nuclei stay: this account may not delete them.", len(self._undeletable))

    def _adopt_unconfirmed(self) -> None:
        """Find the uploads whose ids never came back, by their outline, and forget those that did not arrive."""
        record = self._record
        unconfirmed = {(one.user, one.key): one for one in self._in_doubt + record.predictions if one.id is None}
        record.predictions = [one for one in record.predictions if one.id is not None]
        for found in self._unrecorded() if unconfirmed else ():
            if sent := unconfirmed.get((found.user, shape_key(found.shape))):
                record.predictions.append(replace(sent, id=found.id))

    def _unrecorded(self) -> list[Annotation]:
        recorded = {one.id for one in self._record.predictions}
        return [found for found in self._on_server.values() if found.id not in recorded]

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

        taken = {shape_key(found.shape) for found in self._unrecorded()}
        theirs = [one.shape for one in self._record.predictions if one.state in (State.TOUCHED, State.DELETED)]
        if theirs and wanted:
            centres = shapely.STRtree(shapely.centroid([one.shape for one in wanted]))
            _, nearest = centres.query_nearest(shapely.centroid(theirs), max_distance=_SAME_NUCLEUS_UM / mpp)
            taken |= {wanted[index].key for index in nearest}
        return stale, [one for one in lacking.values() if one.key not in taken]

    def _retire(self, stale: list[Prediction]) -> None:
        for one in stale:
            one.state = State.RETIRING
        self._record.save()

        def retire(one: Prediction) -> None:
            # Looked at again at the last moment, since someone may be working on the image.
            nearby = self._annotations.by_user(one.user, near=one.shape)
            found = next((found for found in nearby if found.id == one.id), None)
            if found is None or _is_touched(one, found, ()) or found.domain.has_notes():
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
                self._in_doubt += chunk
                if failure:  # twice running: the server needs a pause
                    raise
                failure = error
                continue
            failure = None
            for one, stored_id in zip(chunk, ids, strict=True):
                one.id, one.state = stored_id, State.UNTOUCHED
        if any(one.id is None for one in fresh):
            raise failure or PassingError("The server keeps failing to store some of the nuclei.")


def _is_touched(sent: Prediction, found: Annotation, checked: Sequence[Annotation]) -> bool:
    """By what a listing shows. Properties and other notes take a request each, and are looked up before deleting."""
    return (
        found.reviewed
        or found.commented
        or found.terms.keys() != {sent.term}
        or not found.terms[sent.term] <= {sent.user}
        or shape_key(found.shape) != sent.key
        or any(area.created_ms >= found.created_ms and area.shape.intersects(found.shape.centroid) for area in checked)
    )
