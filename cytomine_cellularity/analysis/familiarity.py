"""Whether tissue is like that which a model learned from, in its stain, its focus and the size of its nuclei."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..model import Model
from .verdict import FADED, NOT_HE, PIXEL_SIZE, SOFT_FOCUS, UNFAMILIAR

FEWEST_NUCLEI, _FEWEST_TO_LEARN_FROM = 30, 10
_USUAL_AREA_UM2 = 34.0
_SOFTER_IF_ENLARGED = 0.75  # a picture that is taken at twice its size loses at least this much sharpness
_COLOURS = 5  # the columns that `_colours` gives
_IS_SPREAD = np.repeat([0.0, 1, 0, 1], 3)  # for each of a method's `stain_features`, whether it is an SD

# These lie just outside the H&E of the training sets, and hold for any network.
_LEAST_EOSIN, _LEAST_EOSIN_TO_CONTRAST = 0.1, 0.19
_MOST_FOREIGN_SHARE = 0.07
_BROWN, _BLUE = 0.02, 0.15  # by how much the density of blue, or of red, must pass that of green


@dataclass(frozen=True)
class QualityCheck:
    """Reduces each nucleus to a few numbers, whose means over any area decide that area's flags."""

    scale_probe: NDArray[np.float32]  # see `Model.scale_probe`
    columns: list[int]  # of the method's confidence in a nucleus, then of its stain
    whitening: NDArray[np.float64] | None = None  # of the stain, so that patients differ by about 1 in each direction
    familiar: NDArray[np.float64] | None = None  # the mean `_looks` of each known patient and labelled image

    @classmethod
    def of(cls, model: Model) -> "QualityCheck":
        method, probe = model.method, np.array(model.scale_probe, np.float32)
        if not method.stain_features:
            return cls(probe, [])
        columns = method.columns([method.confidence_feature, *method.stain_features])
        reference, taught = (part.features[:, columns].astype(float) for part in (model.reference, model.examples))
        stains = _means(reference[:, 1:], model.reference.patient)
        spread = np.cov(stains.T)
        spread += 0.003 * np.diag(spread).mean() * np.eye(len(spread))  # the channels nearly repeat each other
        # A dimmer lamp, more or less of the same stain, and sharpening: a network can learn to ignore all three.
        harmless = np.vstack([1 - _IS_SPREAD, stains.mean(axis=0), np.diag(_IS_SPREAD)])
        spread += model.limits["exposure_slack"] * harmless.T @ harmless
        whitening = np.linalg.cholesky(np.linalg.inv(spread))
        patients = _means(_looks(reference, whitening), model.reference.patient)
        sound = [not _stain_fault(patient, model.limits) for patient in patients]
        images = _means(_looks(taught, whitening), model.examples.image)
        return cls(probe, columns, whitening, np.vstack([patients[sound], images]))

    def quality(
        self, features: NDArray[np.float32], area_um2: NDArray[np.float64], sharpness: NDArray[np.float32]
    ) -> NDArray[np.float16]:
        """A row a nucleus: log sharpness, how far it looks too small and too large, and any columns of `familiar`."""
        if (probe := self.scale_probe.T).ndim == 2:
            size = 0.5 + np.tanh(np.maximum(features @ probe[:-3] + probe[-3], 0) @ probe[-2:].T / 2) / 2
        elif probe.size:
            size = features @ probe[:-1] + probe[-1]
        else:  # area alone, which takes more large cancer cells for a wrong scale
            size = np.log(area_um2.clip(1e-3) / _USUAL_AREA_UM2) / np.log(4)
        columns = [np.log(sharpness.clip(1e-3)), size if size.ndim == 2 else np.column_stack([-size, size])]
        if self.whitening is not None:
            columns.append(_looks(features[:, self.columns], self.whitening))
        return np.column_stack(columns).astype(np.float16)


