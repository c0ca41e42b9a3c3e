"""The app as the App Engine launches it."""

import itertools
import json
import math
import subprocess
import sys
import zipfile

import jsonschema
import numpy as np
import pytest
import shapely
import yaml
from PIL import Image, ImageFilter

from cytomine_cellularity.analysis.result import Scores
from cytomine_cellularity.analysis.verdict import FLAG_TEXTS
from cytomine_cellularity.cli.task import REPORT_VARIABLE
from cytomine_cellularity.cli.task_descriptor import as_yaml, task_descriptor

from helpers import HE, glass, predict, run, tissue, write_biased_model, write_regions, write_tiff
from helpers.task import DESCRIPTOR, FOLDER, TRIANGLE, assert_same, collect, provide


@pytest.fixture
def launch(tmp_path):
    def launch(*inputs, expect=0, **form):
        provide(tmp_path / "inputs", *inputs, **form)
        output = run("task", "--inputs", tmp_path / "inputs", "--outputs", tmp_path / "outputs", expect=expect)
        assert (tmp_path / "outputs").exists() == (expect == 0)
        return output if expect else collect(tmp_path / "outputs")

    return launch


def test_the_descriptor_is_the_generated_one():
    stored = (FOLDER / "descriptor.yml").read_text(encoding="utf-8")
    assert stored == as_yaml(task_descriptor()), "run: make app-engine/descriptor.yml"


@pytest.mark.parametrize("descriptor", [DESCRIPTOR, task_descriptor("model-0a1b2c3d-api-report", True, True)])
def test_the_descriptor_fits_the_schema(data, descriptor):
    jsonschema.validate(descriptor, json.loads((data.parent / "docs/schemas/task.v0.json").read_text()))


def test_the_descriptor_meets_what_the_engine_needs_beyond_its_schema():
    fields = [*DESCRIPTOR["inputs"].values(), *DESCRIPTOR["outputs"].values()]
    assert all(len(field["description"]) <= 255 for field in [DESCRIPTOR, *fields])
    assert DESCRIPTOR["name_short"] and all(field["display_name"] for field in fields)
    assert "-" not in DESCRIPTOR["namespace"]  # the first one in the tar's name ends the namespace
    assert not [pair for pair in itertools.permutations(DESCRIPTOR["outputs"], 2) if pair[0].startswith(pair[1])]
    assert "file" not in [field["type"] for field in fields]
    assert sum("dependencies" in field for field in fields) == 1
    assert "default" not in DESCRIPTOR["inputs"]["pixel_size"]


@pytest.mark.parametrize("layout", [{}, {"tile": None}])
def test_a_whole_slide_gives_what_predict_gives(launch, tmp_path, layout):
    slide = write_tiff(tmp_path / "slide.tif", HE, **layout)
    values = launch(slide)
    assert_same(values, *predict(slide, tmp_path / "out"))
    assert "All tissue, at 0.5 µm a pixel (from the file)" in values["remarks"]
    assert values["advice"].startswith("Cannot go on.") and "ng a section" in values["dna"]


def test_a_bundle_for_the_api_gives_the_report_too(tmp_path):
    provide(tmp_path / "inputs", pixel_size=0.5, whole_png=True)
    run("task", "--inputs", tmp_path / "inputs", "--outputs", tmp_path / "outputs", env={REPORT_VARIABLE: "true"})
    values = collect(tmp_path / "outputs", task_descriptor(gives_report=True))
    assert f"{values['purity_percent']:.0f}%" in values["report_html"]


