"""Predict, correct, train and predict again, on the server."""

import copy
import io
import re
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely

from cytomine_cellularity.demo.standin import GENERATIONS
from cytomine_cellularity.errors import CellularityError
from cytomine_cellularity.methods.examples import rows_by_label
from cytomine_cellularity.slides.local import ArraySlide

from helpers import HE, distances_to_nearest, run, tissue
from helpers.job import launch
from helpers.loop import SMALL_PX2, TERMS, correct_and_check, relabel, teach


@pytest.fixture
def lab(make_project, request):
    return make_project(getattr(request, "param", "community"), rgb=HE, terms=TERMS)


def place(annotation):
    """In µm from the top left, as models store labels."""
    centre = annotation["_shape"].centroid
    return centre.x / 2, (300 - centre.y) / 2


def label_at(model, annotation):
    near = np.linalg.norm(model.examples.xy_um - place(annotation), axis=1) < 2.5
    return next(iter(rows_by_label(model.examples.allowed[near]))) if near.any() else None


def review(lab, person, nucleus, term):
    if not lab.image["inReview"]:
        lab.connect(person).post(f"imageinstance/{lab.image['id']}/review.json", {})
    made = lab.connect(person).post(f"annotation/{nucleus['id']}/review.json", {"terms": [lab.terms[term]]})
    return lab.world.get(made["reviewedannotation"]["id"], "ReviewedAnnotation")


@pytest.mark.parametrize("lab", GENERATIONS, indirect=True)
@pytest.mark.parametrize("account", ["own keys", "member"])
def test_three_rounds_lose_no_work_and_learn_no_untouched_prediction(lab, account):
    first = lab.world.add_user("first", manager=account == "own keys")
    second, member = lab.pathologist, lab.world.add_user("member")
    work, touched, expected, layer = [], [], [], []

    def runner():
        if account == "own keys":
            return first
        return lab.world.launch_job(member) if lab.world.legacy else member

    for number, left in enumerate((0, 140, 280), 1):
        (result,) = lab.predict(user := runner())
        layer = lab.layer(user) or layer  # a legacy job that found everything up to date has no layer of its own
        if number == 1:
            untrained = result.scores.purity
            by_rule = np.mean([lab.terms["Tumour"] in n["_terms"] and n["_shape"].area >= SMALL_PX2 for n in layer])
        strip = [annotation for annotation in layer if left + 10 < annotation["_shape"].centroid.x < left + 130]
        loose = [
            annotation
            for annotation in strip
            if annotation["_shape"].centroid.y > 250 and lab.terms["Tumour"] in annotation["_terms"]
        ]
        tied, reviewed, outvoted, deleted = sorted(loose, key=lambda annotation: -annotation["_shape"].area)[:4]
        inside, drawn = correct_and_check(lab, first, layer, shapely.box(left, 0, left + 140, 240))
        drawn.append(relabel(lab, first, tied, "Lymphocyte"))
        drawn.append(lab.world.get(lab.draw(tied["_shape"].centroid, "Benign", second)["id"], "UserAnnotation"))
        drawn.append(review(lab, second, reviewed, "Benign"))
        drawn += [relabel(lab, first, outvoted, "Lymphocyte"), review(lab, second, outvoted, "Stroma")]
        expected += [(tied, None), (reviewed, "benign"), (outvoted, "stromal")]
        expected += [
            (annotation, "stromal")
            for annotation in inside
            if annotation["_shape"].area < SMALL_PX2 and annotation in drawn
        ]
        if deleted["class"].endswith("UserAnnotation"):
            lab.connect(second).delete(f"annotation/{deleted['id']}.json")
            expected.append((deleted, "not a nucleus"))
        work += copy.deepcopy([*inside, *drawn, reviewed, outvoted])
        touched += [*inside, tied, reviewed, outvoted, *([deleted] if expected[-1][0] is deleted else [])]

        training = lab.train(runner())
        model = training.model
        assert model.title == f"model-{number}"
        assert distances_to_nearest(model.examples.xy_um, [place(annotation) for annotation in touched]).max() < 0.5
        assert len(touched) - number >= len(model.examples) >= len(touched) - 2 * number
        assert [label_at(model, annotation) for annotation, _ in expected] == [label for _, label in expected]
        assert [(pair.first, pair.second, pair.shared, pair.agreed) for pair in training.pairs] == [
            ("first", "pathologist", 2 * number, 0)
        ]

    (last,) = lab.predict(runner())
    assert last.model.startswith("model-")
    # It nears the annotators' purity by more than the 3 points that resampling alone may change.
    assert abs(last.scores.purity - by_rule) < abs(untrained - by_rule) - 0.03
    stored = {
        annotation["id"]: annotation
        for annotation in lab.world.all("UserAnnotation", "AlgoAnnotation", "ReviewedAnnotation")
    }
    assert [stored.get(annotation["id"]) for annotation in work] == work
    holders = {
        file["domainIdent"] for file in lab.world.all("AttachedFile") if re.search("model|training", file["filename"])
    }
    assert holders == {(lab.world.project if account == "own keys" else lab.image)["id"]}


