"""The default method. One network finds nuclei, and a second judges the tissue around them. ONNX Runtime runs both."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from typing import Any

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray

from ...slides.slide import Box, Rgb
from ...slides.tiling import BLOCK_PX
from ..examples import Examples, Patients, Reference
from ..method import FindNuclei, Method, SlidePixels
from ..nuclei import RAYS, Nuclei, ray_directions
from . import tissue
from .classifier import LinearClassifier, fit_classifier
from .features import APPEARANCE, HEIGHT, IRREGULARITY, SIZE, STAIN, appearance

CELL_PX = 2  # the centre map has half the resolution of the image
_SMOOTHING = np.array([0.15, 0.7, 0.15], np.float32)
_NEIGHBOURHOOD = np.ones((5, 5), np.uint8)  # two centres are at least 3 µm apart
_LONGEST_SHIFT_PX = 3.0
_RADIUS_RANGE_PX = (1.5, 48.0)
_KEPT_HALO_PX = 56  # nuclei further out in the halo reach nothing in the core
_EDGE_MARGIN_PX = 1.0  # keeps a cut nucleus wide enough for a valid outline
_PERHAPS_EPITHELIAL = 0.1  # a nucleus that is less likely to be needs no look at its tissue


@dataclass(frozen=True)
class Network(Method):
    name = "network"
    features_version = 1
    classifier_type = LinearClassifier
    appearance_features, stain_features, confidence_feature = APPEARANCE, STAIN, HEIGHT

    trunk: bytes  # ONNX: pixels to a centre map and feature maps
    heads: bytes  # ONNX: maps and positions to shifts, radii, embeddings and, with a tissue network, p(epithelial)
    tissue_network: bytes = b""  # ONNX: windows to their epithelium and features; formats 1 and 2 have none

    @property
    def block_px(self) -> int:
        return tissue.WIDEST_SPACING_PX if self.tissue_network else BLOCK_PX

    @cached_property
    def tissue_features(self) -> tuple[str, ...]:
        """Their names. They are 0 for a nucleus that is plainly not epithelial."""
        return tissue.feature_names(self.sessions[2]) if self.tissue_network else ()

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        _, maps = self.maps(np.zeros((32, 32, 3), np.uint8))
        units = range(self.at(maps, np.zeros((1, 2), np.float32))[2].shape[1])
        return *(f"embedding {unit}" for unit in units), HEIGHT, SIZE, IRREGULARITY, *APPEARANCE, *self.tissue_features

    def for_slide(self, slide: SlidePixels) -> FindNuclei:
        return partial(self.find_nuclei, seams={})

    def fit(
        self, old: LinearClassifier, reference: Reference, examples: Examples, patients: Patients
    ) -> LinearClassifier:
        tissue_columns = self.columns(self.tissue_features)
        return fit_classifier(old.pretrained(), self.feature_names, tissue_columns, reference, examples)

    @cached_property
    def sessions(self) -> tuple[onnxruntime.InferenceSession, ...]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # tiles run side by side, which scales better
        options.log_severity_level = 4
        options.enable_mem_pattern = False  # tiles come in many sizes
        graphs = filter(None, (self.trunk, self.heads, self.tissue_network))
        return tuple(onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"]) for graph in graphs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travels to a cluster's worker without its sessions."""
        return type(self), astuple(self)

    def maps(self, rgb: Rgb) -> tuple[NDArray[np.float32], list[NDArray[Any]]]:
        """The centre map, and the feature maps."""
        # A trunk says by its input's name whether it takes planes, or rows as they are, four pixels at a time.
        name = self.sessions[0].get_inputs()[0].name
        pixels = np.array([cv2.split(rgb)]) if name == "rgb" else rgb.reshape(1, len(rgb), -1, 12)
        centre_map, *maps = self.sessions[0].run(None, {name: pixels})
        return centre_map, maps

    def at(self, maps: list[NDArray[Any]], xy: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """What `heads` gives at these positions."""
        return list(self.sessions[1].run(None, {"xy": xy} | {f"map{i}": level for i, level in enumerate(maps)}))

    def find_nuclei(self, rgb: Rgb, window: Box, slide_size: NDArray[np.float64], seams: tissue.Seams) -> Nuclei:
        """The nuclei in `rgb`, which shows `window` of a slide. What lies beyond `slide_size` is only context."""
        # A patch has too few nuclei for chance errors to average out, so it is seen in four turns.
        turns = 4 if self.tissue_network and slide_size.prod() <= tissue.PATCH_PX2 else 1
        views = [self.maps(np.ascontiguousarray(np.rot90(rgb, turn))) for turn in range(turns)]
        centre_map = _mean([np.rot90(seen, -turn) for turn, (seen, _) in enumerate(views)])
        # Blanked before the search, or a cut nucleus could lose to its own mirror image.
        on_slide = Box(0, 0, *np.ceil(slide_size / CELL_PX - 0.5).astype(int).tolist())
        cells = window.shrunk(CELL_PX)
        visible = on_slide.within(window.grown(_KEPT_HALO_PX - self.halo_px).shrunk(CELL_PX)).relative_to(cells).slices
        blanked = np.zeros_like(centre_map)
        blanked[visible] = centre_map[visible]
        xy, height = find_peaks(blanked, self.threshold)
        answers = [self.at(maps, _turned(xy, rgb, turn)) for turn, (_, maps) in enumerate(views)]
        shift, log_radii = answers[0][:2]
        embedding, *epithelial = map(_mean, zip(*(answer[2:] for answer in answers), strict=True))

        peak = xy.astype(np.float64) + window[:2]
        centre = peak + shift.clip(-_LONGEST_SHIFT_PX, _LONGEST_SHIFT_PX)
        centre = centre.clip(_EDGE_MARGIN_PX, slide_size - _EDGE_MARGIN_PX)
        radii = np.exp(log_radii).clip(*_RADIUS_RANGE_PX)
        shape = _mean([answer[1].mean(axis=1) for answer in answers]), log_radii.std(axis=1)
        around = np.zeros((len(xy), len(self.tissue_features)), np.float32)
        if self.tissue_network and (rows := epithelial[0] > _PERHAPS_EPITHELIAL).any():
            around[rows] = tissue.tissue_features(self.sessions[2], rgb, window, slide_size, peak[rows], seams)
        features = np.column_stack([embedding, height, *shape, appearance(rgb, centre - window[:2], radii), around])
        nuclei = Nuclei(peak, centre, _outlines(centre, radii, slide_size), features)
        return nuclei[~_repeats(centre, radii, height)]


def _mean(views: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
    """A slide's tile has one view, which is too large to copy for nothing."""
    return np.mean(views, axis=0) if len(views) > 1 else views[0]


def _turned(xy: NDArray[np.float32], rgb: Rgb, turns: int) -> NDArray[np.float32]:
    """Where these positions lie in `np.rot90(rgb, turns)`."""
    height, width = rgb.shape[:2]
    for _ in range(turns):
        xy, height, width = np.column_stack([xy[:, 1], width - xy[:, 0]]), width, height
    return xy


def find_peaks(centre_map: NDArray[np.float32], threshold: float) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The local maxima above `threshold`: their positions (x, y) in image pixels, and their heights."""
    smooth = cv2.sepFilter2D(centre_map, -1, _SMOOTHING, _SMOOTHING)
    cells = np.flatnonzero((smooth > threshold) & (smooth == cv2.dilate(smooth, _NEIGHBOURHOOD)))
    rows, columns = np.divmod(cells, smooth.shape[1])
    xy = (np.column_stack([columns, rows]) + 0.5) * CELL_PX
    return xy.astype(np.float32), smooth[rows, columns].astype(np.float32)


def _repeats(centre: NDArray[np.float64], radii: NDArray[np.float32], height: NDArray[np.float32]) -> NDArray[np.bool_]:
    """A large nucleus can raise two peaks. The lower is dropped where either's centre lies in the other's outline."""
    outer, inner = _near_pairs(centre, radii.max(axis=1))
    across, down = (centre[inner] - centre[outer]).T
    ray = np.rint(np.arctan2(down, across) / (2 * np.pi) * RAYS).astype(int) % RAYS
    inside = (outer != inner) & (np.hypot(across, down) < radii[outer, ray])
    # Between equal peaks the row decides, and rows run in the same order in every tile.
    rank = np.argsort(np.argsort(height, kind="stable"))
    return np.isin(np.arange(len(centre)), np.where(rank[outer] < rank[inner], outer, inner)[inside])


def _near_pairs(xy: NDArray[np.float64], reach: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each point with at least all those within its reach, found by sorting them into bands.

    SciPy's tree is nearly as fast, but takes 0.4 s to import. Shapely's takes five times as long, 4% of a tile's time.
    """
    band_px = 2 * _RADIUS_RANGE_PX[1]
    (x, y), stride = xy.T, np.abs(xy).max(initial=0) + 2 * band_px
    order = np.argsort(key := y // band_px * stride + x)
    upper, lower = (y - reach) // band_px, (y + reach) // band_px
    point = np.append(np.arange(len(x)), np.flatnonzero(lower > upper))
    middle = np.append(upper, lower[lower > upper]) * stride + x[point]
    start, end = np.searchsorted(key[order], [middle - reach[point], middle + reach[point]])
    counts = end - start
    return np.repeat(point, counts), order[np.arange(counts.sum()) + np.repeat(end - counts.cumsum(), counts)]


def _outlines(
    centre: NDArray[np.float64], radii: NDArray[np.float32], slide_size: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Rays stop at the slide's edge. An outline stays a star around its centre, so it cannot cross itself."""
    rays = radii[..., None] * ray_directions()
    cut = np.flatnonzero(np.minimum(centre, slide_size - centre).min(axis=1) < _RADIUS_RANGE_PX[1])
    room = np.where(rays[cut] > 0, (slide_size - centre[cut])[:, None], centre[cut, None])
    rays[cut] /= np.maximum(np.abs(rays[cut]) / room, 1).max(axis=2, keepdims=True)
    return np.asarray(centre[:, None] + rays)
