"""Which of a project's terms stand for which class or kind of region."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from ..classes import CANNOT_TELL, LABEL_CLASSES
from ..errors import CellularityError
from ..parallel import concurrently
from ..vocabulary import CONCEPTS, PROPOSALS, meaning_of
from .connection import Connection, Json, ServerError, tolerating

log = logging.getLogger(__name__)

_LARGEST_PAGE = 2000
# What a term can be used for, and the concepts whose usual names find it.
_ROLES = {name: (name,) for name in (*LABEL_CLASSES, *PROPOSALS, CANNOT_TELL, "exclude", "checked", "in situ")} | {
    "roi": ("tumour bed", "roi")
}


class Terms:
    """`chosen` gives term ids for some roles; the rest are found by name. Any doubt is an error from the start."""

    def __init__(self, connection: Connection, project: Json, chosen: Mapping[str, Sequence[int]]) -> None:
        if not project.get("ontology"):
            raise CellularityError("The project has no ontology, so nuclei can get no terms. Give it one.")
        self._connection, self._project = connection, project
        self.created: list[str] = []
        terms = self._listed = self._read()
        if unknown := {term for ids in chosen.values() for term in ids} - {term["id"] for term in terms}:
            raise CellularityError(f"The project's ontology has no term with the id {min(unknown)}.")
        self.ids = {role: list(chosen.get(role, ())) for role in _ROLES}
        for role, concepts in _ROLES.items():
            if not self.ids[role]:
                self.ids[role] = [term for concept in concepts for term in _named(terms, concept)]
        self.names = {term["id"]: term["name"] for term in terms}
        if shared := set(self.ids["roi"]) & set(self.ids["exclude"]):
            raise CellularityError(f"Term {min(shared)} cannot mark both regions to analyse and areas to exclude.")

    def classes_by_term(self, labels: Mapping[str, str]) -> dict[int, frozenset[str]]:
        """What each term says of a nucleus. `labels` gives further terms a meaning, by their name in lower case."""
        meanings: dict[int, frozenset[str]] = {}
        for label, classes in LABEL_CLASSES.items():
            meanings |= {term: meanings.get(term, frozenset()) | set(classes) for term in self.ids[label]}
        for name, label in labels.items():
            named = [term for term, title in self.names.items() if title.strip().casefold() == name]
            if not named or label not in (*LABEL_CLASSES, "skip"):
                raise CellularityError(
                    f'--label "{name}={label}" must name a term of the project, and a class or skip.'
                )
            meanings |= dict.fromkeys(named, frozenset(LABEL_CLASSES.get(label, ())))
        return {term: classes for term, classes in meanings.items() if classes}

    def existing_for(self, label: str) -> int | None:
        """The class's own term or, in a project that only tells cancer from the rest, the non-cancer one."""
        broader = self.ids["non-cancer"] if label in LABEL_CLASSES["non-cancer"] else []
        return next(iter(self.ids[label] + broader), None)

    def for_labels(self, labels: Iterable[str]) -> dict[str, int]:
        """Creates the terms that the project lacks."""
        labels = list(dict.fromkeys(labels))
        if missing := [label for label in labels if not self.existing_for(label)]:
            self._create(missing)
        return {label: term for label in labels if (term := self.existing_for(label))}

    def check_can_give(self, labels: Sequence[str]) -> None:
        """Raises if these terms cannot be given, or created where they are missing.

        Saving a term unchanged takes the same right as creating one.
        """
        if self._listed and self._connection.is_monorepo:
            self._check_can_read()
        missing = [label for label in dict.fromkeys(labels) if not self.existing_for(label)]
        if missing and not self._listed:
            self._create(missing[:1])
        elif missing:
            try:
                self._connection.put(f"term/{self._listed[0]['id']}.json", self._listed[0])
            except ServerError as error:
                if error.status in (403, 404):  # the current core hides what one may not change
                    raise _cannot_create(missing, error) from error
                raise

    def _check_can_read(self) -> None:
        """The monorepo lists the terms to every member, but lets only the ontology's readers give them."""
        with tolerating(404):
            self._connection.get(f"term/{self._listed[0]['id']}.json")
            return
        raise CellularityError(
            "This account may not read the project's ontology, so nuclei can get no terms. Ask an admin."
        )

    def _create(self, labels: Sequence[str]) -> None:
        def post(label: str) -> None:
            body = {
                "name": CONCEPTS[label].name,
                "color": CONCEPTS[label].colour,
                "ontology": self._project["ontology"],
            }
            with tolerating(409):  # another job was quicker
                self._connection.post("term.json", body)

        def attempt() -> list[Json]:
            listed = self._read()
            concurrently(*(partial(post, label) for label in labels if not _named(listed, label)))
            return self._read()  # each generation wraps a new term differently

        try:
            listed = self._connection.retrying(attempt)
            if not all(_named(listed, label) for label in labels):
                raise ServerError("The server gave no reason.")
        except ServerError as error:
            raise _cannot_create(labels, error) from error
        for label in labels:
            self.ids[label] = _named(listed, label)
            self.created.append(CONCEPTS[label].name)
            log.info('Created the term "%s".', CONCEPTS[label].name)

    def _read(self) -> list[Json]:
        return list_terms(self._connection, self._project["id"])


def list_terms(connection: Connection, project: int) -> list[Json]:
    """All terms of the project's ontology. The monorepo fails on a page that is full, so the largest is asked for."""
    return connection.listing(f"project/{project}/term.json", size=_LARGEST_PAGE)


def _cannot_create(labels: Sequence[str], error: ServerError) -> CellularityError:
    names = ", ".join(f'"{CONCEPTS[label].name}"' for label in labels)
    return CellularityError(
        f"The ontology lacks {names}, which could not be created. Ask its owner, or choose other terms. {error}"
    )


def _named(terms: list[Json], concept: str) -> list[int]:
    fitting = [term for term in terms if meaning_of(term["name"]) == concept]
    # Two jobs that create a term at the same moment both succeed. Such twins are one term to us.
    if len({term["name"] for term in fitting}) > 1 and concept != "in situ":  # DCIS and LCIS both are
        names = " and ".join(f'"{term["name"]}" (id {term["id"]})' for term in fitting)
        raise CellularityError(
            f"Several terms could mean {concept}: {names}. Choose one when launching, or rename one."
        )
    return sorted(term["id"] for term in fitting)
