"""What a training run produced, and the checks that decide whether the new model should replace the old one."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..classes import MALIGNANT
from ..methods.method import MethodReport
from ..model import Model
from .calibration import FittedLine
from .labelling import Dispute, Pair
from .validation import ALL, COMPLETE, REFERENCE, REGIONS, TUMOUR, TUMOUR_FREE, LoneValidation, Validation

_FEWEST_COMPLETE = 30
# Shares of the reference sample, and of any one label in it, that may be lost before it counts as a collapse.
_LARGEST_LOSS, _LARGEST_LOSS_OF_A_LABEL = 0.05, 0.2
_FEWEST_OF_A_LABEL = 50
_SCORE_TOLERANCE = 0.01
_LARGEST_SHIFT = 0.05  # of counted purity, under a calibration that there are no scores to refit


@dataclass(frozen=True)
class Check:
    """One condition for a new model to become the default, and how it went in a sentence."""

    passed: bool
    text: str


IMAGES_FAILED = Check(False, "Some images failed, so it has not learned all that people marked and scored.")


def checks_of(
    old: Model, new: Model, validation: Validation | None, calibrations: Mapping[str, FittedLine]
) -> list[Check]:
    """All must pass for `new` to replace `old`. `validation` is None if they have one classifier, or other methods."""
    if new.method.name != old.method.name:
        text = (
            f"Its method is {new.method.name} and the old model's is {old.method.name}. They find different nuclei, so "
            "their errors were not compared. Compare the two with evaluate, on images that neither learned from; in a "
            "project, choose with models --default."
        )
        return [Check(False, text)]
    if new.digest == old.digest:
        return [Check(False, "The labels and scores teach nothing that the old model has not learned.")]
    found = _label_checks(validation, new) if validation else []
    found += [_reference_check(validation)] if validation and validation.reference else []
    untested = list(new.calibration)
    for kind, fit in calibrations.items():
        if fit.old_error is not None and fit.new_error is not None:
            passed = fit.new_error <= fit.old_error + (_SCORE_TOLERANCE if validation else 0)
            text = f"is off pathologists' {kind} by {100 * fit.new_error:.1f} points against {100 * fit.old_error:.1f}"
            found.append(Check(passed, f"It {text}, on {fit.areas} held-out areas."))
            untested = [other for other in untested if other != kind]
    found += [_kept_calibration_check(untested, old, new)] if untested and validation else []
    return found or [Check(False, "There are too few labels and scores to test it on.")]


def _kept_calibration_check(kinds: list[str], old: Model, new: Model) -> Check:
    """A line that was fitted to the old model's counts holds only while the new one counts much the same."""
    labelled = new.examples[new.examples.complete] if new.examples.complete.any() else new.examples
    before, after = (int((model.classifier.calls(labelled.features) == MALIGNANT).sum()) for model in (old, new))
    shift = abs(after - before) / max(len(labelled), 1)
    text = f"It keeps the old calibration of {' and '.join(kinds)}, and counted purity moves {100 * shift:.1f} points"
    if shift <= _LARGEST_SHIFT:
        return Check(True, f"{text} on the labelled nuclei.")
    return Check(False, f"{text}, so that calibration may no longer fit. Train again with the scored images too.")


def _label_checks(validation: Validation, new: Model) -> list[Check]:
    if not validation.held_out_by:
        return [Check(False, "The labels lie in one spot, so none could be held out. Label other places too.")]
    everywhere, complete = validation.errors[ALL], validation.errors[COMPLETE]
    better = everywhere.new < everywhere.old
    overall = Check(better, f"It is {'better' if better else 'no better'} on held-out labels: {everywhere}.")
    by_region = _region_checks(validation, new)
    if complete.nuclei < _FEWEST_COMPLETE and by_region:
        return [overall, *by_region]
    if complete.nuclei < _FEWEST_COMPLETE:
        text = (
            f"Reviews and checked fields hold {complete.nuclei} of the {_FEWEST_COMPLETE} nuclei needed. "
            "Corrections alone favour any new model. Review some images, or correct a few fields and mark them checked."
        )
        return [overall, Check(False, text)]
    no_worse = complete.new <= complete.old
    return [
        overall,
        *by_region,
        Check(
            no_worse, f"It is {'no worse' if no_worse else 'worse'} on reviews and fully labelled fields: {complete}."
        ),
    ]


def _region_checks(validation: Validation, new: Model) -> list[Check]:
    """A region or a diagnosis labels all of its epithelium, and not only the errors, so it is a fair test."""
    errors = validation.errors
    has_tumour, has_tumour_free, has_fields = (
        errors[name].nuclei >= _FEWEST_COMPLETE for name in (TUMOUR, TUMOUR_FREE, COMPLETE)
    )
    # Tumour-free tissue alone will do for a model whose interval takes in the cancers that it may have unlearned.
    if has_tumour_free and (has_tumour or new.doubt[0] < new.doubt[1]):
        no_worse = errors[REGIONS].new <= errors[REGIONS].old
        text = f"It is {'no worse' if no_worse else 'worse'} on held-out {REGIONS}: {errors[REGIONS]}."
        return [
            Check(no_worse, text + " None of them is malignant, so it is untested on your cancers." * (not has_tumour))
        ]
    if (has_tumour or has_tumour_free) and not has_fields:
        given, wanted = ("malignant", "tumour-free") if has_tumour else ("tumour-free", "malignant")
        text = f"The {REGIONS} are all {given}, which cannot show that it tells the two apart. Add {wanted} ones."
        return [Check(False, text)]
    return []


def _reference_check(validation: Validation) -> Check:
    for name, errors in validation.reference.items():
        limit = _LARGEST_LOSS if name == REFERENCE else _LARGEST_LOSS_OF_A_LABEL
        if errors.nuclei >= _FEWEST_OF_A_LABEL and errors.new - errors.old > limit * errors.nuclei:
            part = "" if name == REFERENCE else f"{name} nuclei of the "
            return Check(False, f"It has collapsed on the {part}shipped reference sample: {errors}.")
    return Check(True, f"It holds up on the shipped reference sample: {validation.reference[REFERENCE]}.")


@dataclass(frozen=True)
class Training:
    """The new model, and all that its report shows."""

    model: Model
    old: Model
    checks: list[Check]
    validation: Validation | None
    alone: LoneValidation | None  # in its place, if the method is not the old model's
    method_report: MethodReport
    calibrations: dict[str, FittedLine]
    pairs: list[Pair]
    disputes: list[Dispute]
    notes: list[str]  # what was left out, and why
    failures: dict[str, str]  # images that could not be used

    @property
    def is_better(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reasons(self) -> str:
        """The checks that decided."""
        return " ".join(check.text for check in self.checks if check.passed == self.is_better)

    def summary(self, outcome: str) -> str:
        """For the log: `outcome`, which says what became of the model, then a line for each check and note."""
        held_out = self.validation.held_out_by if self.validation else ""
        method = [f"Labels were held out by {held_out}."] if held_out else []
        if self.alone and ALL in self.alone.errors:
            nuclei, wrong = self.alone.errors[ALL]
            method = [f"It makes {wrong:,} errors in {nuclei:,} labelled nuclei, held out by {self.alone.held_out_by}."]
        agreed = [
            f"{pair.first} and {pair.second} agree on {pair.agreed} of {pair.shared} nuclei." for pair in self.pairs
        ]
        return "\n".join([outcome, *(check.text for check in self.checks), *method, *agreed, *self.notes])
