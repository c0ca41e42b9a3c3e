"""Reads regions from GeoJSON as QuPath writes it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import shapely.geometry

from ..errors import CellularityError
from ..vocabulary import meaning_of
from .regions import Region

_SUFFIXES = (".geojson", ".json")
# In a file of regions, an area called tumour or in situ is one to analyse.
_KINDS = dict.fromkeys(("roi", "tumour bed", "malignant", "in situ"), "roi") | {"exclude": "exclude"}
_DETECTIONS = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")


def regions_for(image: Path, source: Path, labels: Mapping[str, str]) -> list[Region]:
    """`source` is the image's file of regions, or a folder with a file named after each image."""
    if not source.is_dir():
        return read_regions(source, labels)
    names = [f"{name}{suffix}".casefold() for name in (image.stem, image.name) for suffix in _SUFFIXES]
    files = [file for file in source.iterdir() if file.name.casefold() in names]
    if len(files) != 1:
        raise CellularityError(
            f"{source} must hold one file of regions named {image.stem}.geojson; it has {len(files)}."
        )
    return read_regions(files[0], labels)


def read_regions(path: Path, labels: Mapping[str, str]) -> list[Region]:
    """`labels` maps the user's class names, in lower case, to "roi" or "exclude"."""
    try:
        content = json.loads(path.read_bytes())
        features = content if isinstance(content, list) else content.get("features", [content])
        drawn = [feature for feature in features if not _is_detection(feature)]
        regions = [_region(feature, number, labels) for number, feature in enumerate(drawn, 1)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError) as error:
        raise CellularityError(f"{path} cannot be read as GeoJSON: {error}") from error
    if not regions:
        raise CellularityError(f"{path} holds no region. Export annotations, not detections.")
    return regions


def _is_detection(feature: dict[str, Any]) -> bool:
    properties = feature.get("properties") or {}
    return (properties.get("objectType") or properties.get("object_type") or feature.get("id")) in _DETECTIONS


def _region(feature: dict[str, Any], number: int, labels: Mapping[str, str]) -> Region:
    properties = feature.get("properties") or {}
    name, label = str(properties.get("name") or number), properties.get("classification") or ""
    if isinstance(label, dict):
        label = label.get("name") or ": ".join(label["names"])
    # With no class, the name may still say "exclude"; any other name is only a name.
    named = labels.get(name.casefold()) or _KINDS.get(meaning_of(name) or "", "roi")
    kind = (labels.get(label.casefold()) or _KINDS.get(meaning_of(label) or "")) if label else named
    if kind is None:
        raise CellularityError(
            f'Region {name} has the class "{label}". Say what that means with --label "{label}=roi" '
            f'or --label "{label}=exclude".'
        )
    shape = shapely.geometry.shape(feature.get("geometry", feature))
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        raise ValueError(f"region {name} has a coordinate that is not a number")
    return Region(name, kind, shape)
