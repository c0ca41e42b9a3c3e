"""How well a model finds and classifies the nuclei that people labelled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import mannwhitneyu

from ..columns import Columns
from ..nuclei.classes import CALLS, CLASSES, FALSE_NUCLEUS, LABEL_CLASSES, label_of
from .raters import FEWEST_PAIRS

UNCLASSED, UNLABELLED, MISSED = "unclassed", "unlabelled", "missed"
Rows = NDArray[np.bool_]


@dataclass(frozen=True)
class NucleusPairs(Columns):
    """A row for each labelled spot, and in fully labelled fields for each found nucleus without a label."""

    image: NDArray[np.str_]
    xy: NDArray[np.float64]  # in slide pixels
    allowed: NDArray[np.bool_]  # (row, call): what the label allows, and nothing if there is no label
    call: NDArray[np.str_]  # the model's label, or `MISSED`
    p_malignant: NDArray[np.float64]
    complete: Rows  # in a fully labelled field
    from_prediction: Rows  # the label began as a model's output

    @property
    def label(self) -> NDArray[np.str_]:
        sets, which = np.unique(self.allowed, axis=0, return_inverse=True)
        special = {(): UNLABELLED, CLASSES: UNCLASSED}
        names = [special.get(one) or label_of(one) for one in (tuple(np.compress(row, CALLS)) for row in sets)]
        return np.array(names, str)[which]


@dataclass(frozen=True)
class Share:
    count: int
    of: int
    value: float | None

    @classmethod
    def among(cls, rows: Rows, hits: Rows) -> "Share":
        count, total = int((rows & hits).sum()), int(rows.sum())
        return cls(count, total, count / total if total else None)


@dataclass(frozen=True)
class ClassFigures:
    sensitivity: Share
    specificity: Share
    accuracy: Share


@dataclass(frozen=True)
class NucleusFigures:
    """Classes are judged on the labelled nuclei that were found."""

    images: int
    from_predictions: Share
    recall: Share
    precision: Share | None  # only where every nucleus is labelled
    f1: float | None
    false_nuclei_found: Share  # of the spots labelled as no nucleus
    accuracy: Share
    auc: float | None  # malignant against all others
    auc_against_benign: float | None
    classes: dict[str, ClassFigures]
    confusion: dict[str, dict[str, int]]  # by label, then by call


def judge_nuclei(pairs: NucleusPairs, model_labels: Sequence[str]) -> NucleusFigures:
    """A label that names several classes counts only for the questions that it decides."""
    calls, allowed = list(dict.fromkeys(model_labels)), pairs.allowed[:, : len(CLASSES)]
    real, found, labels = np.asarray(allowed.any(axis=1)), pairs.call != MISSED, pairs.label
    matched = real & found

    def within(classes: Collection[str]) -> Rows:
        return np.asarray(matched & ~allowed[:, ~np.isin(CLASSES, list(classes))].any(axis=1))

    def outside(classes: Collection[str]) -> Rows:
        return within(set(CLASSES) - set(classes))

    classes = {}
    for name in (*CLASSES, "epithelial"):
        members = set(LABEL_CLASSES[name])
        touching = [call for call in calls if members & set(LABEL_CLASSES[call])]
        if all(members.issuperset(LABEL_CLASSES[call]) for call in touching):  # else the model does not tell it apart
            is_one, is_not, called = within(members), outside(members), np.isin(pairs.call, touching)
            classes[name] = ClassFigures(
                Share.among(is_one, called),
                Share.among(is_not, ~called),
                Share.among(is_one | is_not, called == is_one),
            )
    # A label that no call of this model could contradict, such as "epithelial" for a two-class one, tests nothing.
    contradicted = np.array([outside(LABEL_CLASSES[call]) for call in calls])
    wrong = (contradicted & (pairs.call == np.array(calls)[:, None])).any(axis=0)
    recall, precision = Share.among(real, found), Share.among(found, real) if pairs.complete.all() else None
    malignant = pairs.p_malignant[within(["malignant"])]
    order = [*LABEL_CLASSES, *np.unique(labels).tolist()]
    return NucleusFigures(
        len(set(pairs.image)),
        Share.among(labels != UNLABELLED, pairs.from_prediction),
        recall,
        precision,
        2 * recall.count / (recall.of + precision.of) if precision and recall.of else None,
        Share.among(labels == FALSE_NUCLEUS, found),
        Share.among(np.asarray(contradicted.any(axis=0)), ~wrong),
        _auc(malignant, pairs.p_malignant[outside(["malignant"])]),
        _auc(malignant, pairs.p_malignant[within(["benign"])]),
        classes,
        {
            label: {call: int((pairs.call[labels == label] == call).sum()) for call in (*calls, MISSED)}
            for label in sorted(set(labels.tolist()), key=lambda name: (name == UNLABELLED, order.index(name)))
        },
    )


def _auc(positives: NDArray[np.float64], negatives: NDArray[np.float64]) -> float | None:
    if min(len(positives), len(negatives)) < FEWEST_PAIRS:
        return None
    return float(mannwhitneyu(positives, negatives, method="asymptotic").statistic / len(positives) / len(negatives))
