"""Peikari et al., Cytometry A 2017: its segmentation and 125 features. docs/methods.md lists where it is silent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray
from skimage.filters import threshold_multiotsu

from ..slides.slide import Box, Rgb
from . import texture
from .classes import REJECTED
from .colour import Standardisation, Stretch, pooled, stained_part
from .neighbourhood import DIAMETERS_UM, VOTER_REACH_PX, by_neighbours, surroundings
from .published import AXIS_RATIO_FEATURE, Called, FindNuclei, Published
from .segments import REACH_PX, Shapes, blurred, marker_threshold, nuclei_from, on_slide, renumbered, shapes_of, split
from .table import Nuclei

STROMAL_AXIS_RATIO = 3.0
_SMOOTHING_PX = 1.5
_CLASSES = 4  # the darker two are nuclear
_SHARE_OF_HIGH_PEAKS = 0.3
_GREY_LEVELS, _GREY_RANGE = 8, (-3.0, 1.0)  # in standard deviations of the slide's tissue
_LEAST_GREY_SPREAD = 10.0


@dataclass(frozen=True)
class SlideColours:
    standardise: Standardisation
    stretch: Stretch
    least_stain: float  # of a nuclear pixel
    threshold: float  # of a marker
    grey_mean: float
    grey_spread: float

    @classmethod
    def of(cls, sample: Sequence[Rgb], lowest_marker: float) -> "SlideColours":
        patches, masks = stained_part(sample)
        standardise = Standardisation.of(patches, masks)
        patches = [standardise(patch) for patch in patches]
        stretch = Stretch.of(pooled(patches, masks))
        stains = [_stain(stretch(patch)) for patch in patches]
        counts, edges = np.histogram(pooled(stains, masks), 64)
        least = np.inf  # a picture in one flat colour has no classes, and no nuclei
        if np.count_nonzero(counts) >= _CLASSES:
            least = threshold_multiotsu(classes=_CLASSES, hist=(counts, edges[1:]))[1]  # type: ignore[no-untyped-call]
        grey = pooled([cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY) for patch in patches], masks)
        threshold = marker_threshold(stains, lowest_marker, _SHARE_OF_HIGH_PEAKS)
        return cls(standardise, stretch, float(least), threshold, grey.mean(), max(grey.std(), _LEAST_GREY_SPREAD))


@dataclass(frozen=True)
class Peikari(Published):
    name = "peikari"
    features_version = 1
    feature_names = (
        "axis ratio",  # only for the stromal rule; the rest are the paper's 125
        *(f"{of} {what} nearby" for of in ("mean", "SD of") for what in ("area", "perimeter", "eccentricity")),
        "shape factor",
        *(f"nuclei in a circle of {diameter:.0f} µm" for diameter in DIAMETERS_UM),
        *(f"{of} of the counts in circles" for of in ("mean", "SD")),
        *(f"{name} at {angle}°" for angle in texture.OFFSETS for name in texture.HARALICK),
        *(f"binary pattern {code}" for code in range(texture.PATTERNS)),
        *(f"{name} of grey" for name in texture.INTENSITY),
    )
    halo_px = 224  # the voters on a nucleus, the circles around them, and the nuclei on those
    threshold: float = 8.0

    def for_slide(self, sample: Sequence[Rgb]) -> FindNuclei:
        return partial(self._find_nuclei, SlideColours.of(sample, self.threshold))

    def corrected(self, nuclei: Nuclei, called: Called) -> Called:
        voting = (nuclei.features[:, AXIS_RATIO_FEATURE] < STROMAL_AXIS_RATIO) & (called[0] != REJECTED)
        return by_neighbours(nuclei.centre, voting, called)

    def _find_nuclei(self, colours: SlideColours, rgb: Rgb, window: Box, slide_size: NDArray[np.float64]) -> Nuclei:
        rgb, box = on_slide(rgb, window, slide_size)
        rgb = colours.standardise(rgb)
        stain = _stain(colours.stretch(rgb))
        labels = split(stain > colours.least_stain, stain, colours.threshold)
        shapes = shapes_of(labels)
        # Those further out in the halo are only there to be counted.
        wanted = window.grown(VOTER_REACH_PX + REACH_PX - self.halo_px).relative_to(box)
        kept = np.asarray(((shapes.centre >= wanted[:2]) & (shapes.centre < wanted[2:])).all(axis=1))
        features = [_of_shapes(shapes, box)[kept], _of_pixels(rgb, renumbered(labels, kept), colours)]
        return nuclei_from(shapes[kept], np.hstack(features), box)


def _stain(stretched: Rgb) -> NDArray[np.float32]:
    """After the stretch, haematoxylin is what is dark and not red: low in both L and a."""
    lightness, redness, _ = cv2.split(cv2.cvtColor(stretched, cv2.COLOR_RGB2LAB))
    return -blurred(lightness.astype(np.float32) + redness, _SMOOTHING_PX)


def _of_shapes(shapes: Shapes, box: Box) -> NDArray[np.float64]:
    measures = np.column_stack([shapes.area, shapes.perimeter, shapes.eccentricity])
    means, spreads, counts = surroundings(shapes.centre, measures, (box.width, box.height))
    return np.column_stack(
        [shapes.axis_ratio, means, spreads, shapes.shape_factor, counts, counts.mean(axis=1), counts.std(axis=1)]
    )


def _of_pixels(rgb: Rgb, labels: NDArray[np.int32], colours: SlideColours) -> NDArray[np.float64]:
    grey = np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), np.uint8)
    normalised = (np.arange(256) - colours.grey_mean) / colours.grey_spread
    levels = np.digitize(normalised, np.linspace(*_GREY_RANGE, _GREY_LEVELS + 1)[1:-1]).astype(np.uint8).take(grey)
    haralick = texture.haralick(texture.cooccurrence_inside(levels, _GREY_LEVELS, labels))
    intensity = texture.intensity(grey, labels)
    intensity[:, :3] -= colours.grey_mean  # the mean, mode and median
    intensity[:, :4] /= colours.grey_spread  # and the SD
    return np.hstack([*haralick.swapaxes(0, 1), texture.binary_patterns(grey, labels), intensity])
