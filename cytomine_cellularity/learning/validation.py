"""The new classifier beside the old one, on labels that neither has seen."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .classifier import Classifier
from .correction import fit_correction
from .examples import Examples, is_right, rows_by_label
from .folds import make_folds
from .model import Model

ALL, COMPLETE, REFERENCE = "all labels", "fully labelled fields", "reference sample"


@dataclass(frozen=True)
class Errors:
    nuclei: int
    old: int
    new: int

    @classmethod
    def of(cls, old_right: NDArray[np.bool_], new_right: NDArray[np.bool_]) -> "Errors":
        return cls(len(old_right), int((~old_right).sum()), int((~new_right).sum()))

    def __str__(self) -> str:
        return f"{self.new:,} errors against {self.old:,} in {self.nuclei:,} nuclei"


@dataclass(frozen=True)
class Validation:
    held_out_by: str  # "" if there were too few places to hold any out
    errors: dict[str, Errors]  # on ALL, on COMPLETE, and for each label
    reference: dict[str, Errors]  # on REFERENCE, and for each label in it


def validate(old: Model, new: Classifier, examples: Examples, patients: Mapping[str, str]) -> Validation:
    """The old model may have learned from some of these labels, so it too is refitted without each fold."""
    folds = make_folds(examples.image, examples.xy_um, patients)
    errors = {}
    if folds.count > 1:
        calls = np.empty((2, len(examples)), np.intp)
        new_fold, old_fold = (folds.of(one.image, one.xy_um) for one in (examples, old.examples))
        for fold in range(folds.count):
            held_out = new_fold == fold
            seen = old_fold == fold
            before = (
                fit_correction(old.classifier, old.reference, old.examples[~seen]) if seen.any() else old.classifier
            )
            after = fit_correction(old.classifier, old.reference, examples[~held_out])
            calls[:, held_out] = [classifier.calls(examples.features[held_out]) for classifier in (before, after)]
        errors = _errors(examples.allowed, calls, {ALL: slice(None), COMPLETE: examples.complete})

    sample = old.reference[old.reference.set_aside]
    # Against the shipped classifier, or small losses could add up from round to round.
    calls = np.array([classifier.calls(sample.features) for classifier in (old.classifier.uncorrected(), new)])
    return Validation(folds.by if errors else "", errors, _errors(sample.allowed, calls, {REFERENCE: slice(None)}))


def _errors(
    allowed: NDArray[np.bool_], calls: NDArray[np.intp], subsets: Mapping[str, NDArray[np.bool_] | slice]
) -> dict[str, Errors]:
    rows = {**subsets, **rows_by_label(allowed)}
    old, new = (is_right(allowed, called) for called in calls)
    return {name: Errors.of(old[chosen], new[chosen]) for name, chosen in rows.items()}
