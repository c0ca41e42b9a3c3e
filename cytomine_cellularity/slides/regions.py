"""What people drew, and the part of a slide that it leaves to analyse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import shapely
from shapely import Geometry

from ..errors import CellularityError
from .slide import Box


@dataclass(frozen=True)
class Region:
    name: str
    kind: str  # "roi", "exclude" or "checked"
    shape: Geometry
    meaning: str = ""  # "tumour bed" and "in situ" say more of a region to analyse


@dataclass(frozen=True)
class Area:
    """Something that gets scores: one region, or the image as a whole."""

    analysed: Geometry
    excluded_px2: float


@dataclass(frozen=True)
class Scope:
    whole: Area
    regions: list[tuple[str, Area]]
    searched: Geometry  # where nuclei are looked for: the analysed tissue, without the glass that a region may hold


def polygons_of(shape: Geometry) -> Geometry:
    """Without the points and lines that clipping leaves where shapes only touch."""
    parts = shapely.get_parts(shapely.get_parts(shape))
    return shapely.MultiPolygon([part for part in parts if isinstance(part, shapely.Polygon) and not part.is_empty])


def clip_regions(regions: Sequence[Region], slide_box: Box) -> list[Region]:
    """Repair outlines that cross themselves, and cut off what lies beyond the slide."""
    clipped = []
    for region in regions:
        shape = polygons_of(shapely.make_valid(region.shape, method="structure", keep_collapsed=False))
        if shape.is_empty:
            raise CellularityError(f"Region {region.name} encloses no area. Draw it as a closed outline.")
        shape = polygons_of(shape.intersection(shapely.box(*slide_box)))
        if shape.is_empty and region.kind == "roi":
            raise CellularityError(
                f"Region {region.name} lies outside the image, which is {slide_box.width} × {slide_box.height} pixels. "
                "Regions are in full-resolution pixels."
            )
        clipped.append(replace(region, shape=shape))
    return clipped


def scope_of(regions: Sequence[Region], tissue: Geometry) -> Scope:
    """A drawn region counts whole, minus exclusions. With none, the tissue does. Overlaps count once in the whole."""
    excluded = shapely.union_all([region.shape for region in regions if region.kind == "exclude"])
    drawn = [region for region in regions if region.kind == "roi"]

    def area(shape: Geometry) -> Area:
        analysed = polygons_of(shape.difference(excluded))
        return Area(analysed, max(0.0, shape.area - analysed.area))

    whole = area(shapely.union_all([region.shape for region in drawn]) if drawn else tissue)
    searched = polygons_of(whole.analysed.intersection(tissue)) if drawn else whole.analysed
    return Scope(whole, [(region.name, area(region.shape)) for region in drawn], searched)
