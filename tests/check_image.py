"""Runs every command in the built image, as Singularity would. Not among the usual tests: make check-image"""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import requests

from cytomine_cellularity.cli import program

from helpers import HE, predict, summary, write_tiff
from helpers.job import launch
from helpers.loop import TERMS, teach
from helpers.review import sample
from helpers.task import TRIANGLE, assert_same, collect, provide
from helpers.watch import ask, becomes

ENGINE, IMAGE = os.environ.get("ENGINE", "docker"), os.environ.get("IMAGE", "cytomine-cellularity")
CHECKED = {"predict", "review", "train", "evaluate", "report", "models", "watch", "demo", "job", "task"}


@pytest.fixture
def work():
    """A folder that the container's user may write to, with a package that must not be imported from there."""
    folder = Path(tempfile.mkdtemp())
    for name in ("inputs", "outputs", "numpy"):
        (folder / name).mkdir()
    (folder / "numpy/__init__.py").write_text("raise SystemExit('The host has got in.')")
    for path in (folder, folder / "outputs"):
        path.chmod(0o777)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)  # what the container made may belong to its user


def command(work, *arguments, options=()):
    """Read-only, on one core, with no home, in another folder, as a user whom the image does not know."""
    confined = ["--read-only", "--tmpfs=/tmp", "--cpus=1", "--user=4321:4321", "--workdir=/usr", "--network=host"]
    variables = ["--env=HOME=/nowhere", f"--env=PYTHONPATH={work}"]
    mounts = [f"--volume={work}:{work}", f"--volume={work}/inputs:/inputs:ro", f"--volume={work}/outputs:/outputs"]
    return [ENGINE, "run", "--rm", *confined, *variables, *mounts, *options, IMAGE, *map(str, arguments)]


def run(work, *arguments, **more):
    done = subprocess.run(
        command(work, *arguments, **more), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    assert not [word for word in ("Warning", "Matplotlib", "Fontconfig", "Traceback") if word in done.stdout]
    return done.stdout


def test_no_command_is_left_out():
    assert program.commands.keys() == CHECKED


def test_it_is_under_a_gigabyte_and_has_bytecode_but_no_torch(work):
    size = run(work, "-sbx", "--exclude=/root", "/usr", "/app", options=["--entrypoint=du"])
    assert sum(int(line.split()[0]) for line in size.splitlines()) < 0.98e9  # the other folders hold under 20 MB
    code = "import importlib.util as u, json, os, numpy as n; print(u.find_spec('torch'), *(os.path.exists(m.__cached__) for m in (json, n)))"  # noqa: E501
    assert run(work, "-I", "-c", code, options=["--entrypoint=/app/bin/python"]).split() == ["None", "True", "True"]


def test_predict_reads_each_compression_as_outside(work, tmp_path):
    kinds = ("jpeg", "jpeg2000", "jpegxl", "lzw", "webp", "zlib", "zstd")
    images = [write_tiff(work / f"{kind}.tif", HE[:200, :256], compression=kind) for kind in kinds]
    run(work, "predict", *images, "--out", work / "out", "--geojson")
    for image in images:
        row, _ = predict(image, tmp_path)
        assert summary(work / "out").loc[image.stem].equals(row)


def test_predict_reads_scanners_files(work, data, tmp_path):
    images = [Path(shutil.copy(path, work)) for path in sorted((data / "formats").glob("CMU*.svs"))]
    run(work, "predict", *images, "--out", work / "out")
    assert summary(work / "out").nuclei.tolist() == [predict(image, tmp_path)[0].nuclei for image in images]


@pytest.mark.parametrize("method", ["network", "peikari", "azimi"])
def test_train_evaluate_and_report_on_files(work, tmp_path, method):
    image, model = write_tiff(work / "slide.tif", HE), work / "model.npz"
    found = predict(image, tmp_path)[1].assign(image="slide").drop(columns="geometry")
    labels = np.select([found.area_um2 < 20, found.area_um2 < 35], ["lymphocyte", "benign"], "malignant")
    found.assign(label=labels).to_csv(work / "labels.csv", index=False)
    book = openpyxl.Workbook()
    for row in (["image", "case", "score.purity.a"], ["slide", "case 7", "40%"]):
        book.active.append(row)
    book.save(work / "manifest.xlsx")
    given = [image, "--manifest", work / "manifest.xlsx"]

    run(work, "train", image, "--annotations", work / "labels.csv", "--method", method, "--out", model)
    run(work, "evaluate", *given, "--annotations", work / "labels.csv", "--model", model, "--out", work / "judged")
    run(work, "predict", *given, "--model", model, "--out", work / "out")
    run(work, "report", work / "out")
    assert summary(work / "out").nuclei["slide"] == predict(image, tmp_path / "again", "--model", model)[0].nuclei
    assert "image/svg+xml" in "".join(page.read_text() for page in (work / "judged").glob("*.html"))
    assert "data:image/" in (work / "out/report.html").read_text()
    assert "case 7" in (work / "out/cases.csv").read_text()


def test_review_takes_answers_and_serves_its_page(work):
    run(work, "predict", write_tiff(work / "slide.tif", HE), "--out", work / "out")
    sample(work / "out", "slide")[:30].assign(image="slide", label="benign").to_csv(work / "answers.csv", index=False)
    run(work, "review", work / "out", "--answers", work / "answers.csv")
    assert summary(work / "out").verdict["slide"] == "inadequate"
    with subprocess.Popen(command(work, "review", work / "out"), stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1]
            for path in ("", "review.js", "images/slide/review", "images/slide/tiles/0/0/0.jpg"):
                assert requests.get(address + path, timeout=60).status_code == 200, path
        finally:
            process.terminate()


def test_the_demo(work):
    run(work, "demo", "--out", work / "demo")
    assert (work / "demo/overlay.png").stat().st_size


def test_the_legacy_form_with_its_exact_arguments(work, make_project):
    lab = make_project("legacy", rgb=HE, terms=TERMS)
    teach(lab)
    for form in ({"train": "true"}, {"images": lab.image["id"]}, {"report": "true"}):
        job, (_, _, *arguments) = launch(lab, **form)
        assert arguments[:3] == ["python", "run.py", "job"]
        run(work, *arguments)
        assert job["status"] == 3
    assert lab.properties()["cellularity_model"].startswith("model-1")
    assert "* 1  model-1" in run(work, *lab.options(command="models"))


def test_the_app_engine_with_no_arguments(work, tmp_path):
    slide = write_tiff(tmp_path / "slide.tif", HE)
    provide(work / "inputs", outline=TRIANGLE.envelope, pixel_size=0.5)
    assert "Workers: 1." in run(work)
    assert_same(collect(work / "outputs"), *predict(slide, tmp_path / "out"))


def test_watch_until_it_is_stopped(work, spring):
    request = ask(spring, spring.image, "predict")
    with subprocess.Popen(command(work, *spring.options(command="watch"))) as process:
        try:
            becomes(request, "done")
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert spring.properties()["cellularity_status"] == "ok"
