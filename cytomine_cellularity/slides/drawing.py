"""A shape from an annotation file, whatever the file's format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shapely import Geometry

# From a class's name to a key of `CONCEPTS`, "skip", "" for no class, or None for an unknown one.
Meanings = Callable[[str], str | None]


@dataclass(frozen=True)
class Drawing:
    name: str
    label: str  # its class as the file has it, or ""
    meaning: str | None  # as `Meanings` gives it
    shape: Geometry
    detection: bool = False  # a program's output, not a person's
    values: Mapping[str, Any] = field(default_factory=dict)  # its other properties and measurements
