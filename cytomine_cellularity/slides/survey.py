"""What a slide's overview shows: tissue, and the artefacts that colour gives away."""

import cv2
import numpy as np
from shapely import Geometry

from .artefacts import marked_cells
from .masks import Mask, outline_of, pieces_holding
from .slide import UNSCANNED, Box, PixelSize, Rgb, resized
from .tissue import tissue_cells

CELL_UM = 8.0  # in cells of this size, single nuclei no longer stand out
_FRINGE_UM = 64.0  # the pale edge of a pen stroke passes for stain
_HIDDEN_UM = 250.0  # ink this near to tissue is taken to hide some


def survey(overview: Rgb, slide_box: Box, mpp: PixelSize) -> tuple[Geometry, dict[str, Geometry]]:
    """The tissue, and the artefacts that are present by kind, in full-resolution pixels."""
    size_um = np.multiply(slide_box[2:], mpp)
    count = np.clip((size_um / CELL_UM).round(), 1, overview.shape[1::-1]).astype(int)
    rgb, cell_um = resized(overview, *count.tolist()), float(np.sqrt(np.prod(size_um / count)))
    marks = marked_cells(rgb, cell_um)
    if (ink := marks.get("ink")) is None:
        tissue = tissue_cells(rgb, cell_um)
    else:
        stained = tissue_cells(np.where(ink[..., None], np.array(UNSCANNED, np.uint8), rgb), cell_um) & ~ink
        tissue = pieces_holding(stained, stained & ~_near(ink, _FRINGE_UM / cell_um))
        marks["ink"] = ink = ink | (stained & ~tissue)
        tissue |= ink & _near(tissue, _HIDDEN_UM / cell_um)

    def shape(mask: Mask) -> Geometry:
        return outline_of(mask, lambda xy: xy * slide_box[2:] / count)

    return shape(tissue), {kind: shape(mask) for kind, mask in marks.items()}


def _near(mask: Mask, cells: float) -> Mask:
    return np.asarray(cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 5) <= cells)
