"""Hands a task its inputs and collects its outputs, as the App Engine does."""

import json
from pathlib import Path

import pytest
import shapely
import yaml
from PIL import Image

from helpers import HE, distances_to_nearest

FOLDER = Path(__file__).parents[2] / "app-engine"
DESCRIPTOR = yaml.safe_load((FOLDER / "descriptor.yml").read_text(encoding="utf-8"))
TRIANGLE = shapely.Polygon([(1000, 2000), (1500, 2000), (1000, 2300)])  # y up; its box is as large as HE


def provide(folder, image=HE, outline=None, **form):
    """As the engine does: files with no extension, and null for a field left empty. An array becomes a PNG."""
    folder.mkdir(exist_ok=True)
    for name, field in DESCRIPTOR["inputs"].items():
        value = form.pop(name, field.get("default"))
        (folder / name).write_text(shapely.to_geojson(value) if name == "region" and value else json.dumps(value))
    assert not form
    if isinstance(image, Path):
        (folder / "image").write_bytes(image.read_bytes())
    else:
        Image.fromarray(image).save(folder / "image", "PNG", dpi=(25.4, 25.4))
    if outline:
        (folder / "image.geojson").write_text(shapely.to_geojson(shapely.affinity.translate(outline, -1000, -2000)))


def collect(folder, descriptor=DESCRIPTOR):
    """Checks the outputs as the engine does."""
    assert {path.name for path in folder.iterdir()} == descriptor["outputs"].keys()
    values = {}
    for name, output in descriptor["outputs"].items():
        kind, path = output["type"], folder / name
        assert path.is_file(), "in cluster mode, the engine fails on an array"
        if kind == "geometry":
            shape = shapely.from_geojson(path.read_text())
            assert shape.is_valid and all(line.is_closed for line in shape.geoms)
            values[name] = [shapely.Polygon(line) for line in shape.geoms]
            continue
        text = path.read_text(encoding="utf-8")
        assert text.strip() and (kind == "file" or len(text) <= 255)
        values[name] = text if kind in ("file", "string") else int(text) if kind == "integer" else float(text)
        assert text != "NaN" or kind["nan_allowed"]
    return values


def assert_same(values, row, nuclei):
    assert (values["nuclei_count"], values["verdict"]) == (row.nuclei, row.verdict)
    for name in ("purity", "purity_low", "purity_high", "cellularity"):
        assert values[f"{name}_percent"] == pytest.approx(100 * row[name], abs=0.06)
    drawn = shapely.get_coordinates(shapely.centroid(values["outlines"]))
    wanted = shapely.get_coordinates(shapely.centroid(nuclei.geometry[nuclei.label == "malignant"].values))
    assert len(drawn) == len(wanted) > 10
    assert distances_to_nearest(drawn, wanted * (1, -1) + (0, 300)).max() < 0.5
