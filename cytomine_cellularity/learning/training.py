"""What a training run produced."""

from dataclasses import dataclass

from .agreement import Dispute, Pair
from .calibration import Calibration
from .decision import Check
from .findings import Findings
from .model import Model
from .validation import ALL, LoneValidation, Validation


@dataclass(frozen=True)
class Training:
    model: Model
    old: Model
    checks: list[Check]
    validation: Validation | None
    alone: LoneValidation | None  # in its place, if the method is not the old model's
    findings: Findings | None  # of a published method
    calibrations: dict[str, Calibration]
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
        held_out = self.validation.held_out_by if self.validation else ""
        method = [f"Labels were held out by {held_out}."] if held_out else []
        if self.alone and ALL in self.alone.errors:
            nuclei, wrong = self.alone.errors[ALL]
            method = [f"It makes {wrong:,} errors in {nuclei:,} labelled nuclei, held out by {self.alone.held_out_by}."]
        agreed = [
            f"{pair.first} and {pair.second} agree on {pair.agreed} of {pair.shared} nuclei." for pair in self.pairs
        ]
        return "\n".join([outcome, *(check.text for check in self.checks), *method, *agreed, *self.notes])
