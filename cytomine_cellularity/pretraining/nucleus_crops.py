"""The crops that teach the nucleus network, with their targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from ..columns import Columns
from ..methods.network import CELL_PX
from ..methods.nuclei import RAYS
from .augment import View, from_another_lab
from .fields import FINE_RAYS, NO_CELL, Field

CROP_PX = 160
SHARES = {"nucls": 0.48, "brca_m2c": 0.37, "tnbc": 0.09, f"slides {NO_CELL}": 0.06}
_CENTRE_SIGMA_PX = 3.0
_CELL_CENTRES = np.arange(CELL_PX / 2, CROP_PX, CELL_PX, dtype=np.float32)
_INKED_SHARE = 0.03
_MOST_NUCLEI = 100_000  # in a field


@dataclass(frozen=True)
class Crops(Columns):
    # One row a crop.
    rgb: NDArray[np.uint8]
    centre_map: NDArray[np.float32]
    labelled: NDArray[np.bool_]  # where the centre map is known
    # One row a nucleus.
    crop: NDArray[np.int64]
    identity: NDArray[np.int64]  # the same in both views of a nucleus
    xy: NDArray[np.float32]
    allowed: NDArray[np.bool_]
    radii: NDArray[np.float32]
    radii_weight: NDArray[np.float32]


def draw_crops(fields: Sequence[Field], rng: np.random.Generator, plain_views: int = 0) -> Crops:
    """Two views of one place in each field. The first `plain_views` of them keep their own stain and focus."""
    crops = list[Crops]()
    for place, field in enumerate(fields):
        corner, opposite = field.labelled_box.reshape(2, 2)
        room = np.maximum((opposite - corner) / 2 - 0.35 * CROP_PX, 12)
        centre = (corner + opposite) / 2 + rng.uniform(-1, 1, 2) * room
        for number in range(2):
            view = View.random(centre + rng.uniform(-8, 8, 2), CROP_PX, 1, rng)
            crop = _crop(field, view, place, len(crops), rng)
            crops.append(
                crop if number < plain_views else replace(crop, rgb=from_another_lab(crop.rgb[0], 1, rng)[None])
            )
    return Crops.joined(crops)


def _crop(field: Field, view: View, place: int, index: int, rng: np.random.Generator) -> Crops:
    rgb, xy = view.pixels(field.rgb), view.positions(field.xy)
    reach = np.abs(xy - CROP_PX / 2).max(axis=1, initial=0)
    if rng.random() < _INKED_SHARE:
        rgb, ink = _inked(rgb, rng)
        reach[ink[*xy.astype(int).clip(0, CROP_PX - 1).T[::-1]]] = np.inf
    inside = np.flatnonzero(reach < CROP_PX / 2 - 1)
    rays = (view.turn + view.flip * np.arange(RAYS) * (FINE_RAYS // RAYS)) % FINE_RAYS
    return Crops(
        rgb=rgb[None],
        centre_map=_centre_map(xy[reach < CROP_PX / 2 + 3 * _CENTRE_SIGMA_PX])[None],
        labelled=view.shows(field.labelled_box, _CELL_CENTRES)[None],
        crop=np.full(len(inside), index),
        identity=place * _MOST_NUCLEI + inside,
        xy=xy[inside],
        allowed=field.allowed[inside],
        radii=(field.radii[inside][:, rays] / view.zoom).astype(np.float32),
        radii_weight=field.radii_weight[inside].astype(np.float32),
    )


def _centre_map(xy: NDArray[np.float32]) -> NDArray[np.float32]:
    across, down = ((xy[:, axis, None] - _CELL_CENTRES) ** 2 for axis in (0, 1))
    nearest_px2 = (down[:, :, None] + across[:, None, :]).min(axis=0, initial=(8 * _CENTRE_SIGMA_PX) ** 2)
    return np.asarray(np.exp(-nearest_px2 / (2 * _CENTRE_SIGMA_PX**2)), np.float32)


def _inked(rgb: NDArray[np.uint8], rng: np.random.Generator) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Paints a blot of violet ink, which has the colour of nuclei and so cannot be masked by colour."""

    def noise(cells: int) -> NDArray[np.float32]:
        coarse = rng.standard_normal((cells, cells), np.float32)
        return np.asarray(cv2.resize(coarse, (CROP_PX, CROP_PX), interpolation=cv2.INTER_CUBIC), np.float32)

    cover = np.clip((noise(3) + 0.15 * noise(20)) * 6, 0, 1)[..., None]
    density = np.array([rng.uniform(0.45, 0.9), 1, rng.uniform(0.15, 0.4)]) * rng.uniform(0.9, 2.5)
    thickness = np.exp(rng.uniform(0, 0.25) * noise(int(rng.integers(4, 40))))[..., None]
    return (rgb * (1 - cover) + 255 * np.exp(-density * thickness) * cover).astype(np.uint8), cover[..., 0] > 0.7
