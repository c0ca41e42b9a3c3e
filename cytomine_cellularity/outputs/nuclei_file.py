"""The table of all nuclei as GeoParquet, written and read a batch at a time, and its copy for QuPath."""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from ..analysis.measurement import MeasuredNuclei
from ..analysis.result import Result
from ..analysis.sample import Calls
from ..classes import CLASSES
from ..vocabulary import CONCEPTS

SUGGESTIONS, OUTLINES = "look-here-next.geojson", "outlines.geojson"
_STEPS_PER_PX = 16  # outlines are rounded to a binary fraction, which is exact as text and compresses well
_ROW_GROUP = 16_384
# A null crs says that these are pixels; without it, readers would take them for degrees.
_GEO = {
    "version": "1.1.0",
    "primary_column": "geometry",
    "columns": {"geometry": {"encoding": "WKB", "geometry_types": ["Polygon"], "crs": None}},
}
_SCHEMA = pa.schema(
    {
        "x": pa.float64(),
        "y": pa.float64(),
        "label": pa.string(),
        "p_malignant": pa.float32(),
        "area_um2": pa.float32(),
        "geometry": pa.binary(),
        "id": pa.int64(),
        **{f"p_{name}": pa.float32() for name in CLASSES[1:]},
    },
    metadata={"geo": json.dumps(_GEO)},
)


def stored_rings(outlines: NDArray[np.float64]) -> NDArray[np.float64]:
    """Outlines as (nucleus, vertex, xy), closed and rounded as in the file."""
    return np.asarray(np.rint(np.hstack([outlines, outlines[:, :1]]) * _STEPS_PER_PX) / _STEPS_PER_PX)


def nuclei_batch(
    centre: NDArray[np.float64],
    outline: NDArray[np.float64],
    labels: NDArray[np.bytes_],
    probabilities: NDArray[np.float32],
    area_um2: NDArray[np.float32],
    first_id: int,
) -> pa.RecordBatch:
    """Made from buffers, since `pa.array` imports pandas: a third of a small picture's time."""
    ring = stored_rings(outline)
    # WKB, which GEOS would take five times as long to write: little-endian, a polygon, one ring, its points.
    wkb = np.zeros(len(ring), [("head", "u1", 13), ("ring", "<f8", ring.shape[1:])])
    wkb["head"], wkb["ring"] = tuple(struct.pack("<BIII", 1, 3, 1, ring.shape[1])), ring
    letters = labels.view(np.uint8)
    buffers: list[list[NDArray[Any]]] = [
        *([np.ascontiguousarray(centre[:, axis])] for axis in (0, 1)),
        [np.append(0, np.strings.str_len(labels).cumsum()).astype(np.int32), letters[letters > 0]],
        *([values.astype(np.float32)] for values in (probabilities[:, 0], area_um2)),
        [np.arange(len(wkb) + 1, dtype=np.int32) * wkb.itemsize, wkb.view(np.uint8)],
        [np.arange(first_id, first_id + len(wkb), dtype=np.int64)],
        *([np.ascontiguousarray(values, np.float32)] for values in probabilities.T[1:]),
    ]
    columns = [
        pa.Array.from_buffers(kind, len(wkb), [None, *map(pa.py_buffer, parts)])
        for kind, parts in zip(_SCHEMA.types, buffers, strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=_SCHEMA)


class NucleiWriter:
    """Writes nuclei.parquet as the tiles come. `labels` are the model's names of the classes."""

    def __init__(self, path: Path, labels: Sequence[str]) -> None:
        self._labels, self._count = np.array(labels, bytes), 0
        self._is_told_apart = np.equal(labels, CLASSES)  # a two-class model has no word on the other three
        self._writer = pq.ParquetWriter(
            path, _SCHEMA, compression="zstd", use_dictionary=["label"], write_statistics=["x", "y"]
        )
        self._waiting: list[pa.RecordBatch] = []

    def add(self, nuclei: MeasuredNuclei, outlines: NDArray[np.float64], probabilities: NDArray[np.float32]) -> None:
        labels, known = self._labels[nuclei.label], np.where(self._is_told_apart, probabilities, np.nan)
        self._waiting.append(nuclei_batch(nuclei.xy, outlines, labels, known, nuclei.area_um2, self._count))
        self._count += len(nuclei)
        if sum(map(len, self._waiting)) >= _ROW_GROUP:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        self._writer.write_table(pa.Table.from_batches(self._waiting, _SCHEMA))
        self._waiting = []


def read_centres(path: Path) -> NDArray[np.float64]:
    """A row of x and y for each nucleus, in slide pixels. There may be none."""
    return np.vstack([np.empty((0, 2)), *centre_batches(path)])


def centre_batches(path: Path) -> Iterator[NDArray[np.float64]]:
    """The same, a part at a time."""
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            for batch in file.read_row_group(group, ["x", "y"], use_threads=False).to_batches():
                yield np.column_stack(list(map(np.from_dlpack, batch.columns)))  # `to_numpy` imports pandas


def call_batches(path: Path) -> Iterator[tuple[NDArray[np.float64], NDArray[np.str_], NDArray[np.float32]]]:
    """The centres, labels and `p_malignant` of the nuclei, a row group at a time."""
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(_ROW_GROUP, columns=["x", "y", "label", "p_malignant"], use_threads=False):
            x, y, p_malignant = (np.from_dlpack(batch[name]) for name in ("x", "y", "p_malignant"))
            yield np.column_stack([x, y]), np.array(batch["label"].to_pylist()), np.asarray(p_malignant, np.float32)


def calls_in(path: Path, shape: Geometry) -> Iterator[Calls]:
    """Those of the nuclei whose centres lie in the shape, in batches, to draw a sample from."""
    for xy, labels, p_malignant in call_batches(path):
        yield Calls(xy, p_malignant, labels == "benign")[shapely.intersects_xy(shape, xy)]


def read_outlines(path: Path, chosen: NDArray[np.bool_]) -> tuple[list[str], NDArray[np.object_]]:
    """The labels and outlines of the chosen rows."""
    start, labels, outlines = 0, list[str](), list[bytes]()
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups):
            end = start + file.metadata.row_group(group).num_rows
            if rows := np.flatnonzero(chosen[start:end]).tolist():
                label, geometry = file.read_row_group(group, ["label", "geometry"]).columns
                labels += [label[row].as_py() for row in rows]
                outlines += [geometry[row].as_py() for row in rows]
            start = end
    return labels, shapely.from_wkb(np.array(outlines, object))


