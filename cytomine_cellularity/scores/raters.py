"""Compares a model's scores with each rater's, and raters with each other."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .statistics import GRADES, QUARTERS, Estimate, Values, binned, icc, kappa, prediction_probability, tau_b

FEWEST_PAIRS = 6  # with fewer, only the mean distance is given
AMPLE_PAIRS = 30  # with fewer, figures are marked as rough
NEAR_COMPLETE_RESPONSE = 0.2
MEAN_OF_RATERS = "Raters' mean"  # raters' own names are in lower case


@dataclass(frozen=True)
class RatedArea:
    """One kind of score of an image or a region, as fractions."""

    image: str
    region: str  # "" for the whole image
    model: float | None  # None where the model gives none, as for purity without nuclei
    raters: Mapping[str, float]
    patient: str = ""

    @property
    def raters_mean(self) -> float:
        return round(float(np.mean(list(self.raters.values()))), 9)  # so that equal means tie


@dataclass(frozen=True)
class Statistics:
    icc: Estimate | None
    pk: float | None
    tau_b: float | None
    kappa_grades: float | None
    kappa_quarters: float | None
    grades: list[list[int]]  # areas in each bin: the reference's in rows
    quarters: list[list[int]]
    below_20: int  # areas that the reference puts below 20%
    found_below_20: float | None  # the share of them that the other does too
    bias: float  # the other minus the reference
    limits: tuple[float, float]  # Bland and Altman's limits of agreement

    @classmethod
    def of(cls, reference: Values, other: Values) -> "Statistics":
        grades, quarters = binned(reference, other, GRADES), binned(reference, other, QUARTERS)
        low = reference < NEAR_COMPLETE_RESPONSE
        bias, reach = float(np.mean(other - reference)), 1.96 * float(np.std(other - reference, ddof=1))
        return cls(
            icc(np.column_stack([reference, other])),
            prediction_probability(reference, other),
            tau_b(reference, other),
            kappa(grades),
            kappa(quarters),
            grades.tolist(),
            quarters.tolist(),
            int(low.sum()),
            float(np.mean(other[low] < NEAR_COMPLETE_RESPONSE)) if low.any() else None,
            bias,
            (bias - reach, bias + reach),
        )


@dataclass(frozen=True)
class Comparison:
    reference: str  # a rater, or `MEAN_OF_RATERS`
    other: str | None  # another rater, or None for the model
    pairs: list[tuple[float, float]]  # the reference's score, then the other's
    mean_distance: float
    statistics: Statistics | None  # None with too few pairs


@dataclass(frozen=True)
class Agreement:
    kind: str  # "cellularity" or "purity"
    areas: int
    unanswered: int  # areas without a score from the model
    sources: int  # the patients that the areas come from; an image with none counts as its own
    comparisons: list[Comparison]


def compare_with_raters(kind: str, areas: Sequence[RatedArea]) -> Agreement:
    """Each comparison takes the areas that both sides scored. A blank is never a 0."""
    raters = sorted({rater for area in areas for rater in area.raters})
    columns: dict[str | None, list[float | None]] = {
        None: [area.model for area in areas],
        MEAN_OF_RATERS: [area.raters_mean for area in areas],
        **{rater: [area.raters.get(rater) for area in areas] for rater in raters},
    }
    references = [MEAN_OF_RATERS, *raters] if len(raters) > 1 else raters
    comparisons = []
    for reference, other in [*((name, None) for name in references), *itertools.combinations(raters, 2)]:
        both = zip(columns[reference], columns[other], strict=True)
        if pairs := [(first, second) for first, second in both if first is not None and second is not None]:
            firsts, seconds = np.array(pairs).T
            statistics = Statistics.of(firsts, seconds) if len(pairs) >= FEWEST_PAIRS else None
            comparisons.append(Comparison(reference, other, pairs, float(np.abs(seconds - firsts).mean()), statistics))
    sources = {area.patient or (area.image,) for area in areas}
    return Agreement(kind, len(areas), columns[None].count(None), len(sources), comparisons)