def test_predictions_alone_teach_nothing(project):
    project.predict()
    project.note(project.layer()[0], "remark", "unsure")
    project.predict(max_annotations=0)
    with pytest.raises(CellularityError, match="nothing to learn"):
        project.train()


def nothing_to_learn(lab):
    with pytest.raises(CellularityError, match="nothing to learn") as error:
        lab.train()
    return str(error.value)


def test_clearing_an_area_teaches_nothing_then_or_later(lab):
    lab.predict()
    for annotation in lab.layer():
        if annotation["_shape"].centroid.x < 150:
            lab.world.remove(annotation)
    assert "Predictions deleted along with those around them" in nothing_to_learn(lab)
    lab.predict(max_annotations=4000)
    nothing_to_learn(lab)
    assert min(annotation["_shape"].centroid.x for annotation in lab.layer()) >= 150


def test_predictions_whose_record_is_lost_are_still_no_labels(lab):
    lab.predict()
    lab.world.remove(lab.files()["record"])
    nothing_to_learn(lab)
    lab.draw(shapely.box(0, 0, 100, 100), "ROI")
    lab.predict(lab.world.add_user("other", manager=True))
    nothing_to_learn(lab)


def test_an_upload_under_way_teaches_nothing(lab):
    lab.server.fault = lambda method, path: 401 if lab.layer() else None
    with pytest.raises(CellularityError):
        lab.predict()
    late = lab.layer()
    for annotation in late:
        lab.world.remove(annotation)

    def arrive_after_the_history_is_read(method, path):
        if lab.count("GET", "annotation.json") == 2:
            for annotation in late:
                lab.world.add("UserAnnotation", **annotation)

    lab.server.requests.clear()
    lab.server.fault = arrive_after_the_history_is_read
    nothing_to_learn(lab)
    assert len(lab.layer()) == len(late) > 0


def test_checked_counts_from_when_it_was_drawn_or_given_its_term(lab):
    early, roi = lab.draw(shapely.box(0, 0, 200, 300), "Checked"), lab.draw(shapely.box(0, 0, 500, 300), "ROI")
    lab.predict()
    review(lab, lab.pathologist, early, "Checked")
    nothing_to_learn(lab)
    lab.connect(lab.pathologist).post(f"annotation/{roi['id']}/term/{lab.terms['Checked']}.json", {})
    assert len(lab.train().model.examples) == len(lab.layer())


def test_a_region_corrects_the_predictions_under_a_checked_one(lab):
    lab.predict()
    for term in ("Benign", "Checked"):
        lab.draw(shapely.box(250, 0, 500, 300), term)
    labels = lab.train().model.origin["labels"]
    assert ("malignant" in labels, labels["benign"] > 100) == (False, True)


@pytest.mark.parametrize("lab", GENERATIONS, indirect=True)
def test_a_term_that_is_no_class_or_none_at_all_confirms_and_deletes_nothing(lab):
    lab.predict()
    lab.terms["Macrophage"] = lab.world.add_term("Macrophage")["id"]
    reviewed, stripped = lab.layer()[100], lab.layer()[200]
    review(lab, lab.pathologist, reviewed, "Macrophage")
    lab.connect().delete(f"annotation/{stripped['id']}/term/{next(iter(stripped['_terms']))}.json")
    lab.draw(shapely.box(0, 0, 500, 300), "Checked")
    training = lab.train()
    assert (label_at(training.model, reviewed), label_at(training.model, stripped)) == (None, None)
    assert [note for note in training.notes if "left out" in note] == [
        'Annotations whose term "Macrophage" names no class (see --label): 1 left out.',
    ]
    assert label_at(lab.train(labels={"macrophage": "stromal"}).model, reviewed) == "stromal"


