"""A review in Cytomine's own web UI, on the stand-in."""

import pandas as pd
import pytest
import shapely

from cytomine_cellularity.analysis.review import Answer, Review
from cytomine_cellularity.classes import LYMPHOCYTE, MALIGNANT
from cytomine_cellularity.commands.project_review import ProjectDesk
from cytomine_cellularity.slides.local import ArraySlide

from helpers import HE, run, summary, write_biased_model


@pytest.fixture
def model(tmp_path):
    return write_biased_model(tmp_path / "model.npz", MALIGNANT)


def term(project, name):
    return project.world.all("Term", name=name)[0]["id"]


def squares(project, image=None):
    drawn = project.world.all("UserAnnotation", "AlgoAnnotation", image=(image or project.image)["id"])
    return [item for item in drawn if term(project, "Review sample") in item["_terms"]]


def put_points(project, name, chosen, user=None):
    user = user or project.pathologist
    alike = {"user": user["id"], "term": [term(project, name)]}
    body = [alike | {"image": item["image"], "location": item["_shape"].centroid.wkt} for item in chosen]
    project.connect(user).post("annotation.json", body)


def test_the_sample_stays_within_the_cap(spring, model):
    spring.predict(model=model, max_annotations=40)
    assert len(squares(spring)) == 10 and 0 < len(spring.layer()) <= 30


@pytest.mark.parametrize("command", ["predict", "report"])
def test_answers_are_taken_in_without_a_tile(project, model, tmp_path, command):
    project.predict(model=model, max_annotations=160)
    put_points(project, "Stroma", squares(project)[:36])
    put_points(project, "Cannot tell", squares(project)[36:])
    tiles, cap = project.count("GET", "window-"), ["--max-annotations", 160] * (command == "predict")
    run(*project.options(command=command), "--model", model, "--out", tmp_path / "out", *cap)
    shown, row = project.properties(), summary(tmp_path / "out").iloc[0]
    assert (shown["purity_percent"], row.purity, row.basis, row.reviewed) == ("0.0", 0, "reviewed", 40)
    assert "40 answers" in shown["purity_basis"] and float(shown["purity_model_percent"]) > 80
    assert project.count("GET", "window-") == tiles
    before = project.outcome()
    project.predict(model=model, max_annotations=160)
    assert project.outcome() == before


def test_terms_on_the_squares_answer_too_but_accepting_the_models_calls_does_not(spring, model):
    spring.predict(model=model, max_annotations=400)
    person = spring.connect(spring.pathologist)
    person.post(f"imageinstance/{spring.image['id']}/review.json", {})
    for nucleus in spring.layer():
        person.post(f"annotation/{nucleus['id']}/review.json", {})
    assert spring.predict(model=model, max_annotations=400)[0].scores.reviewed == 0
    for square in squares(spring):
        person.post(f"annotation/{square['id']}/term/{term(spring, 'Stroma')}.json", {})
    put_points(spring, "Tumour", squares(spring)[:5], spring.world.add_user("second"))
    scores = spring.predict(model=model, max_annotations=400)[0].scores
    assert (scores.reviewed, scores.purity) == (len(squares(spring)), 0)
    assert "pathologist and second disagree on 5 of the 5" in spring.properties()["purity_basis"]


def test_answers_keep_their_sample_under_a_new_model_and_test_the_next(spring, model, tmp_path):
    spring.predict(max_annotations=160)
    asked = {item["id"] for item in squares(spring)}
    put_points(spring, "Stroma", squares(spring))
    (result,) = spring.predict(model=write_biased_model(tmp_path / "other.npz", LYMPHOCYTE), max_annotations=160)
    assert result.scores.reviewed == 40 and {item["id"] for item in squares(spring)} == asked
    assert spring.train().model.examples.complete.sum() == 40


def test_the_page_and_the_web_ui_are_one_record(spring, model, tmp_path):
    spring.predict(model=model, max_annotations=80)
    key = str(spring.image["id"])
    with spring.opened(spring.pathologist) as (source, _):
        desk = ProjectDesk(source, tmp_path)
        x, y = desk.read(key)[0].sample.xy[0]
        for label, terms in (("malignant", ["Tumour"]), ("stromal", ["Stroma"]), ("", [])):
            desk.add(key, Review(answers=[Answer(x, y, label, desk.reviewer)]))
            own = spring.layer(spring.pathologist)
            assert [[*item["_terms"]] for item in own] == [[term(spring, name)] for name in terms]
            assert all(item["_shape"].distance(shapely.Point(x, 200 - y)) < 0.01 for item in own)
        put_points(spring, "Stroma", squares(spring))
        assert desk.worklist()[key].result.scores.reviewed == 20


def test_a_projects_reviews_set_the_interval_of_its_other_images(spring, model, tmp_path):
    reviewed = [spring.world.add_image(f"{name}.svs", ArraySlide(HE[:160, :260], (0.5, 0.5))) for name in "abcde"]
    spring.predict(model=model, max_annotations=120)
    before = float(spring.properties()["purity_low_percent"])
    for image in reviewed:
        put_points(spring, "Stroma", squares(spring, image))
    run(*spring.options(command="report"), "--model", model, "--out", tmp_path / "out")
    shown = spring.properties()
    assert before > 50 and shown["purity_low_percent"] == "0.0" and "5 reviewed patients" in shown["purity_basis"]
    assert pd.read_csv(tmp_path / "out" / "summary.csv").set_index("image").purity_low["case 1"] == 0
    spring.predict(model=model, max_annotations=120)
    assert spring.properties() == shown