def test_the_outline_to_dissect_is_drawn_after_the_nuclei(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("CELLULARITY_MODEL", str(write_biased_model(tmp_path / "own.npz", towards=0)))
    rgb = glass(2200, 2100)
    rgb[200:700, 300:1100] = tissue(800, 500)
    slide = write_tiff(tmp_path / "slide.tif", rgb)
    *nuclei, last = launch(slide, max_annotations=30)["outlines"]
    assert 0 < len(nuclei) <= 30 and max(nucleus.area for nucleus in nuclei) < 2000
    assert last.covers(shapely.box(400, 1500, 1000, 1800))  # y runs upwards


@pytest.mark.parametrize("way", ["local mode", "cluster mode", "on the slide"])
def test_only_the_annotation_is_scored(launch, tmp_path, way):
    slide = write_tiff(tmp_path / "slide.tif", HE)
    if way == "on the slide":
        values = launch(slide, region=shapely.affinity.translate(TRIANGLE, -1000, -2000))
    else:
        values = launch(pixel_size=0.5, **{"outline" if way == "local mode" else "region": TRIANGLE})
    from_the_top = shapely.Polygon([(0, 300), (500, 300), (0, 0)])
    regions = write_regions(tmp_path / "regions.geojson", ("one", "ROI", from_the_top))
    assert_same(values, *predict(slide, tmp_path / "out", "--regions", regions))


@pytest.mark.parametrize(
    ("form", "complaint"),
    [
        ({"outline": TRIANGLE}, 'into "Pixel size"'),
        ({"outline": TRIANGLE, "pixel_size": 20}, "outside the 0.05 to 1.1"),
        ({"pixel_size": 0.5}, "came without an outline"),
        ({"pixel_size": 0.5, "region": shapely.box(0, 0, 90, 80)}, "The outline is 90 × 80 pixels"),
        ({"pixel_size": 0.5, "region": shapely.box(0, 0, 90, 80), "outline": TRIANGLE}, "Choose the same annotation"),
    ],
)
def test_what_cannot_be_known_is_not_guessed(launch, form, complaint):
    assert complaint in launch(expect=1, **form)


def test_glass_has_no_purity_and_still_every_output(launch):
    values = launch(glass(300, 200), pixel_size=0.5, whole_png=True)
    assert math.isnan(values["purity_percent"])
    assert (values["verdict"], values["outlines"]) == ("not assessable", [])
    assert values["remarks"].startswith("No H&E-stained tissue")


def test_remarks_that_do_not_fit_lose_no_flag_and_keep_the_pixel_size(launch, monkeypatch):
    monkeypatch.setattr(Scores, "remark", " ".join(FLAG_TEXTS.values()))
    values = launch(np.asarray(Image.fromarray(HE).filter(ImageFilter.GaussianBlur(4))), pixel_size=0.5, whole_png=True)
    assert values["remarks"].endswith("… All tissue, at 0.5 µm a pixel (as given).")
    assert values["flags"] != "none" and set(values["flags"].split(", ")) <= FLAG_TEXTS.keys()


def test_a_bundles_own_model_is_used(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("CELLULARITY_MODEL", str(write_biased_model(tmp_path / "own.npz", towards=3)))
    values = launch(pixel_size=0.5, whole_png=True)
    assert (values["purity_percent"], values["outlines"]) == (0, [])


def test_the_model_the_cap_and_the_criteria_are_obeyed(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("CELLULARITY_MODEL", str(write_biased_model(tmp_path / "own.npz", towards=3)))
    (tmp_path / "inputs").mkdir()
    write_biased_model(tmp_path / "inputs/model", towards=0)
    values = launch(pixel_size=0.5, whole_png=True, max_annotations=30, min_tumour_nuclei=10**6)
    assert values["model_name"].startswith("biased")
    assert values["malignant_count"] == values["nuclei_count"] > 30 >= len(values["outlines"]) > 15
    assert values["verdict"] == "inadequate"
    assert f"Only {len(values['outlines'])} malignant nuclei are drawn" in values["remarks"]


def test_the_bundle_is_laid_out_as_the_engine_reads_it(tmp_path):
    """The container engine is played by a script, whose "image" is the recipe and the tag that it was given."""
    engine = tmp_path / "engine"
    engine.write_text('#!/bin/sh\n[ $1 = build ] || { cat "${3%/*}/Dockerfile"; echo $4; } > "$3"\n')
    engine.chmod(0o755)
    model = write_biased_model(tmp_path / "model.npz", towards=0)
    options = ["--engine", engine, "--model", model, "--report", "--out", tmp_path / "out"]
    subprocess.run([sys.executable, FOLDER / "bundle.py", *options], check=True)
    [path] = (tmp_path / "out").iterdir()
    with zipfile.ZipFile(path) as bundle:
        descriptor, image = map(bundle.read, names := bundle.namelist())
    version = yaml.safe_load(descriptor)["version"]
    assert names == ["descriptor.yml", f"cytomine_cellularity.predict-{version}.tar"]
    assert version.startswith(f"{DESCRIPTOR['version']}-model-")
    assert "report_html" in yaml.safe_load(descriptor)["outputs"]
    assert image.decode().splitlines()[-3:] == [
        "ENV CELLULARITY_MODEL=/app/model.npz",
        f"ENV {REPORT_VARIABLE}=true",
        f"cytomine_cellularity/predict:{version}",
    ]