def test_training_on_one_image_keeps_what_the_others_taught(lab):
    teach(lab)
    first = lab.train().model
    lab.image = lab.world.add_image("second.svs", ArraySlide(HE, (0.5, 0.5)))
    lab.draw(shapely.Point(187, 126), "Benign")
    assert len(lab.train(images=[lab.image["id"]]).model.examples) == len(first.examples) + 1


def test_deleted_false_nuclei_are_learned(lab):
    lab.predict()
    false = [annotation for annotation in lab.layer() if annotation["_shape"].area < 120]
    for annotation in false:
        lab.connect(lab.pathologist).delete(f"annotation/{annotation['id']}.json")
    lab.draw(shapely.box(0, 0, 500, 300), "Checked")
    before = int(lab.properties()["nuclei_count"])
    assert lab.train().model.origin["labels"]["not a nucleus"] == len(false)
    assert before - len(false) * 1.3 < lab.predict(model_number=1)[0].scores.nuclei < before - len(false) / 4


def test_suggested_fields_bring_their_nuclei_even_above_the_cap(make_project):
    lab = make_project("current", rgb=tissue(1200, 700), terms=TERMS)
    lab.predict(max_annotations=300)
    table = pd.read_parquet(io.BytesIO(lab.files()["nuclei"]["_content"]))
    drawn = shapely.get_coordinates(shapely.centroid([annotation["_shape"] for annotation in lab.layer()]))
    fields = shapely.union_all([annotation["_shape"] for annotation in lab.suggestions()])
    wanted = table[shapely.intersects_xy(fields, table.x, 700 - table.y)]
    assert (len(lab.suggestions()), len(drawn) <= 300, len(wanted) > 50) == (4, True, True)
    assert distances_to_nearest(np.column_stack([wanted.x, 700 - wanted.y]), drawn).max() < 5


def test_a_suggested_field_becomes_checked_by_a_term_and_is_not_suggested_again(lab):
    lab.predict()
    field = lab.suggestions()[0]
    inside = [annotation for annotation in lab.layer() if field["_shape"].intersects(annotation["_shape"].centroid)]
    lab.connect(lab.pathologist).post(f"annotation/{field['id']}/term/{lab.terms['Checked']}.json", {})
    lab.predict(max_annotations=4000)
    assert [annotation["_shape"].equals(field["_shape"]) for annotation in lab.suggestions()].count(True) == 1
    assert len(lab.suggestions()) == 5
    model = lab.train().model
    assert (len(model.examples), model.origin["annotators"]) == (len(inside), {"pathologist": len(inside)})


def test_only_the_chosen_users_and_the_review_count_and_only_their_tiles_are_read(make_project):
    lab = make_project("legacy", rgb=np.pad(HE, ((0, 0), (0, 6000), (0, 0)), "wrap"), terms=TERMS)
    other, spots = (
        lab.world.add_user("other"),
        [shapely.Point(x, 300 - y) for x, y in ((187, 174), (310, 119), (259, 229))],
    )
    lab.draw(spots[0], "Benign")
    lab.draw(spots[1], "Stroma", other)
    review(lab, other, lab.draw(spots[2], "Stroma", other), "Lymphocyte")
    assert lab.train(users=[lab.pathologist["id"]]).model.origin["labels"] == {"benign": 1, "lymphocyte": 1}
    assert max(int(path.split("-")[1]) for _, path in lab.server.requests if "window" in path) < 500
    assert lab.count("GET", "preview") == 0


def test_a_project_with_two_terms_gets_a_two_class_model(make_project):
    lab = make_project("community", rgb=HE, terms=("Tumour", "non-cancer", "Checked", "Look here next"))
    lab.terms["Stroma"] = lab.terms["non-cancer"]
    teach(lab)
    assert lab.train().model.two_class
    lab.predict()
    assert (lab.properties().keys() & {"stromal_count", "malignant_count"}, len(lab.world.all("Term"))) == (
        {"malignant_count"},
        4 + 3,  # and those of the review
    )


