"""What has become of this program's annotations on an image since it uploaded them."""

from collections.abc import Sequence
from dataclasses import replace

import shapely

from .annotations import Annotation, ImageAnnotations
from .connection import ServerError
from .record import Prediction, Record, State, shape_key


class History:
    """Reads the server and updates the record in memory. It writes nothing."""

    def __init__(self, annotations: ImageAnnotations, record: Record, checked_terms: Sequence[int]) -> None:
        self.annotations, self.record, self._checked_terms = annotations, record, checked_terms
        self.on_server: dict[int, Annotation] = {}  # every layer that we have uploaded to
        self.checked: list[Annotation] = []
        self.refresh()

    def refresh(self) -> None:
        record = self.record
        users = {self.annotations.connection.user["id"], *(one.user for one in record.predictions)}
        self.on_server = {found.id: found for user in sorted(users) for found in self._layer(user)}
        self._adopt_unconfirmed()

        # A job's layer can only be deleted whole. That clears a run away, and says nothing about its nuclei.
        present = {found.user for found in self.on_server.values()}
        cleared = {one for one in record.predictions if one.job_layer and one.user not in present}
        if record.finished and any(one.run == record.finished["run"] for one in cleared):
            record.finished = None
        retired = {one for one in record.predictions if one.state is State.RETIRING and one.id not in self.on_server}
        record.predictions = [one for one in record.predictions if one not in cleared and one not in retired]

        self._read_checked()
        for one in record.predictions:
            found = self.on_server.get(one.id or 0)
            if found is None:
                one.state = State.DELETED
            elif one.state is State.TOUCHED or is_edited(one, found) or (one.is_nucleus and self.checks_over(found)):
                one.state = State.TOUCHED
            else:
                one.state = State.UNTOUCHED

    def checks_over(self, nucleus: Annotation) -> list[Annotation]:
        """The checked regions that were drawn over it while it was there."""
        centre = nucleus.shape.centroid if self.checked else None
        return [
            area for area in self.checked if area.created_ms >= nucleus.created_ms and area.shape.intersects(centre)
        ]

    def unrecorded(self) -> list[Annotation]:
        recorded = {one.id for one in self.record.predictions}
        return [found for found in self.on_server.values() if found.id not in recorded]

    def _layer(self, user: int) -> list[Annotation]:
        try:
            return self.annotations.by_user(user)
        except ServerError as error:
            if error.status == 404 and user != self.annotations.connection.user["id"]:
                return []  # deleting a legacy job deletes its user
            raise

    def _read_checked(self) -> None:
        """A suggested field that a person gave the checked term has no time of drawing.

        It covers what is there when the term is first seen, which is before any run changes anything.
        """
        record, ours = self.record, {one.id for one in self.record.predictions}
        areas = [area for area in self.annotations.with_terms(self._checked_terms) if area.shape.area]
        newest_ms = max((found.created_ms for found in self.on_server.values()), default=0)
        record.checked_ms = {
            str(area.id): record.checked_ms.get(str(area.id), newest_ms) for area in areas if area.id in ours
        }
        self.checked = [
            replace(area, created_ms=record.checked_ms.get(str(area.id), area.created_ms)) for area in areas
        ]

    def _adopt_unconfirmed(self) -> None:
        """Find by their outline the uploads whose ids never came back, and forget those that did not arrive.

        One that timed out can still arrive after it was sent again, so copies of confirmed ones are adopted too.
        """
        record, strangers = self.record, self.unrecorded()
        sent = {(one.user, one.key): one for one in record.predictions} if strangers else {}
        unconfirmed = [one for one in record.predictions if one.id is None]
        record.predictions = [one for one in record.predictions if one.id is not None]
        nearby = shapely.STRtree([one.shape for one in unconfirmed])
        for found in strangers:
            if twin := sent.get((found.user, shape_key(found.shape))):
                record.predictions.append(replace(twin, id=found.id, state=State.UNTOUCHED))
                record.finished = None
                continue
            for one in (unconfirmed[index] for index in nearby.query(found.shape.centroid, "intersects")):
                if one.user == found.user and 0.5 < found.shape.area / one.shape.area < 2:  # edited since the crash
                    record.predictions.append(replace(one, id=found.id, state=State.TOUCHED))
                    break


def is_edited(sent: Prediction, found: Annotation) -> bool:
    """By what a listing shows. Properties and other notes take a request each, and are looked up before deleting."""
    return (
        found.reviewed
        or found.commented
        or found.terms.keys() != {sent.term}
        or not found.terms[sent.term] <= {sent.user}
        or shape_key(found.shape) != sent.key
    )
