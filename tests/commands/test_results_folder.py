"""The results folder is shared with people and with other runs, and outlives moves, kills and upgrades."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

from cytomine_cellularity.model import load_model

from helpers import HE, run, summary, write_biased_model, write_regions, write_tiff, write_tumour

SMALL = HE[:96, :96]


@pytest.fixture
def study(tmp_path, monkeypatch):
    """The working folder, with a.tif and b.tif, and plain.png, which has no pixel size."""
    (folder := tmp_path / "Jane Doe" / "study").mkdir(parents=True)
    write_tiff(folder / "a.tif", SMALL), write_tiff(folder / "b.tif", HE[100:196, :96])
    Image.fromarray(SMALL).save(folder / "plain.png")
    monkeypatch.chdir(folder)
    return folder


def predict(*arguments, out="out", expect=0):
    return run("predict", *arguments, "--out", out, "--workers", 1, expect=expect)


def holders(content, folder):
    return [
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.read_bytes() == content
    ]


def at_the_first_move(monkeypatch, action):
    move = Path.replace

    def once(*paths):
        monkeypatch.setattr(Path, "replace", move)
        action(*paths)
        return move(*paths)

    monkeypatch.setattr(Path, "replace", once)


@pytest.mark.parametrize("text", ["image,mpp\na,0.5\n", "image,case,nodes_positive\na,B-1,0\n"])
def test_a_manifest_called_cases_stays_where_it_is(study, text):
    Path("cases.csv").write_text(text)
    for _ in range(2):
        predict("a.tif", "--manifest", "cases.csv", out=study)
        run("report", study)
        assert Path("cases.csv").read_text() == text
    assert [path.name for path in study.glob("cases.*.csv")] == ["cases.new.csv"] * ("case" in text)


@pytest.mark.parametrize("saved_as", [{}, {"sep": ";", "decimal": ",", "encoding": "utf-8-sig"}])
def test_columns_added_to_the_summary_follow_their_images(study, saved_as):
    predict("b.tif")
    summary(study / "out").assign(**{"score.purity.anna": "40%"}).to_csv("out/summary.csv", **saved_as)
    if not saved_as:
        Path("out/summary.csv").write_text(
            "Scored by Anna\n" + Path("out/summary.csv").read_text().replace("status", "Status")
        )
    edited = Path("out/summary.csv").read_bytes()
    for threshold in (20, 30):
        predict("a.tif", "b.tif", "--threshold", threshold)
        assert summary(study / "out")["score.purity.anna"].fillna("").to_dict() == {"a": "", "b": "40%"}
    assert [path.read_bytes() for path in study.glob("out/*.kept*")] == [edited]
    shutil.rmtree("out/b")
    predict("a.tif")
    assert pd.read_csv("out/summary.kept2.csv")["score.purity.anna"].dropna().tolist() == ["40%"]


def test_scores_added_to_the_regions_table_find_a_region_that_has_an_apostrophe_there(study):
    write_regions(study / "a.geojson", ("-1", "", shapely.box(0, 0, 90, 90)))
    predict("a.tif", "--regions", "a.geojson")
    pd.read_csv("out/regions.csv").assign(**{"score.purity.anna": "40%"}).to_csv("out/regions.csv", index=False)
    run("evaluate", "a.tif", "--regions", "a.geojson", "--scores", "out/regions.csv", "--out", "out")
    assert pd.read_csv("out/evaluation-scores.csv").score.tolist() == [0.4]


def test_edited_outlines_stay_the_regions_of_every_rerun(study):
    predict("a.tif")
    edited = write_regions(study / "out/a/outlines.geojson", ("mine", "ROI", shapely.box(0, 0, 80, 50))).read_bytes()
    for threshold in (20, 30):
        predict("a.tif", "--regions", "out/a/outlines.geojson", "--threshold", threshold)
        assert holders(edited, study / "out") == ["a/outlines.geojson"]
        assert summary(study / "out").analysed_mm2["a"] == 0.001
    assert [path.name for path in study.glob("out/a/outlines.*.geojson")] == ["outlines.new.geojson"]


@pytest.mark.parametrize("has_checksums", [True, False], ids=["today's folder", "a folder of 0.2.0"])
def test_every_edited_file_is_kept_and_no_other(study, has_checksums):
    predict("a.tif", "b.tif", "--geojson")
    run("report", "out")
    for newer in () if has_checksums else (".cellularity-files.json", "measurement.npz", "sample.csv", "sheet.pdf"):
        for path in list(study.rglob(newer)):
            path.unlink()
    edited = [study / "out" / name for name in ("report.html", "regions.csv", "a/heatmap.png", "a/nuclei.geojson")]
    for path in edited:
        path.write_bytes(path.read_bytes() + b"\n")
    contents = [path.read_bytes() for path in edited]
    predict("a.tif", "b.tif", "--mpp", 0.4)
    run("report", "out")
    kept = [holders(content, study / "out") for content in contents]
    assert kept == [["report.kept.html"], ["regions.kept.csv"], ["a/heatmap.kept.png"], ["a/nuclei.geojson"]]
    assert not [*study.glob("out/b/*.kept.*"), *study.glob("out/b/*.new.*"), *study.glob("out/b/nuclei.geojson")]


def test_evaluate_keeps_a_table_of_scores_that_has_the_name_of_its_own(study):
    Path("evaluation-scores.csv").write_text(text := "image,purity\na,40%\n")
    run("evaluate", "a.tif", "--scores", "evaluation-scores.csv", "--out", study)
    assert Path("evaluation-scores.csv").read_text() == text
    assert pd.read_csv("evaluation-scores.new.csv").score.tolist() == [0.4]


def test_the_cases_of_a_project_outlast_commands_on_the_folder(spring, tmp_path):
    spring.note(spring.image, "case", "B-1")
    spring.predict(out=tmp_path, max_annotations=0)
    run(*spring.options(command="report"), "--out", tmp_path)
    run("report", tmp_path)
    spring.predict(out=tmp_path, max_annotations=0)
    assert pd.read_csv(tmp_path / "cases.csv").case.tolist() == ["B-1"]


def test_two_runs_at_once_keep_a_row_each_even_with_one_stem(study, monkeypatch):
    from cytomine_cellularity.commands import predict as predict_files

    Path("other").mkdir()
    write_tiff(study / "other/a.tif", SMALL[:64])
    measure = predict_files.measure

    def with_another_run(*arguments):
        monkeypatch.setattr(predict_files, "measure", measure)
        predict("other/a.tif")
        return measure(*arguments)

    monkeypatch.setattr(predict_files, "measure", with_another_run)
    predict("a.tif")
    assert summary(study / "out").analysed_mm2.to_dict() == {"a": 0.001536, "a-2": 0.002304}


def test_files_are_made_in_a_folder_with_the_usual_permissions(study, monkeypatch):
    """On Windows, a file takes its permissions from the folder that it is made in, and keeps them when moved."""
    modes = []
    at_the_first_move(monkeypatch, lambda file, _: modes.append(file.parent.stat().st_mode))
    predict("a.tif")
    assert modes == [Path("out").stat().st_mode]


def test_a_rerun_analyses_only_what_has_changed(study):
    def analysed(*options):
        before = {path: path.stat().st_ino for path in study.glob("out/*/nuclei.parquet")}
        predict("a.tif", "b.tif", *options)
        return sorted(path.parent.name for path, number in before.items() if path.stat().st_ino != number)

    analysed()
    os.utime("a.tif", (0, 0))
    assert analysed("--geojson", "--tile-size", 512) == []
    assert Path("out/a/nuclei.geojson").exists()
    write_tiff(study / "a.tif", HE[200:296, :96])
    assert analysed() == ["a"]
    Path("out/b/heatmap.png").unlink()
    assert analysed() == ["b"]
    Path("list.csv").write_text("image,mpp,case\na,,B-1\nb,0.4,B-1\n")
    assert analysed("--manifest", "list.csv") == ["b"]
    assert pd.read_csv("out/cases.csv").images.tolist() == ["a; b"]
    assert analysed("--manifest", "list.csv", "--model", write_biased_model(study / "other.npz", 3)) == ["a", "b"]


def test_a_rerun_follows_the_threshold_and_the_regions(study):
    tumour = "--regions", write_tumour(study / "a.geojson")
    predict("a.tif", *tumour, "--min-tumour-nuclei", 0)
    assert summary(study / "out").verdict["a"] == "adequate"
    predict("a.tif", *tumour, "--min-tumour-nuclei", 5000)
    assert summary(study / "out").verdict["a"] == "inadequate"
    for width in (80, 40):
        predict("a.tif", "--regions", write_regions(study / "a.geojson", ("1", "", shapely.box(0, 0, width, 50))))
        assert summary(study / "out").analysed_mm2["a"] == pytest.approx(width * 50 / 4e6)


def test_other_criteria_or_another_calibration_rescore_the_stored_nuclei(study, monkeypatch):
    write_tiff(study / "a.tif", HE)
    Path("calibrated.npz").write_bytes(replace(load_model(), calibration={"purity": [0.5, 0.0]}).to_bytes())
    options = "a.tif", "--model", "calibrated.npz", "--threshold", 80, "--geojson"
    predict(*options, out="fresh")
    predict("a.tif")
    with monkeypatch.context() as patch:
        patch.setattr("cytomine_cellularity.slides.tiling.Grid.read", None)
        predict(*options)
    for name in ("summary.csv", "a/result.json", "a/nuclei.parquet", "a/nuclei.geojson"):
        assert Path("out", name).read_bytes() == Path("fresh", name).read_bytes()
    again, fresh = (np.asarray(Image.open(f"{out}/a/preview.jpg"), float) for out in ("out", "fresh"))
    assert np.abs(again - fresh).mean() < 3  # JPEG, saved twice


def test_a_server_rescores_without_fetching_a_tile(spring):
    spring.draw(shapely.box(0, 0, 320, 200), "Tumour")
    run(*spring.options(), "--min-tumour-nuclei", 0, "--max-annotations", 20)
    assert spring.properties()["purity_verdict"] == "adequate"
    spring.server.requests.clear()
    run(*spring.options(), "--min-tumour-nuclei", 5000, "--max-annotations", 20)
    assert (spring.count("GET", "window"), spring.properties()["purity_verdict"]) == (0, "inadequate")


def test_a_forgotten_pixel_size_is_taken_from_the_last_run_of_the_same_file(study):
    predict("plain.png", "--mpp", 0.4)
    for options in ((), ("--threshold", 30)):
        predict("plain.png", *options)
        assert summary(study / "out").analysed_mm2["plain"] == pytest.approx(96**2 * 0.16e-6, abs=1e-6)
    Image.fromarray(HE[100:196, :96]).save("plain.png")
    assert "no pixel size" in predict("plain.png", expect=1)


@pytest.mark.parametrize("moved", ["all", "a copy of all", "the slide", "the slide of 0.2.0"])
def test_a_moved_slide_counts_once(study, tmp_path, moved):
    predict("a.tif")
    if "0.2.0" in moved:
        stored = json.loads((file := Path("out/a/result.json")).read_text())
        stored["settings"].pop("file", None)
        file.write_text(json.dumps(stored | {"format_version": 2, "source": str(study / "a.tif")}))
    if "all" in moved:
        new = (shutil.copytree if "copy" in moved else shutil.move)(study, tmp_path / "archive")
        predict(new / "a.tif", out=(out := new / "out"))
    else:
        predict(shutil.move("a.tif", tmp_path), out=(out := study / "out"))
    assert summary(out).status.to_dict() == {"a": "ok"}


@pytest.mark.parametrize("has_failed_since", [False, True])
def test_another_slide_with_the_name_of_one_that_is_gone_gets_its_own_row(study, tmp_path, has_failed_since):
    predict("a.tif")
    if has_failed_since:
        Path("a.tif").write_bytes(b"")
        predict("a.tif", expect=1)
    Path("a.tif").unlink()
    predict(shutil.move("b.tif", tmp_path / "a.tif"))
    assert list(summary(study / "out").index) == ["a", "a-2"]


def test_the_draft_of_a_killed_run_is_cleared_by_the_next(study):
    code = "import os, pathlib; pathlib.Path.replace = lambda *_: os._exit(9); import cytomine_cellularity.__main__"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        subprocess.run([sys.executable, "-c", code, "predict", "a.tif", "--out", "out"], env=environment).returncode
        == 9
    )
    assert list(study.glob("out/.draft-*"))
    predict("b.tif")
    assert not list(study.glob("out/.draft-*"))


def test_unused_columns_and_folder_names_are_stored_nowhere(study):
    Path("list.csv").write_text("image,mpp,patient name\na,0.5,John Roe\nb,0.5,John Roe\ngone,0.5,John Roe\n")
    Path("drawn").mkdir()
    for name in ("a", "misnamed"):
        write_regions(study / f"drawn/{name}.geojson", ("1", "", shapely.box(0, 0, 90, 90)))
    images = [study / name for name in ("a.tif", "b.tif", "gone.tif")]
    predict(*images, "--manifest", study / "list.csv", "--regions", study / "drawn", expect=1)
    run("report", "out", "--manifest", study / "list.csv")
    assert summary(study / "out").message["b"].startswith("drawn ")
    stored = b"".join(path.read_bytes() for path in study.glob("out/**/*") if path.is_file())
    assert (b"John Roe" in stored, b"Jane Doe" in stored) == (False, False)
