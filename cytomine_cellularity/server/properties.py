"""Scores as the properties that people see on an image or region."""

import re
from collections import defaultdict
from collections.abc import Mapping

from ..nuclei.classes import CLASSES
from ..scores.entered import EITHER
from ..scores.result import Result, Scores
from ..scores.verdict import VERDICTS
from .metadata import Domain

STATUS, MODEL = "cellularity_status", "cellularity_model"
_PERCENTAGES = ("purity", "purity_low", "purity_high", "purity_area", "cellularity")
_COUNTS = ("nuclei", *CLASSES)
_AREAS = ("analysed_mm2", "excluded_mm2")
_VERDICT = "purity_verdict"
_WITH_VERDICT = (
    _VERDICT,
    "purity_flags",
    "purity_low_percent",
    "purity_high_percent",
    "purity_dissection",
    "cellularity_bed",
)


def show_scores(domain: Domain, scores: Scores | None, model: str, more: Mapping[str, str | None] = {}) -> None:
    """With no scores, ours are removed. The model's name marks the rest as ours, so it comes first and goes last."""
    listed, values = domain.properties(), _score_properties(scores)
    stored = {one["key"]: one["value"] for one in listed}
    if scores is not None:
        wanted = {**values, **more}
        # Version 0.1.0 wrote no verdict, nor the keys that came with it, so those may still be a person's.
        unclaimed = wanted.keys() if MODEL not in stored else () if stored.get(_VERDICT) in VERDICTS else _WITH_VERDICT
        theirs = {f"{key}.by_hand": stored[key] for key in unclaimed if key in stored and key in wanted}
        domain.set_properties(theirs, {MODEL: model}, {_VERDICT: wanted.pop(_VERDICT)}, wanted, listed=listed)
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
            _VERDICT: getattr(scores, "verdict", None),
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


def entered_values(domain: Domain) -> dict[str, str]:
    """Properties by key, where "Bed (mm)" is bed_mm. A key can be there twice, and then neither value is chosen."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    for one in domain.properties():
        key = one["key"].strip().casefold()
        values[key if key.startswith("score.") else re.sub(r"[\W_]+", "_", key).strip("_")].add(one["value"].strip())
    return {key: EITHER.join(sorted(texts)) for key, texts in values.items()}
