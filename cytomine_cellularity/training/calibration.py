"""Fits a straight line from counted scores to pathologists' scores (Peikari et al., Cytometry A 2017)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..analysis.verdict import counting_variance
from ..methods.examples import Patients, make_folds
from ..model import UNMEASURED_ERROR, calibrated

FEWEST_SCORED = 6
_LEAST_SPREAD = 0.1  # of the counted scores: a line through a narrower cloud says nothing about the rest


@dataclass(frozen=True)
class ScoredArea:
    """An image or region that pathologists scored, and what two models count there. All three are fractions."""

    image: str
    xy_um: tuple[float, float]
    score: float  # the raters' mean
    old_raw: float
    new_raw: float


@dataclass(frozen=True)
class FittedLine:
    """From counted to pathologists' scores of one kind, and how well it did."""

    areas: int
    line: list[float] | None = None  # slope and intercept for the new model
    held_out_by: str = ""  # "" if there were too few areas to try
    # Mean absolute errors on held-out areas.
    old_error: float | None = None
    raw_error: float | None = None
    new_error: float | None = None


def calibrate(areas: Sequence[ScoredArea], old_line: list[float] | None, patients: Patients) -> FittedLine:
    """Of no line, the old model's line and a new one, picks the closest to the scores. Too few scores keep the old.

    A line that comes from these very scores is judged on each fold after a fit to the others.
    """
    image, xy_um = np.array([area.image for area in areas]), np.array([area.xy_um for area in areas])
    folds = make_folds(image, xy_um, patients)
    if len(areas) < FEWEST_SCORED or folds.count < 2:
        return FittedLine(len(areas), old_line)
    fold_of_area = folds.of(image, xy_um)
    score, old_raw, new_raw = np.array([(area.score, area.old_raw, area.new_raw) for area in areas]).T

    def error(raw: NDArray[np.float64], lines: Sequence[list[float] | None]) -> float:
        return float(np.abs(list(map(calibrated, raw, lines)) - score).mean())

    def held_out_error(raw: NDArray[np.float64]) -> float:
        lines = [_line(raw[fold_of_area != fold], score[fold_of_area != fold]) for fold in range(folds.count)]
        return error(raw, [lines[fold] for fold in fold_of_area])

    raw_error = error(new_raw, [None] * len(areas))
    choices = [(raw_error, None), (held_out_error(new_raw), _line(new_raw, score))]
    if old_line and old_line == _line(old_raw, score):
        old_error = held_out_error(old_raw)
    else:
        old_error = error(old_raw, [old_line] * len(areas))
        choices.append((error(new_raw, [old_line] * len(areas)), old_line))
    new_error, line = min(choices, key=lambda choice: choice[0])
    return FittedLine(len(areas), line, folds.by, old_error, raw_error, new_error if line else raw_error)


def fit_purity_bias(patients: NDArray[np.float64]) -> tuple[list[float] | None, float]:
    """The line that corrects purity's bias, and the error that is left. A row is (counted, true, nuclei), held out.

    The line starts at 0, or benign tissue would gain tumour. Like any calibration, it is kept only if it helps each
    patient when fitted to the others. The error is without the counting noise that an interval adds for itself.
    """
    if len(patients) < FEWEST_SCORED:
        return None, UNMEASURED_ERROR
    raw, truth, nuclei = patients.T
    left = np.minimum(1, raw * (truth.sum() - truth) / (raw.sum() - raw)) - truth
    with_line, without = np.mean(left**2), np.mean((raw - truth) ** 2)
    variance = min(with_line, without) - np.mean(list(map(counting_variance, raw, nuclei)))
    line = [round(float(truth.sum() / raw.sum()), 4), 0.0] if with_line < without else None
    return line, round(math.sqrt(max(variance, 0)), 4)


def _line(raw: NDArray[np.float64], score: NDArray[np.float64]) -> list[float] | None:
    if np.ptp(raw) < _LEAST_SPREAD:
        return None
    slope, intercept = np.polyfit(raw, score, 1)
    return [round(float(slope), 4), round(float(intercept), 4)] if slope > 0 else None
