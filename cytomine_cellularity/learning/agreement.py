"""How far annotators agree on the nuclei that several of them marked."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sklearn.metrics import cohen_kappa_score

from ..nuclei.classes import label_of
from .labelling import decide
from .marks import Mark, Rank


@dataclass(frozen=True)
class Pair:
    first: str
    second: str
    shared: int
    agreed: int  # their labels have a class in common
    kappa: float | None  # on malignant or not


@dataclass(frozen=True)
class Dispute:
    image: str
    votes: list[Mark]

    @property
    def outcome(self) -> str:
        if not (winners := decide(self.votes)):
            return "tie, left out"
        reviewed = any(vote.rank is Rank.REVIEWED for vote in self.votes)
        return f"{label_of(winners)}, by {'review' if reviewed else 'majority'}"


def agreement(nuclei: Sequence[tuple[str, list[Mark]]]) -> tuple[list[Pair], list[Dispute]]:
    """`nuclei` holds the image and the votes of each. Only labels that people gave outright are compared."""
    shared, disputes = defaultdict(list), []
    for image, votes in nuclei:
        given = sorted((vote for vote in votes if vote.rank > Rank.IMPLIED), key=lambda vote: vote.rank)
        by_person = dict(sorted({vote.who: vote for vote in given}.items()))
        pairs = list(itertools.combinations(by_person.values(), 2))
        for first, second in pairs:
            shared[first.who, second.who].append((first.classes, second.classes))
        if any(not first.classes & second.classes for first, second in pairs):
            disputes.append(Dispute(image, given))
    return [
        Pair(*people, len(labels), sum(bool(first & second) for first, second in labels), _kappa(labels))
        for people, labels in sorted(shared.items())
    ], disputes


def _kappa(labels: Sequence[tuple[frozenset[str], frozenset[str]]]) -> float | None:
    """None where it is undefined: with no nucleus that both decide, or with one answer throughout."""
    decided = [pair for pair in labels if all(len(classes) == 1 or "malignant" not in classes for classes in pair)]
    answers = [["malignant" in classes for classes in column] for column in zip(*decided, strict=True)]
    return float(cohen_kappa_score(*answers)) if len({*itertools.chain(*answers)}) == 2 else None
