"""Reads people's labels and corrections from an image, however its generation of Cytomine delivers them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from ..errors import CellularityError
from ..learning.marks import Lesson, Mark, Rank
from ..nuclei.classes import FALSE_NUCLEUS
from ..slides.regions import Region
from .annotations import Annotation, ImageAnnotations
from .connection import Connection, Json
from .history import History
from .metadata import Domain
from .properties import MODEL
from .record import Prediction, Record, State, shape_key
from .terms import Terms

_UNKNOWN = "unattributed"  # the server does not say who reshaped or deleted an annotation
_MOST_DELETED = 0.5  # beyond this share someone was clearing the layer, not judging nuclei


def drawn_regions(history: History, terms: Terms) -> list[tuple[Region, Annotation]]:
    """Each is named by its id. Our own nuclei are never regions, even where one term serves for both."""
    ours = {one.id for one in history.record.predictions if one.is_nucleus}
    found = {kind: history.annotations.with_terms(terms.ids[kind]) for kind in ("roi", "exclude")}
    return [
        (Region(str(one.id), kind, one.shape), one)
        for kind, annotations in (found | {"checked": history.checked}).items()
        for one in annotations
        if (one.parent or one.id) not in ours
    ]


@dataclass(frozen=True)
class LessonReader:
    connection: Connection
    terms: Terms
    classes: Mapping[int, frozenset[str]]  # what each term says of a nucleus
    names: Mapping[int, str]  # of the project's members
    users: Collection[int]  # whose labels count, besides the review layer; none means everyone's

    def read(self, image: Json) -> Lesson:
        domain = Domain.of(self.connection, image)
        record, properties = Record.load(domain), _properties(domain)
        if MODEL in properties and not record.exists:
            raise CellularityError(
                "Its cellularity-record file was deleted, so predictions cannot be told from people's labels. "
                "Run predict on it again with the same model and account."
            )
        history = History(ImageAnnotations(self.connection, image), record, self.terms.ids["checked"])
        regions = drawn_regions(history, self.terms)
        values: dict[str | None, Mapping[str, str]] = {None: properties}
        values |= {region.name: _properties(drawn.domain) for region, drawn in regions if region.kind == "roi"}
        return Lesson([*self._implied(history), *self._given(history)], [region for region, _ in regions], values)

    def _given(self, history: History) -> Iterator[Mark]:
        """Terms that people put on drawings, on predictions and in review."""
        sent = {one.id: one for one in history.record.predictions}
        listed = history.annotations.with_terms(list(self.classes), originals=True)
        by_id = history.on_server | {found.id: found for found in listed}
        for found in listed:
            link, terms = history.annotations.link(found.id), found.terms.keys() & self.classes.keys()
            if found.parent:
                # The current core adds a reviewer's term to the original's, where earlier ones replace them.
                inherited = by_id[found.parent].terms.keys() if found.parent in by_id else set()
                predicted = {sent[found.parent].term} if found.parent in sent else set()
                yield from self._mark(
                    found, terms - inherited or terms - predicted or terms, found.user, Rank.REVIEWED, link
                )
                continue
            given = {(user, term) for term in terms for user in found.terms[term] or {found.user}}
            if found.id in sent:
                given.discard((sent[found.id].user, sent[found.id].term))
            for user in sorted({user for user, _ in given}):
                if not self.users or user in self.users:
                    yield from self._mark(
                        found, {term for giver, term in given if giver == user}, user, Rank.DRAWN, link
                    )

    def _mark(self, found: Annotation, terms: set[int], user: int, rank: Rank, link: str) -> Iterator[Mark]:
        """None if one person's terms contradict each other."""
        if terms and (classes := reduce(frozenset.__and__, (self.classes[term] for term in terms))):
            yield Mark(found.shape, classes, self._name(user), rank, link)

    def _implied(self, history: History) -> Iterator[Mark]:
        """Predictions that people checked, reshaped or deleted. A note or a tag says nothing of the class."""
        nuclei = sorted((one for one in history.record.predictions if one.is_nucleus), key=lambda one: one.id or 0)
        deleted = [one for one in nuclei if one.state is State.DELETED]
        if not self.users and len(deleted) <= _MOST_DELETED * len(nuclei):
            yield from (Mark(one.shape, frozenset({FALSE_NUCLEUS}), _UNKNOWN, Rank.IMPLIED) for one in deleted)
        for one in nuclei:
            found = history.on_server.get(one.id or 0)
            if one.state is State.TOUCHED and found and found.terms.keys() == {one.term} and one.term in self.classes:
                for who in self._confirmers(one, found, history):
                    yield Mark(found.shape, self.classes[one.term], who, Rank.IMPLIED)

    def _confirmers(self, sent: Prediction, found: Annotation, history: History) -> list[str]:
        checkers = set()
        for area in history.checks_over(found):
            givers = {user for term in self.terms.ids["checked"] for user in area.terms.get(term, ())}
            people = {area.user} if area.parent else givers or {area.user}
            checkers |= {user for user in people if area.parent or not self.users or user in self.users}
        reshaped = [_UNKNOWN] if not self.users and shape_key(found.shape) != sent.key else []
        return [self._name(user) for user in sorted(checkers)] or reshaped

    def _name(self, user: int) -> str:
        return self.names.get(user, f"user {user}")


def _properties(domain: Domain) -> dict[str, str]:
    return {
        one["key"].strip().casefold(): one["value"] for one in sorted(domain.properties(), key=lambda one: one["id"])
    }
