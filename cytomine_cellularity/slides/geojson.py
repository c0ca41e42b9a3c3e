"""Reads GeoJSON as QuPath writes it, before and since its version 0.4."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shapely
import shapely.geometry
from shapely import Geometry

from ..errors import CellularityError
from .drawing import Drawing, Meanings
from .limits import NESTING, check_nesting, check_shape

_DETECTIONS = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")
_CLASS_KEYS = ("classification", "class", "class_name")


def read_geojson(path: Path, meanings: Meanings) -> list[Drawing]:
    try:
        features = _features(json.loads(path.read_bytes(), object_pairs_hook=_object), 0)
        return [_drawing(feature, number, meanings) for number, feature in enumerate(features, 1)]
    except RecursionError as error:
        raise CellularityError(f"{path} cannot be read as GeoJSON: it is nested over {NESTING} deep") from error
    except KeyError as error:
        raise CellularityError(f"{path} cannot be read as GeoJSON: a feature lacks {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError, shapely.errors.ShapelyError) as error:
        raise CellularityError(f"{path} cannot be read as GeoJSON: {error}") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs) and (clash := [key for key, value in pairs if content[key] != value]):
        raise ValueError(f'"{clash[0]}" is given twice')
    return content


def _features(content: Any, depth: int) -> Iterator[dict[str, Any]]:
    """From a collection, a list, a single feature or a bare geometry."""
    check_nesting(depth)
    if isinstance(content, dict) and "features" not in content:
        yield content
    else:
        for part in content if isinstance(content, list) else content["features"]:
            yield from _features(part, depth + 1)


def _drawing(feature: dict[str, Any], number: int, meanings: Meanings) -> Drawing:
    properties = feature.get("properties") or {}
    known = {key.casefold(): value for key, value in properties.items()}
    name = str(known.get("name") or number)
    label = next((known[key] for key in _CLASS_KEYS if known.get(key) not in (None, "", {})), "")
    if isinstance(label, dict):
        label = label.get("name") or ": ".join(label.get("names") or ())
        if not label:
            raise ValueError(f"the class of feature {name} has no name")
    geometry = feature.get("nucleusGeometry") or feature.get("geometry", feature)
    if not isinstance(geometry, dict) or not {"coordinates", "geometries"} & geometry.keys():
        raise ValueError(f"feature {name} has no geometry")
    shape = _shape(geometry, 0)
    check_shape(shape, name)
    measurements = known.get("measurements") or {}
    if isinstance(measurements, list):  # QuPath before 0.4
        measurements = {one["name"]: one["value"] for one in measurements}
    # With no class, the name may stand for one; any other name is only a name.
    label = str(label).strip()
    meaning = meanings(label) if label else meanings(name) or meanings(str(known.get("label") or "")) or ""
    kind = known.get("objecttype") or known.get("object_type") or feature.get("id")
    return Drawing(name, label, meaning, shape, kind in _DETECTIONS, properties | measurements)


def _shape(geometry: dict[str, Any], depth: int) -> Geometry:
    """Flat, and without heights."""
    check_nesting(depth)
    if "geometries" not in geometry:
        return shapely.force_2d(shapely.geometry.shape(geometry))
    members = [_shape(member, depth + 1) for member in geometry["geometries"]]
    return shapely.GeometryCollection([part for member in members for part in shapely.get_parts(member)])
