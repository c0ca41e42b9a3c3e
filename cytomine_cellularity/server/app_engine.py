"""The files that Cytomine's App Engine gives a task and takes from it. Its shapes count y from the bottom."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import shapely
from shapely import Geometry

from ..errors import CellularityError
from ..slides.slide import Box

LONGEST_TEXT = 255  # of a description or an output, in the engine's database
_CROP_SLACK_PX = 2  # the image server rounds an annotation's box

Value: TypeAlias = float | int | str | bytes | Geometry | None


def read_shape(path: Path) -> Geometry:
    """One GeoJSON geometry or feature, with y still from the bottom."""
    try:
        return shapely.from_geojson(path.read_bytes())
    except (shapely.errors.ShapelyError, UnicodeError) as error:
        raise CellularityError(f"{path} is not GeoJSON: {error}") from error


def within_crop(shape: Geometry, crop: Box) -> Geometry:
    """An annotation from the corner of its own box, which is all that the server sends of the slide."""
    corner = np.trunc(shape.bounds[:2])
    width, height = np.subtract(shape.bounds[2:], shape.bounds[:2])
    if not max(abs(width - crop.width), abs(height - crop.height)) <= _CROP_SLACK_PX:
        raise CellularityError(
            f"The outline is {width:.0f} × {height:.0f} pixels, but the picture {crop.width} × {crop.height}. Choose "
            'the same annotation as Image and as Region, or tick "The image is a whole PNG file" if it is one.'
        )
    return shapely.transform(shape, lambda xy: xy - corner)


def as_one_shape(polygons: Sequence[Geometry]) -> shapely.MultiLineString:
    """Their outlines as closed lines, in order. No polygons give an empty shape.

    In cluster mode the engine fails a run that gives an array. It also fails an invalid shape, which polygons that
    touch or overlap would make.
    """
    return shapely.MultiLineString(list(shapely.get_rings(shapely.get_parts(polygons))))


def fitted(text: str, ending: str = "") -> str:
    """As much of `text` as an output holds beside all of `ending`. A cut shows."""
    ending = ending and f" {ending}"
    return (textwrap.shorten(text, LONGEST_TEXT - len(ending), placeholder=" …") + ending).strip()


def write_outputs(values: Mapping[str, Value], folder: Path) -> None:
    """The engine fails a run over a missing or blank output, so an undefined number is NaN."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in values.items():
        path = folder / name
        if isinstance(value, bytes):
            path.write_bytes(value)
        elif isinstance(value, float | int | str | None):
            path.write_text("NaN" if value is None else fitted(str(value)), encoding="utf-8")
        else:
            path.write_text(shapely.to_geojson(value))
