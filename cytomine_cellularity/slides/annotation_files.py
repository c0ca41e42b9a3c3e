"""Reads what people drew, from GeoJSON as QuPath writes it and from tables of points."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.geometry
from shapely import Geometry

from ..errors import CellularityError
from ..vocabulary import PROPOSALS, meaning_of
from .regions import Region
from .tables import number_in, read_table, rows_by_image

log = logging.getLogger(__name__)

_GEOJSON = (".geojson", ".json")
_DETECTIONS = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")
# In a file of regions, an area called tumour is one to analyse.
_REGION_KINDS = dict.fromkeys(("", "roi", "tumour bed", "malignant", "in situ"), "roi") | {
    "exclude": "exclude",
    "checked": "checked",
}


@dataclass(frozen=True)
class Drawing:
    name: str
    label: str  # its class as the file has it, or ""
    meaning: str | None  # a key of `CONCEPTS`, "skip", "" with no class, or None for an unknown one
    shape: Geometry
    detection: bool = False  # a program's output, not a person's
    values: Mapping[str, Any] = field(default_factory=dict)  # its other properties and measurements


class AnnotationFiles:
    """`source` is one image's GeoJSON, a folder with a file named after each image, or a table of points."""

    def __init__(self, source: Path, images: Sequence[Path], labels: Mapping[str, str]) -> None:
        """`labels` gives the meaning of the user's class names, which are in lower case."""
        self._source, self._labels, self._rows = source, labels, None
        if source.suffix.lower() in (".csv", ".tsv", ".txt"):
            self._rows = rows_by_image(read_table(source, ("image", "x", "y", "label")), source, images)
        elif not source.is_dir() and len(images) > 1:
            raise CellularityError(f"For several images, {source} must be a folder with a file named after each.")
        elif len({image.stem.casefold() for image in images}) < len(images):
            raise CellularityError("Two images share a name, so their annotations cannot be told apart. Rename one.")

    def of(self, image: Path) -> list[Drawing]:
        if self._rows is not None:
            return [self._point(row) for row in self._rows[image]]
        if not self._source.is_dir():
            return self._read_geojson(self._source)
        names = [f"{name}{suffix}".casefold() for name in (image.stem, image.name) for suffix in _GEOJSON]
        files = [file for file in self._source.iterdir() if file.name.casefold() in names]
        if len(files) != 1:
            raise CellularityError(
                f"{self._source} must hold one file named {image.stem}.geojson; it has {len(files)}."
            )
        return self._read_geojson(files[0])

    def regions_of(self, image: Path) -> list[Region]:
        regions = []
        for drawing in self.of(image):
            if drawing.detection or drawing.meaning in ("skip", *PROPOSALS):
                continue
            if not drawing.label and shapely.get_dimensions(drawing.shape) < 2:
                log.warning("%s is a line or point with no class, and is not taken as a region.", drawing.name)
            elif drawing.meaning in _REGION_KINDS:
                regions.append(Region(drawing.name, _REGION_KINDS[drawing.meaning], drawing.shape, drawing.meaning))
            else:
                raise unknown_class(drawing, "roi, exclude or skip")
        if not regions:
            raise CellularityError(f"{self._source} holds no region. Export annotations, not detections.")
        return regions

    def _meaning(self, label: str) -> str | None:
        return self._labels.get(label.strip().casefold()) or (meaning_of(label) if label.strip() else "")

    def _point(self, row: dict[str, str]) -> Drawing:
        shape = shapely.Point([number_in(row, axis, self._source) for axis in "xy"])
        return Drawing(f"{row['x']}, {row['y']}", row["label"], self._meaning(row["label"]), shape, values=row)

    def _read_geojson(self, path: Path) -> list[Drawing]:
        try:
            content = json.loads(path.read_bytes())
            features = content if isinstance(content, list) else content.get("features", [content])
            return [self._feature(feature, number) for number, feature in enumerate(features, 1)]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError) as error:
            raise CellularityError(f"{path} cannot be read as GeoJSON: {error}") from error

    def _feature(self, feature: dict[str, Any], number: int) -> Drawing:
        properties = feature.get("properties") or {}
        name, label = str(properties.get("name") or number), properties.get("classification") or ""
        if isinstance(label, dict):
            label = label.get("name") or ": ".join(label["names"])
        shape = shapely.geometry.shape(feature.get("nucleusGeometry") or feature.get("geometry", feature))
        if not np.isfinite(shapely.get_coordinates(shape)).all():
            raise ValueError(f"{name} has a coordinate that is not a number")
        measurements = properties.get("measurements") or {}
        if isinstance(measurements, list):  # QuPath before 0.4
            measurements = {one["name"]: one["value"] for one in measurements}
        # With no class, the name may stand for one; any other name is only a name.
        meaning = self._meaning(label) if label else self._meaning(name) or ""
        kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
        return Drawing(name, label, meaning, shape, kind in _DETECTIONS, properties | measurements)


def unknown_class(drawing: Drawing, choices: str) -> CellularityError:
    label = drawing.label or drawing.name
    return CellularityError(
        f'The class "{label}" (of {drawing.name}) has no known meaning here. '
        f'Give it one with --label "{label}=KIND", where KIND is {choices}.'
    )
