"""Reads and writes an image's annotations. Cytomine counts y from the bottom, and `flipped` turns it."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import shapely
from shapely import Geometry

from ..parallel import concurrently
from .connection import Connection, Json, PassingError, ServerError, server_error, tolerating
from .metadata import Domain

PARTLY_STORED = 206
_UNSTATED_CAUSES = (
    "This Cytomine answers so if a term was deleted meanwhile, or while its image-search service (cbir) is down. "
    "If it happens again, ask an admin to check that service."
)


@dataclass(frozen=True)
class Annotation:
    domain: Domain
    user: int  # in the review layer, the reviewer
    shape: Geometry  # from the top left, like everything else in this program
    terms: dict[int, set[int]]  # who gave each term
    created_ms: float
    reviewed: bool
    commented: bool
    parent: int | None  # for one in the review layer, the annotation that it is a copy of

    @property
    def id(self) -> int:
        return self.domain.id


def flipped(shapes: Any, height_px: float) -> Any:
    """A shape or several, between Cytomine's y and ours. Flipping twice changes nothing."""
    return shapely.transform(shapes, lambda xy: xy * (1, -1) + (0, height_px))


class ImageAnnotations:
    """Shapes go in and come out in full-resolution pixels from the top left."""

    def __init__(self, connection: Connection, image: Json) -> None:
        self.connection, self._image, self._link = connection, image["id"], connection.link(image)
        self._flipped = partial(flipped, height_px=image["height"])

    def by_user(self, user: int, near: Geometry | None = None, with_terms: bool = True) -> list[Annotation]:
        """One layer. Naming the user is also what makes a legacy server list a job's annotations."""
        bbox = None if near is None else self._bbox(near)
        return self._read(user=user, bbox=bbox, showTerm="true" if with_terms else None)

    def everything(self, **filters: str) -> list[Annotation]:
        """What is in people's layers and in the review layer, oldest first."""
        drawn, reviewed = concurrently(partial(self._read, **filters), partial(self._read, reviewed="true", **filters))
        # Undoing a deletion clears the server's own mark on an original, although its reviewed copy stays.
        originals = {copy.parent for copy in reviewed}
        drawn = [replace(found, reviewed=True) if found.id in originals else found for found in drawn]
        return sorted(drawn + reviewed, key=lambda found: found.id)

    def with_terms(self, terms: Sequence[int]) -> list[Annotation]:
        """A reviewed copy stands in for its original, whatever became of it. Other terms may not be listed."""
        found = self.everything(terms=",".join(map(str, terms))) if terms else []
        return [annotation for annotation in found if annotation.parent or not annotation.reviewed]

    def add(self, shapes: Sequence[tuple[Geometry, int]]) -> list[int]:
        """Send shapes with their terms, once, and return their ids in order. Some may be stored even if it raises."""
        locations = shapely.to_wkt(self._flipped([shape for shape, _ in shapes]), rounding_precision=-1)
        body = [self._new(location, [term]) for location, (_, term) in zip(locations, shapes, strict=True)]
        reply: Json = {}
        # A Spring server that refuses any of them may say only "invalid json string".
        with tolerating(200), self._naming_the_cause():
            reply = self.connection.post("annotation.json", body)
        outcome = reply.get("data", reply)  # Spring wraps it, and says HTTP 200 even when it stored nothing
        if errors := outcome.get("errors"):
            raise server_error(
                f"The server refused {len(errors)} of {len(body)} nuclei: {errors[0]['message']}", PARTLY_STORED
            )
        ids = [int(number) for number in re.findall(r"\d+", outcome.get("message", ""))]
        if len(ids) != len(body) or outcome.get("success") is False:
            raise PassingError(
                f"The server did not store all of {len(body)} nuclei, and gave no reason.", PARTLY_STORED
            )
        return ids

    def has_notes(self, annotation: Annotation) -> bool:
        """Whether it carries a property, file, description or tag, all of which deleting it would destroy.

        One that was moved away or deleted since it was read may count as carrying one.
        """

        def is_tagged() -> bool:
            if not self.connection.is_monorepo:
                return annotation.domain.carries("tag_domain_association")
            # There only admins can list an annotation's tags. This asks for those with no tag, or with tag 0.
            around = self._bbox(annotation.shape.envelope.buffer(1))
            untagged = self._read(user=annotation.user, bbox=around, noTag="true", tags=0)
            return all(found.id != annotation.id for found in untagged)

        looks = (partial(annotation.domain.carries, kind) for kind in ("property", "attachedfile", "description"))
        return any(concurrently(*looks, is_tagged))

    def link(self, annotation: int) -> str:
        return f"{self._link}/annotation/{annotation}"

    def delete(self, annotation: Annotation) -> tuple[Annotation, Json] | None:
        """Sent once. Returns it as it was when deleted, and the reply for `restore`; None if it was gone already."""
        with self._naming_the_cause():
            reply = self.connection.delete_once(f"annotation/{annotation.id}.json")
        if not (item := reply.get("annotation")):
            return None
        (last,) = self._parsed([item])
        # A server may remove the terms before it writes the reply.
        return replace(last, terms=last.terms or annotation.terms), reply

    def restore(self, deleted: Annotation, reply: Json) -> int:
        """Undo a deletion as the web UI does, which keeps who gave each term. Returns the annotation's id now."""
        with suppress(ServerError):  # the look below decides
            self.connection.get(f"command/{reply['command']}/undo.json")

        def attempt() -> int:
            for user in {deleted.user, self.connection.user["id"]}:
                for found in self.by_user(user, near=deleted.shape):
                    if found.shape.equals(deleted.shape):
                        return found.id
            # The server's own text, since flipping back may change a coordinate's last digit.
            body = self._new(reply["annotation"]["location"], list(deleted.terms))
            return int(self.connection.post("annotation.json", body)["annotation"]["id"])

        return self.connection.retrying(attempt)

    def _bbox(self, shape: Geometry) -> str:
        return ",".join(map(str, self._flipped(shape).bounds))

    def _new(self, location: str, terms: list[int]) -> Json:
        """The monorepo fails on an annotation that does not name its user."""
        return {"image": self._image, "user": self.connection.user["id"], "location": location, "term": terms}

    @contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        """The monorepo gives no reason if a term is gone, or if the image search that each write waits for fails."""
        try:
            yield
        except PassingError as error:
            if error.status == 500 and self.connection.is_monorepo:
                raise PassingError(f"{str(error).rstrip(': ')}. {_UNSTATED_CAUSES}", error.status) from error
            raise

    def _read(self, **filters: Any) -> list[Annotation]:
        shown = {"showWKT": "true", "showTerm": "true", "showMeta": "true"}
        return self._parsed(self.connection.listing("annotation.json", image=self._image, **shown | filters))

    def _parsed(self, items: Sequence[Json]) -> list[Annotation]:
        shapes = self._flipped(shapely.from_wkt([item["location"] for item in items])) if items else []
        return [
            Annotation(
                domain=Domain.of(self.connection, item),
                user=item.get("reviewUser") or item["user"],
                shape=shape,
                terms={term: set() for term in item.get("term", ())}
                | {link["term"]: set(link["user"]) for link in item.get("userByTerm") or ()},
                created_ms=float(item["created"]),
                reviewed=bool(item.get("reviewed")),
                commented=bool(item.get("nbComments")),
                parent=item.get("parentIdent"),
            )
            for item, shape in zip(items, shapes, strict=True)
        ]


class ListedOnce(ImageAnnotations):
    """Answers every `with_terms` for some of these `terms` from one listing, which it makes when first asked."""

    def __init__(self, annotations: ImageAnnotations, terms: Sequence[int]) -> None:
        vars(self).update(vars(annotations))
        self._terms, self._listing = sorted(set(terms)), threading.Lock()
        self._found: list[Annotation] | None = None

    def with_terms(self, terms: Sequence[int]) -> list[Annotation]:
        if not set(terms) <= set(self._terms):
            return super().with_terms(terms)
        with self._listing:
            if self._found is None:
                self._found = super().with_terms(self._terms)
        return [found for found in self._found if found.terms.keys() & terms]
