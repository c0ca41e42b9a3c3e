"""What a training run produced."""

from dataclasses import dataclass

from .agreement import Dispute, Pair
from .calibration import Calibration
from .decision import Check
from .model import Model
from .validation import Validation


@dataclass(frozen=True)
class Training:
    model: Model
    old: Model
    checks: list[Check]
    validation: Validation | None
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
        agreed = [
            f"{pair.first} and {pair.second} agree on {pair.agreed} of {pair.shared} nuclei." for pair in self.pairs
        ]
        return "\n".join([outcome, *(check.text for check in self.checks), *method, *agreed, *self.notes])
