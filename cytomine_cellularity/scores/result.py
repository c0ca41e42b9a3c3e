"""What is reported of an image."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scores:
    """Of an image or a region. Shares are fractions, and None where they are undefined."""

    analysed_mm2: float
    excluded_mm2: float
    nuclei: int
    malignant: int
    benign: int | None  # a two-class model does not tell these three apart
    lymphocyte: int | None
    stromal: int | None
    purity: float | None
    purity_area: float | None
    cellularity: float | None
    purity_raw: float | None
    cellularity_raw: float | None

    @property
    def remark(self) -> str:
        """Why a score is blank."""
        if not self.analysed_mm2:
            return "Everything is excluded." if self.excluded_mm2 else "No H&E-stained tissue was found."
        return "" if self.nuclei else "No nuclei were found."

    def __str__(self) -> str:
        if not self.nuclei:
            return self.remark
        return (
            f"purity {self.purity:.1%}, cellularity {self.cellularity:.1%}, "
            f"{self.nuclei:,} nuclei in {self.analysed_mm2:.3g} mm²"
        )


@dataclass(frozen=True)
class Result:
    """With `scores` if the image was analysed, else with the reason in `failure`."""

    image: str
    model: str
    scores: Scores | None = None
    regions: list[tuple[str, Scores]] = field(default_factory=list)
    suggestions: list[list[float]] = field(default_factory=list)  # fields to label next: left, top, right, bottom
    failure: str = ""
    settings: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Result":
        scores = Scores(**stored["scores"]) if stored["scores"] else None
        regions = [(name, Scores(**values)) for name, values in stored["regions"]]
        return cls(
            stored["image"],
            stored["model"],
            scores,
            regions,
            stored["suggestions"],
            stored["failure"],
            stored["settings"],
        )
