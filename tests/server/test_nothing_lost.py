"""Training and the server lose nothing that people gave, and keep no stale number."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

from cytomine_cellularity.errors import CellularityError
from cytomine_cellularity.model import load_model, parse_model
from cytomine_cellularity.slides.local import ArraySlide
from cytomine_cellularity.training.calibration import ScoredArea, calibrate

from helpers import HE, predict, run, write_biased_model, write_tiff

SMALL = HE[:120, :220]
LINE = {"cellularity": [0.5, 0.05]}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Two images and their nuclei, and a calibrated model."""
    folder = tmp_path_factory.mktemp("labelled")
    images = [write_tiff(folder / "left.tif", HE[:, :256]), write_tiff(folder / "right.tif", HE[:, 256:])]
    for name, smallest_um2 in (("few", 18), ("many", 40)):
        rows = "image,x,y,label\n"
        for image in images:
            found = predict(image, folder / "out")[1]
            if name == "few":  # any training tips the calls that are near a tie
                found = found[found.filter(regex="^p_").max(axis=1) > 0.6]
            for nucleus in found.itertuples():
                label = "stromal" if nucleus.area_um2 < smallest_um2 else nucleus.label
                rows += f"{image.stem},{nucleus.x},{nucleus.y},{label}\n"
        (folder / f"{name}.csv").write_text(rows)
    (folder / "old.npz").write_bytes(replace(load_model(), calibration=LINE).to_bytes())
    return folder, images


@pytest.mark.parametrize(("changed", "fits"), [("few", True), ("many", False)])
def test_training_without_scores_keeps_the_calibration(labelled, tmp_path, changed, fits):
    (folder, images), new = labelled, tmp_path / "new.npz"
    output = run(
        "train", *images, "--annotations", folder / f"{changed}.csv", "--model", folder / "old.npz", "--out", new
    )
    assert load_model(new).calibration == LINE
    assert ("may no longer fit" not in output) == fits
    assert fits or "is not recommended" in output


@pytest.mark.parametrize("raw", [np.linspace(0.1, 0.7, 3), np.linspace(0.6, 0.65, 8)], ids=["few", "alike"])
def test_scores_that_give_no_line_keep_the_old_one(raw):
    areas = [ScoredArea(str(index), (0, 0), 0.5 * value + 0.05, value, value) for index, value in enumerate(raw)]
    assert calibrate(areas, LINE["cellularity"], {}).line == LINE["cellularity"]


def test_training_on_scores_alone_keeps_the_labels_and_survives_a_broken_image(labelled, tmp_path):
    (folder, images), first, second = labelled, tmp_path / "first.npz", tmp_path / "second.npz"
    run("train", *images, "--annotations", folder / "many.csv", "--out", first)
    (broken := tmp_path / "broken.tif").write_text("no picture")
    (scores := tmp_path / "scores.csv").write_text("image,score.purity.a\nleft,40%\nright,50%\nbroken,60%\n")
    output = run("train", *images, broken, "--manifest", scores, "--model", first, "--out", second, expect=1)
    assert "trained without the images that failed. The reasons are above, for: broken.tif" in output
    assert "there are 2" in output
    assert len(load_model(second).examples) == len(load_model(first).examples) > 100


def test_a_model_is_not_recommended_if_an_image_failed(labelled, tmp_path):
    folder, images = labelled
    (broken := tmp_path / "broken.tif").write_text("no picture")
    (labels := tmp_path / "labels.csv").write_text((folder / "many.csv").read_text() + "broken,5,5,malignant\n")
    output = run("train", *images, broken, "--annotations", labels, "--out", tmp_path / "new.npz", expect=1)
    assert "is better on held-out labels" in output
    assert "is not recommended" in output


def test_missing_values_on_a_server_are_blank_as_in_a_table(spring):
    spring.predict()
    for nucleus in spring.layer()[:20]:
        spring.draw(nucleus["_shape"].centroid, "Stroma")
    for rater, text in enumerate(("-", "NULL", "<NA>", "None", "?")):
        spring.note(spring.image, f"score.purity.{rater}", text)
    training = spring.train()
    assert (training.calibrations, len(training.model.examples)) == ({}, 20)


def test_whatever_decides_an_output_changes_the_digest_and_the_name():
    model = load_model()
    changed = [
        replace(model, patient_error=0.01),
        replace(model, scale_probe=[]),
        replace(model, method=replace(model.method, halo_px=model.method.halo_px + 32)),
        replace(model, reference=model.reference[::2]),
    ]
    saved = [parse_model(other.to_bytes(), "copy") for other in (model, *changed)]
    assert len({other.digest for other in saved}) == len({other.name for other in saved}) == len(saved)
    assert replace(model, title="other", origin={}, validation={}).digest == model.digest