def flags_of(
    quality: NDArray[np.float16], familiar: NDArray[np.float64] | None, limits: Mapping[str, float]
) -> list[str]:
    """For the nuclei of one area, as `QualityCheck` describes them, by a model's `limits`. Too few raise no flag.

    One fault upsets the other checks too, so a flag is left out where another explains it.
    """
    if len(quality) < FEWEST_NUCLEI:
        return []
    mean = quality.mean(axis=0, dtype=float)
    (log_sharpness, small, large), looks = mean[:3], mean[3:]
    is_small, is_large = small > limits["small_nuclei"], large > limits["large_nuclei"]
    flags = []
    if familiar is not None and (fault := _stain_fault(looks, limits)):
        # A lab may teach a stain of its own, such as H&E with saffron.
        taught = familiar[[_stain_fault(known, limits) == fault for known in familiar]]
        if _stain_distance(looks, taught) > limits["stain_distance"]:
            flags.append(fault)
    if np.exp(log_sharpness) < limits["sharpness"] * (_SOFTER_IF_ENLARGED if is_large else 1):
        flags.append(SOFT_FOCUS)
    if flags:
        return flags
    if is_small or is_large:
        return [PIXEL_SIZE]
    return [UNFAMILIAR] if familiar is not None and _is_unfamiliar(looks, familiar, limits) else []


def _looks(features: NDArray[Any], whitening: NDArray[np.float64]) -> NDArray[np.float64]:
    """From the confidence and stain of each nucleus: its confidence, its `_colours`, and its whitened stain."""
    return np.column_stack([features[:, 0], _colours(features[:, 1:]), features[:, 1:] @ whitening])


def _colours(stain: NDArray[Any]) -> NDArray[np.float64]:
    """For each nucleus: stain strength, haematoxylin, eosin, and whether it lies in brown or in blue.

    All are differences of optical densities, so the brightness of the lamp cancels.
    """
    inside, around = stain[:, :3], stain[:, 6:9]
    contrast, (red, green, blue) = inside - around, around.T
    strength = contrast.mean(axis=1) + 2 * green - red - blue
    eosin = green - red + (green - blue) / 2
    # Haematoxylin and eosin both absorb green most. DAB and yellow dyes absorb blue more, and blue dyes red.
    brown = np.maximum(blue - green, inside[:, 2] - inside[:, 1]) > _BROWN
    return np.column_stack([strength, contrast[:, 0], eosin, brown, red - green > _BLUE])


def _stain_fault(looks: NDArray[np.float64], limits: Mapping[str, float]) -> str:
    """`NOT_HE`, `FADED` or "". Fading takes both stains, while an immunostain has plain nuclei and no eosin."""
    strength, haematoxylin, eosin, brown, blue = looks[1 : 1 + _COLOURS]
    if max(brown, blue) > _MOST_FOREIGN_SHARE or eosin < min(_LEAST_EOSIN, _LEAST_EOSIN_TO_CONTRAST * haematoxylin):
        return NOT_HE
    return FADED if strength < limits["stain_strength"] else ""


def _is_unfamiliar(looks: NDArray[np.float64], familiar: NDArray[np.float64], limits: Mapping[str, float]) -> bool:
    """Its stain is far from every patient and labelled image that the model knows, or its nuclei are less plain."""
    is_faint = looks[0] < familiar[:, 0].min() - limits["confidence_slack"]
    return bool(is_faint or _stain_distance(looks, familiar) > limits["stain_distance"])


def _stain_distance(looks: NDArray[np.float64], known: NDArray[np.float64]) -> float:
    """To the nearest of `known`; infinite if there is none."""
    return float(np.sqrt(((known - looks)[:, 1 + _COLOURS :] ** 2).mean(axis=1).min(initial=np.inf)))


def _means(features: NDArray[np.float64], source: NDArray[np.str_]) -> NDArray[np.float64]:
    _, group, counts = np.unique(source, return_inverse=True, return_counts=True)
    sums = np.array([np.bincount(group, column, len(counts)) for column in features.T])
    return np.asarray((sums / counts).T[counts >= _FEWEST_TO_LEARN_FROM])
