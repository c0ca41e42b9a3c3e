"""Scores as the properties that people see on an image or region."""

from ..nuclei.classes import CLASSES
from ..scores.result import Scores

STATUS = "cellularity_status"
_PERCENTAGES = ("purity", "purity_area", "cellularity")
_COUNTS = ("nuclei", *CLASSES)
_AREAS = ("analysed_mm2", "excluded_mm2")


def score_properties(scores: Scores | None, model: str) -> dict[str, str | None]:
    """None removes a property: an undefined score must not leave an older one standing."""

    def text(name: str, factor: int, style: str) -> str | None:
        value = getattr(scores, name, None)
        return None if value is None else format(value * factor, style)

    return (
        {f"{name}_percent": text(name, 100, ".1f") for name in _PERCENTAGES}
        | {f"{name}_count": text(name, 1, "d") for name in _COUNTS}
        | {name: text(name, 1, ".4f") for name in _AREAS}
        | {"cellularity_model": model if scores else None}
    )
