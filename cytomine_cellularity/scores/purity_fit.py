"""Azimi's comparison of purity with pathologists' scores (ISBI 2017): TP = 1 / (1 + alpha × gamma)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special, stats

from .raters import FEWEST_PAIRS
from .statistics import Estimate, Values

_WIDEST_LOG_ALPHA = 7.0  # a thousandfold: beyond it the model's purities are all 0, or all 1


@dataclass(frozen=True)
class PurityFit:
    points: list[tuple[float, float, float]]  # the raters' purity, and the model's by count and by area
    alpha: Estimate | None
    alpha_by_area: Estimate | None
    beta: float | None  # the median


def gamma(purity: float | None) -> float | None:
    """Other nuclei for each malignant one."""
    return (1 - purity) / purity if purity else None


def beta(by_count: float | None, by_area: float | None) -> float | None:
    """The mean area of other nuclei over that of malignant ones."""
    counts, areas = gamma(by_count), gamma(by_area)
    return areas / counts if counts and areas else None


def fit_purity(points: Sequence[tuple[float, float, float]]) -> PurityFit:
    """A score of 0 or 1 is left out, since the curve meets it whatever alpha is."""
    points = [point for point in points if 0 < point[0] < 1]
    scored, by_count, by_area = np.reshape(points, (-1, 3)).T
    betas = [found for _, *counted in points if (found := beta(*counted))]
    return PurityFit(
        points, _alpha(scored, by_count), _alpha(scored, by_area), float(np.median(betas)) if betas else None
    )


def _alpha(scored: Values, counted: Values) -> Estimate | None:
    """Least squares. The bounds are those of its logarithm, so that they stay positive."""
    if len(scored) < FEWEST_PAIRS:
        return None

    def curve(log_alpha: float) -> Values:
        return np.asarray(special.expit(special.logit(scored) - log_alpha))

    best = optimize.minimize_scalar(
        lambda log_alpha: ((curve(log_alpha) - counted) ** 2).sum(),
        bounds=(-2 * _WIDEST_LOG_ALPHA, 2 * _WIDEST_LOG_ALPHA),
    )
    if abs(best.x) > _WIDEST_LOG_ALPHA:
        return None
    slopes, freedom = curve(best.x) * (1 - curve(best.x)), len(scored) - 1
    reach = stats.t.ppf(0.975, freedom) * np.sqrt(best.fun / freedom / (slopes**2).sum())
    return Estimate(*np.exp(best.x + np.array([0, -reach, reach] if reach < _WIDEST_LOG_ALPHA else [0])).tolist())