def write_geojson(nuclei: Path, path: Path) -> None:
    """Each nucleus as a QuPath detection."""
    with path.open("w", encoding="utf-8") as file, pq.ParquetFile(nuclei) as table:
        file.write('{"type": "FeatureCollection", "features": [')
        separator = "\n"
        for batch in table.iter_batches(_ROW_GROUP):
            shapes = shapely.to_geojson(shapely.from_wkb(batch["geometry"].to_pylist()))
            for shape, row in zip(shapes, batch.drop_columns(["x", "y", "geometry"]).to_pylist(), strict=True):
                label = row.pop("label")
                properties = {
                    "objectType": "detection",
                    "classification": {"name": label, "color": CONCEPTS[label].rgb},
                    "measurements": {key: round(value, 3) for key, value in row.items() if not math.isnan(value)},
                }
                file.write(
                    f'{separator}{{"type": "Feature", "geometry": {shape}, "properties": {json.dumps(properties)}}}'
                )
                separator = ",\n"
        file.write("\n]}\n")


def write_annotations(annotations: Iterable[tuple[str, Geometry, dict[str, float]]], path: Path) -> None:
    """For QuPath. Each is a key of `CONCEPTS`, a shape and its measurements."""
    features = [
        {
            "type": "Feature",
            "geometry": shape.__geo_interface__,
            "properties": {
                "objectType": "annotation",
                "classification": {"name": CONCEPTS[kind].name, "color": CONCEPTS[kind].rgb},
                "measurements": measurements,
            },
        }
        for kind, shape, measurements in annotations
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")


def write_proposals(result: Result, folder: Path) -> None:
    """The fields to label next and the proposed outlines, each as a file for QuPath, even if it is empty."""
    write_annotations((("suggestion", shapely.box(*box), {}) for box in result.suggestions), folder / SUGGESTIONS)
    write_annotations(
        ((outline.kind, outline.shape, outline.measurements) for outline in result.outlines), folder / OUTLINES
    )
