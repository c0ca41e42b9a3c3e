"""Scores as the properties that people see on an image or region."""

from collections.abc import Mapping

from ..nuclei.classes import CLASSES
from ..scores.result import Result, Scores
from .metadata import Domain

STATUS, MODEL = "cellularity_status", "cellularity_model"
_PERCENTAGES = ("purity", "purity_low", "purity_high", "purity_area", "cellularity")
_COUNTS = ("nuclei", *CLASSES)
_AREAS = ("analysed_mm2", "excluded_mm2")


def show_scores(domain: Domain, scores: Scores | None, model: str, more: Mapping[str, str | None] = {}) -> None:
    """With no scores, ours are removed. The model's name marks the rest as ours, so it comes first and goes last."""
    listed, values = domain.properties(), _score_properties(scores)
    stored = {one["key"]: one["value"] for one in listed}
    if scores is not None:
        theirs = {} if MODEL in stored else {f"{key}.by_hand": stored[key] for key in values.keys() & stored.keys()}
        domain.set_properties(theirs, {MODEL: model}, {**values, **more}, listed=listed)
    elif MODEL in stored:
        domain.set_properties(values, {MODEL: None}, listed=listed)


def _score_properties(scores: Scores | None) -> dict[str, str | None]:
    """None removes a property: an undefined score must not leave an older one standing."""

    def text(name: str, factor: int, style: str) -> str | None:
        value = getattr(scores, name, None)
        return None if value is None else format(value * factor, style)

    return (
        {f"{name}_percent": text(name, 100, ".1f") for name in _PERCENTAGES}
        | {f"{name}_count": text(name, 1, "d") for name in _COUNTS}
        | {name: text(name, 1, ".4f") for name in _AREAS}
        | {
            "purity_verdict": getattr(scores, "verdict", None),
            "purity_flags": ", ".join(getattr(scores, "flags", ())) or None,
        }
    )


def proposal_properties(result: Result) -> dict[str, str | None]:
    """For the image, since a property on an outline would make that a person's work."""
    bed, text = result.bed, None
    if bed:
        in_situ = "assumed 0" if bed.in_situ_share is None else f"{bed.in_situ_share:.0%}"
        text = (
            f"{'drawn' if bed.drawn else 'proposed'}: {bed.diameters_mm[0]:.1f} × {bed.diameters_mm[1]:.1f} mm, "
            f"cellularity {bed.cellularity:.0%}, in situ share {in_situ}"
        )
    return {"cellularity_bed": text, "purity_dissection": result.dissection or None}
