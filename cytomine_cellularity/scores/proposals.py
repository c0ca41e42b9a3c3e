"""The outlines that the program proposes on a slide, with what each holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import shapely
from shapely import Geometry

from ..slides.regions import polygons_of
from ..slides.slide import PixelSize
from .bed import Bed, diameters_mm, in_situ_share, propose_bed
from .contours import cellularity_contours
from .density import Density
from .dissection import NARROWEST_UM, Dissector
from .result import Outline, Scores
from .verdict import Criteria

_SMALLEST_MAP_UM = 250.0
_MOST_VERTICES = 190  # Cytomine simplifies an annotation of over 200, which would look like a person's edit
_GRID_PX = 1.0
_SCRAPED = "dissect here", "tumour hot spot"


@dataclass(frozen=True)
class Proposer:
    density: Density
    mpp: PixelSize
    corrected: Callable[[str, float], float]  # from a counted "purity" or "cellularity"

    def dissection(self, criteria: Criteria) -> tuple[list[Outline], str]:
        """The outline to dissect and the hot spots, and a sentence on the former."""
        if self.density.size_um.min() < NARROWEST_UM:
            return [], "None: the image is narrower than 1 mm."
        dissector, wanted = Dissector(self.density), criteria.wanted_purity
        parts = dissector.outline(wanted, criteria.fewest_malignant, partial(self.corrected, "purity"))
        outlines = [self._outline("dissect here", part) for part in parts]
        text = f"None reaches {wanted:.0%} purity with {criteria.fewest_malignant:,} tumour nuclei."
        if parts:
            whole = self._outline("dissect here", shapely.MultiPolygon(parts))
            text = (
                f"{len(parts)} region{'s' * (len(parts) > 1)} of {whole.area_mm2:.1f} mm² with {whole.malignant:,} "
                f"tumour nuclei, at {whole.purity:.0%} purity ({wanted:.0%} wanted)."
            )
        spots = dissector.hot_spots(criteria.fewest_malignant)
        return outlines + [self._outline("tumour hot spot", spot) for spot in spots], text

    def contours(self) -> list[Outline]:
        if self.density.size_um.min() < _SMALLEST_MAP_UM:
            return []
        return [self._outline(kind, band) for kind, band in cellularity_contours(self.density)]

    def bed(
        self, drawn: tuple[Geometry, Scores] | None, in_situ: Geometry, bounded: bool
    ) -> tuple[list[Outline], Bed | None]:
        """`drawn` is a person's bed with its scores. Without one, a bed is proposed. Shapes are in pixels."""
        in_situ = self._in_um(in_situ)
        if drawn:
            shape, outlines = self._in_um(drawn[0]), []
            cellularity, area_mm2 = drawn[1].cellularity, drawn[1].analysed_mm2
        elif self.density.size_um.min() < _SMALLEST_MAP_UM or (shape := propose_bed(self.density)).is_empty:
            return [], None
        else:
            outlines = [self._outline("proposed bed", shape)]
            cellularity, area_mm2 = outlines[0].cellularity, self.density.inside(shape).analysed_um2 / 1e6
        share = in_situ_share(self.density, shape, in_situ)
        return outlines, Bed(
            bool(drawn), diameters_mm(shape), cellularity or 0.0, share, area_mm2, bounded and not drawn
        )

    def _in_um(self, shape: Geometry) -> Geometry:
        return shapely.transform(shape, lambda xy: xy * self.mpp)

    def _outline(self, kind: str, shape_um: Geometry) -> Outline:
        content = self.density.inside(shape_um)
        shares = {
            "purity": content.scraped_purity if kind in _SCRAPED else content.purity,
            "cellularity": content.cellularity,
        }
        purity, cellularity = (value and self.corrected(name, value) for name, value in shares.items())
        frame = shapely.box(0, 0, *np.rint(self.density.size_um / self.mpp))
        shape = _plain(shapely.transform(shape_um, lambda xy: xy / self.mpp).intersection(frame))
        return Outline(kind, shape.wkt, shape_um.area / 1e6, content.malignant, purity, cellularity)


def _plain(shape: Geometry) -> Geometry:
    """One valid polygon on whole pixels with few vertices, which a server stores as it is."""
    tolerance_px = 2 * _GRID_PX
    while True:
        parts = shapely.get_parts(polygons_of(shapely.set_precision(shape.simplify(tolerance_px), _GRID_PX)))
        largest = max(parts, key=lambda part: part.area)
        if shapely.get_num_coordinates(largest) <= _MOST_VERTICES:
            return largest
        tolerance_px *= 1.5
        # Each hole keeps four vertices whatever the tolerance.
        holes = [hole for hole in largest.interiors if shapely.Polygon(hole).area > tolerance_px**2]
        shape = shapely.Polygon(largest.exterior, holes)