def test_a_model_with_another_error_gives_a_new_interval_on_a_server(spring, tmp_path):
    spring.draw(shapely.box(0, 0, 320, 200), "Tumour")  # or doubt about malignancy would set the low end
    lows = []
    for error in (0.3, 0.01):
        (tmp_path / "model.npz").write_bytes(replace(load_model(), patient_error=error).to_bytes())
        spring.predict(model=tmp_path / "model.npz", max_annotations=0)
        lows.append(float(spring.properties()["purity_low_percent"]))
    assert lows[1] - lows[0] > 30


@pytest.mark.parametrize("undo_works", [True, False])
def test_an_edit_just_before_a_deletion_is_put_back(project, tmp_path, undo_works):
    project.predict(max_annotations=20)
    edited = []

    def edit_what_is_being_deleted(method, path):
        if method == "DELETE" and "/annotation/" in path and len(edited) < 2:
            (nucleus,) = (
                annotation for annotation in project.world.all("UserAnnotation") if f"/{annotation['id']}." in path
            )
            if edited:
                nucleus["_shape"] = nucleus["_shape"].buffer(-0.5, 1)
            else:
                nucleus["_terms"] = {project.terms["Exclude"]: [project.pathologist["id"]]}
            edited.append((nucleus["_shape"], dict(nucleus["_terms"])))
        return 403 if "undo" in path and not undo_works else None

    project.server.fault = edit_what_is_being_deleted
    for towards in (1, 2):
        project.predict(model=write_biased_model(tmp_path / "model.npz", towards), max_annotations=20)
        for shape, terms in edited:
            (found,) = (
                annotation
                for annotation in project.layer()
                if annotation["_shape"].centroid.distance(shape.centroid) < 3
            )
            assert found["_shape"].equals(shape)
            assert found["_terms"] == terms if undo_works else found["_terms"].keys() == terms.keys()
    assert len(edited) == 2


@pytest.fixture
def member_has_a_default(make_project, tmp_path):
    def make(further_images):
        project = make_project("community", rgb=SMALL)
        images = [project.world.add_image(f"{n}.svs", ArraySlide(SMALL, (0.5, 0.5))) for n in range(further_images)]
        model = write_biased_model(tmp_path / "model.npz", towards=3)
        run(*project.options(project.pathologist, "models"), "--add", model, "--default", 1)
        return project, images

    return make


def test_a_members_default_outlives_its_image_or_its_loss_is_said(member_has_a_default, tmp_path):
    project, (second, _) = member_has_a_default(2)
    project.world.remove(project.image)
    assert "* 1  model-1-" in run(*project.options(command="models"))
    project.world.remove(second)
    with pytest.raises(CellularityError, match="image that held it, may have been deleted"):
        project.predict(max_annotations=0)
    other = write_biased_model(tmp_path / "other.npz", towards=1)
    assert "is model 2" in run(*project.options(command="models"), "--add", other, "--default", 0)


def test_a_managers_run_moves_a_members_default_to_the_project(member_has_a_default):
    project, _ = member_has_a_default(0)
    project.world.add_image("later.svs", ArraySlide(SMALL, (0.5, 0.5)))
    project.predict(max_annotations=0)
    for image in project.world.all("ImageInstance"):
        project.world.remove(image)
    project.world.add_image("last.svs", ArraySlide(SMALL, (0.5, 0.5)))
    assert project.predict(max_annotations=0)[0].model.startswith("model-1-")


@pytest.mark.parametrize("cap", [0, 1], ids=["up to date", "analysed again"])
def test_a_score_that_a_person_edited_is_kept(spring, cap):
    region = spring.draw(shapely.box(0, 0, 200, 100), "ROI")
    spring.predict(max_annotations=0)
    ours = spring.properties()["purity_percent"]
    spring.world.all("Property", domainIdent=spring.image["id"], key="purity_percent")[0]["value"] = "35.0"
    spring.note(region, "purity_verdict", "too necrotic")
    spring.predict(max_annotations=cap)
    assert (spring.properties()["purity_percent"], spring.properties()["purity_percent.by_hand"]) == (ours, "35.0")
    assert spring.properties(region)["purity_verdict.by_hand"] == "too necrotic"


@pytest.mark.parametrize("stated", [None, 25400 / 72])
def test_forgetting_the_pixel_size_on_a_rerun_fails_no_image(spring, stated):
    spring.image |= {"physicalSizeX": stated, "physicalSizeY": stated}
    assert spring.predict(mpp=0.5, max_annotations=0) == spring.predict(max_annotations=0)
    assert spring.properties()["cellularity_status"] == "ok"
