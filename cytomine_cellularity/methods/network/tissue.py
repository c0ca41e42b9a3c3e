"""The tissue network, which looks at the architecture around epithelium. Positions are in pixels of the grid.

It runs on windows that are centred on a lattice, and only on those next to epithelium. A nucleus takes a weighted
mean of its four nearest windows. The lattice belongs to the slide, so every tile gives a nucleus the same features.
"""

import hashlib

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from ...slides.slide import Box, Rgb, resized

WINDOW_PX, INPUT_PX = 192, 64  # 96 µm, seen at 1.5 µm a pixel
WIDEST_SPACING_PX = 256  # tiles must begin at multiples of this, so that their halo holds every window they need
BLANK_LEVEL = 115  # fills a window beyond the image, since a nest and its mirror image would pass for a gland
MALIGNANCY = "tissue malignancy"  # its log odds. The network's other outputs are for `train` to learn from.
PATCH_PX2, _FIELD_PX2 = 640**2, 2048**2  # 0.1 and 1 mm²
_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
_LEAST_EPITHELIUM, _PLAIN_EPITHELIUM = 0.02, 0.3
_AGREEING, _PLAINLY_MALIGNANT = 2.0, 1.0  # in log odds
_WINDOWS_AT_ONCE = 16
# What the network said of windows on tiles' edges. The key is a digest of the pixels, so no result depends on which
# tile came first.
Seams = dict[bytes, NDArray[np.float32]]


def feature_names(session: onnxruntime.InferenceSession) -> tuple[str, ...]:
    """Of the columns that `tissue_features` gives."""
    return MALIGNANCY, *(f"tissue {unit}" for unit in range(1, session.get_outputs()[1].shape[1]))


def tissue_features(
    session: onnxruntime.InferenceSession,
    rgb: Rgb,
    window: Box,
    slide_size: NDArray[np.float64],
    xy: NDArray[np.float64],
    seams: Seams,
) -> NDArray[np.float32]:
    """A row for each position in `rgb`, which shows `window`. One in the halo counts as on the edge of the core."""
    spacing = _spacing_px(slide_size)
    core = window.grown(-WINDOW_PX // 2)
    size = np.ceil(slide_size).astype(int)
    first, last = np.array(core[:2]), np.minimum(core[2:], size)
    xy = xy.clip(first, last - 0.5)
    start = (xy // spacing).astype(int) * spacing
    side = np.minimum(start + spacing, last) - start  # the lattice ends at the slide's edge
    corners = (start[:, None] + _CORNERS * side[:, None]) @ [1, 1j]  # as complex numbers, which sort quickly
    centres, which = np.unique(corners, return_inverse=True)
    centres = np.column_stack([centres.real, centres.imag]).astype(int)
    parity = -centres // spacing % 2
    on_seam = ((centres == first) | (centres == last)).any(axis=1)
    centres, on_slide = _inwards(centres, size), Box(0, 0, *size.tolist())
    answers = np.zeros((len(centres), 1 + len(feature_names(session))), np.float32)
    epithelium, features = answers[:, 0], answers[:, 1:]

    def look(rows: NDArray[np.intp]) -> None:
        for batch in (rows[at : at + _WINDOWS_AT_ONCE] for at in range(0, len(rows), _WINDOWS_AT_ONCE)):
            views = [_view(rgb, window, on_slide, centre) for centre in centres[batch].tolist()]
            # Neighbours are turned differently, so that their mean does not depend on how the slide lies.
            turned = np.array(list(map(np.rot90, views, parity[batch] @ [1, 2])))
            answers[batch] = _answers(session, turned, on_seam[batch], seams)

    # On a slide, two opposite windows that agree on their epithelium, or plainly see cancer, spare the other two.
    diagonal = (parity[:, 0] == parity[:, 1])[which]
    look(np.unique(pairs := which[diagonal].reshape(-1, 2)))
    settled = (epithelium[pairs].min(axis=1) > _PLAIN_EPITHELIUM) & (np.ptp(features[pairs, 0], axis=1) < _AGREEING)
    settled |= features[pairs, 0].min(axis=1) > _PLAINLY_MALIGNANT
    used = diagonal | ~settled[:, None] | (spacing < WIDEST_SPACING_PX)
    look(np.unique(which[used & ~diagonal]))

    # A window of plain stroma says nothing of the epithelium beside it.
    nearness = np.abs(1 - _CORNERS - ((xy - start) / side)[:, None]).prod(axis=2) + 1e-6
    weight = used * nearness * (epithelium[which] + _LEAST_EPITHELIUM)
    weight /= weight.sum(axis=1, keepdims=True)
    return np.asarray((weight[:, None].astype(np.float32) @ features[which])[:, 0])


def _answers(
    session: onnxruntime.InferenceSession, views: NDArray[np.uint8], on_seam: NDArray[np.bool_], seams: Seams
) -> list[NDArray[np.float32]]:
    """Each view's epithelium, then its features. The first of two tiles leaves those on their seam for the second."""
    keys = {row: hashlib.sha256(views[row].tobytes()).digest() for row in np.flatnonzero(on_seam).tolist()}
    known = {row: answer for row, key in keys.items() if (answer := seams.pop(key, None)) is not None}
    if new := [row for row in range(len(views)) if row not in known]:
        known |= zip(new, np.column_stack(session.run(None, {"rgb": views[new].astype(np.float32)})), strict=True)
        seams.update({keys[row]: known[row].copy() for row in new if row in keys})
    return [known[row] for row in range(len(views))]


def _inwards(centres: NDArray[np.int64], size: NDArray[np.int64]) -> NDArray[np.int64]:
    """A window at the slide's edge moves in to see more tissue, but not past where the last tile may begin."""
    last_tile = (size - 1) // WIDEST_SPACING_PX * WIDEST_SPACING_PX
    margin = np.minimum(WINDOW_PX // 2, size // 2)
    return np.asarray(centres.clip(margin, np.maximum(size - margin, last_tile)))


def _view(rgb: Rgb, window: Box, on_slide: Box, centre: list[int]) -> Rgb:
    box = Box(*centre, *centre).grown(WINDOW_PX // 2)
    seen, inside = rgb[box.relative_to(window).slices], box.within(on_slide)
    if inside != box:
        seen = np.full_like(seen, BLANK_LEVEL)
        seen[inside.relative_to(box).slices] = rgb[inside.relative_to(window).slices]
    return resized(seen, INPUT_PX, INPUT_PX)


def _spacing_px(slide_size: NDArray[np.float64]) -> int:
    """On a slide the windows' errors average out. A small image has few, so it gets them closer together."""
    area_px2 = slide_size.prod()
    return WIDEST_SPACING_PX // (4 if area_px2 <= PATCH_PX2 else 2 if area_px2 <= _FIELD_PX2 else 1)