def test_training_again_stores_nothing_and_anyone_can_go_back(lab, make_project, tmp_path):
    teach(lab)
    output, before = run(*lab.options(command="train")), lab.snapshot()
    assert "Model 1 is now the project's default" in output
    assert "No model is stored" in run(*lab.options(command="train"), "--out", tmp_path / "same.npz")
    assert lab.snapshot() == before
    assert re.search(
        r"\* 1  model-1-\w+, on the project: trained 20.* by manager, from \d+ labels",
        run(*lab.options(command="models")),
    )

    assert f"noted on image {lab.image['id']}" in run(*lab.options(lab.pathologist, "models"), "--default", 0)
    assert lab.predict()[0].model.startswith("network-")
    (pointer,) = lab.world.all("Property", domainIdent=lab.world.project["id"])
    lab.connect().put(
        f"domain/{lab.world.project['class']}/{pointer['domainIdent']}/property/{pointer['id']}.json",
        pointer | {"value": "1"},
    )
    (result,) = lab.predict()
    assert result.model.startswith("model-1-")
    assert "no model 7" in run(*lab.options(command="models"), "--default", 7, expect=1)

    run(*lab.options(command="models"), "--export", 1, tmp_path / "one.npz")
    elsewhere = make_project("current", rgb=HE, terms=TERMS)
    run(*elsewhere.options(command="models"), "--add", tmp_path / "one.npz", "--default", 1)
    # The first project has a note on its corrections, which lie on nuclei of the sample to review.
    assert elsewhere.predict()[0].scores == replace(result.scores, notes=[])
    assert elsewhere.properties()["cellularity_model"] == result.model


def test_a_damaged_default_is_an_error_and_can_be_left(lab):
    teach(lab)
    lab.train()
    next(file for file in lab.world.all("AttachedFile") if "model" in file["filename"])["_content"] = b"damaged"
    assert "Model 1 is damaged" in run(*lab.options(), expect=1)
    run(*lab.options(command="models"), "--default", 0)
    assert lab.predict()[0].model.startswith("network-")


def test_scored_regions_calibrate_the_default(lab):
    regions = []
    for index in range(6):
        rgb = np.pad(HE[: 80 + 24 * index, :200], ((0, 120 - 24 * index), (0, 0), (0, 0)), constant_values=240)
        lab.image = lab.world.add_image(f"{index}.svs", ArraySlide(rgb, (0.5, 0.5)))
        regions.append(lab.draw(shapely.box(0, 0, 200, 200), "ROI"))
        lab.note(lab.image, "patient", f"P{index // 2}")
    lab.predict(max_annotations=0)
    scores = [float(lab.properties(region)["cellularity_percent"]) / 2 + 5 for region in regions]
    for region, score in zip(regions, scores, strict=True):
        lab.note(region, "score.cellularity.first", f"{score}%")
    lab.note(lab.image, "score.ki67", "high")
    regions[-1] = review(lab, lab.pathologist, regions[-1], "ROI")
    calibration = lab.train().calibrations["cellularity"]
    assert (calibration.held_out_by, calibration.areas) == ("patient", 6)
    lab.predict(max_annotations=0)
    assert [float(lab.properties(region)["cellularity_percent"]) for region in regions] == pytest.approx(
        scores, abs=0.2
    )


@pytest.mark.parametrize("lab", ["legacy"], indirect=True)
def test_the_form_launches_training_and_the_report_links_to_disputes(lab):
    teach(lab)
    disputed = max(lab.layer(), key=lambda annotation: annotation["_shape"].area)
    points = [
        lab.draw(disputed["_shape"].centroid, term, lab.world.add_user(term)) for term in ("Benign", "Lymphocyte")
    ]
    lab.world.project["blindMode"] = True
    job, command = launch(lab, train="true")
    subprocess.run(command, check=True)
    assert (job["status"], job["statusComment"].startswith("Model 1 is now the project's default")) == (3, True)
    page = lab.world.all("JobData", job=job["id"])[0]["_content"].decode()
    link = f"{lab.server.host}/#/project/{lab.world.project['id']}/image/{lab.image['id']}/annotation/{points[0]['id']}"
    assert (f'href="{link}"' in page, "by manager" in page, "case 1" in page) == (True, True, False)


@pytest.mark.parametrize("lab", ["legacy"], indirect=True)
def test_a_member_who_may_write_nowhere_gets_the_model_on_the_job(lab):
    teach(lab)
    lab.world.project["isRestricted"] = True
    lab.train(user := lab.world.launch_job(lab.pathologist))
    assert "attached to the job" in lab.world.get(user["job"], "Job")["statusComment"]
    assert [file["filename"] for file in lab.world.all("JobData")] == ["model.npz", "training.html"]
