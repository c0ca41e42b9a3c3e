import io
from unittest.mock import ANY

import numpy as np
import pandas as pd
import shapely
from PIL import Image

from cytomine_cellularity.model import load_model
from cytomine_cellularity.server.selection import choose_nuclei
from cytomine_cellularity.slides.local import ArraySlide
from cytomine_cellularity.vocabulary import meaning_of

from helpers import HE, nuclei, predict, run, summary, tissue, write_biased_model, write_tiff


def test_the_server_gets_what_the_disk_gets(project, tmp_path):
    row, expected = predict(write_tiff(tmp_path / "a.tif", HE[:200, :320]), tmp_path / "disk")
    run(*project.options(), "--out", tmp_path / "out")
    assert summary(tmp_path / "out").loc["case 1"].equals(row)
    assert project.properties() == {
        "cellularity_status": "ok",
        "cellularity_model": load_model().name,
        "analysed_mm2": "0.0160",
        "excluded_mm2": "0.0000",
        "purity_verdict": row.verdict,
        "cellularity_advice": f"{row.advice.capitalize()}. {row.advice_reason}",
        "cellularity_dna": ANY,
        "purity_dissection": "None: the image is narrower than 1 mm.",
        **{
            f"{name}_percent": f"{100 * row[name]:.1f}"
            for name in ("purity", "purity_low", "purity_high", "purity_area", "cellularity")
        },
        **{f"{name}_count": str(row[name]) for name in ("nuclei", "malignant", "benign", "lymphocyte", "stromal")},
    }
    files = project.files()
    assert len(pd.read_parquet(io.BytesIO(files["nuclei"]["_content"]))) == row.nuclei
    assert Image.open(io.BytesIO(files["heatmap"]["_content"])).format == "PNG"
    assert len(project.layer()) == len(expected)
    for annotation in project.layer():
        upright = shapely.transform(annotation["_shape"], lambda xy: np.column_stack([xy[:, 0], 200 - xy[:, 1]]))
        nucleus = expected.iloc[shapely.hausdorff_distance(upright, expected.geometry).argmin()]
        assert upright.hausdorff_distance(nucleus.geometry) < 0.5
        assert [meaning_of(project.world.get(term, "Term")["name"]) for term in annotation["_terms"]] == [nucleus.label]


def test_a_second_run_changes_nothing_and_reads_no_tile(project, tmp_path):
    first = project.predict()
    before, windows = project.snapshot(), project.count("GET", "window")
    assert project.predict(out=tmp_path) == first
    assert project.snapshot() == before
    assert project.count("GET", "window") == windows
    assert len(nuclei(tmp_path, "case 1")) == first[0].scores.nuclei


def test_what_was_removed_or_doubled_is_put_right(spring):
    spring.predict()
    before = spring.outcome()
    spring.note(spring.image, "purity_percent", "3")
    spring.connect().delete(f"attachedfile/{spring.files()['heatmap']['id']}.json")
    spring.predict()
    before[1]["purity_percent.by_hand"] = "3"
    assert spring.outcome() == before


def test_regions_are_pulled_and_get_their_own_scores(project):
    top_left = project.draw(shapely.box(0, 100, 160, 200), "ROI")
    project.draw(shapely.box(0, 0, 40, 200), "Exclude")
    project.note(top_left, "score.purity.first", "80")
    project.predict()
    shown, centres = (
        project.properties(top_left),
        shapely.centroid([annotation["_shape"] for annotation in project.layer()]),
    )
    assert (shown["analysed_mm2"], shown["excluded_mm2"], shown["score.purity.first"]) == ("0.0030", "0.0010", "80")
    assert int(shown["nuclei_count"]) == len(centres) > 10
    assert shown["purity_percent"] == project.properties()["purity_percent"]
    assert shapely.box(40, 100, 160, 200).buffer(2).contains(centres).all()


def test_changed_regions_are_analysed_again_and_old_scores_go(spring):
    region = spring.draw(shapely.box(0, 100, 160, 200), "ROI")
    spring.predict()
    kept = {annotation["id"] for annotation in spring.layer()}
    spring.connect().delete(f"annotation/{region['id']}/term/{spring.terms['ROI']}.json")
    spring.predict()
    assert spring.properties(region) == {}
    assert len(spring.layer()) == int(spring.properties()["nuclei_count"]) > 3 * len(kept)
    assert len(kept & {annotation["id"] for annotation in spring.layer()}) > len(kept) / 2


def test_a_reviewed_region_stands_in_for_its_original(project):
    region, person = project.draw(shapely.box(0, 0, 320, 200), "ROI"), project.connect(project.pathologist)
    person.post(f"imageinstance/{project.image['id']}/review.json", {})
    copy = person.post(f"annotation/{region['id']}/review.json", {})["reviewedannotation"]
    person.put(f"annotation/{copy['id']}.json", {"location": shapely.box(0, 0, 100, 100).wkt})
    project.predict()
    assert project.properties(copy)["analysed_mm2"] == project.properties()["analysed_mm2"] == "0.0025"


def test_a_score_that_becomes_undefined_is_removed(spring):
    spring.predict()
    spring.draw(shapely.box(0, 0, 320, 200), "Exclude")
    spring.predict()
    assert "purity_percent" not in spring.properties()
    assert (spring.properties()["nuclei_count"], spring.layer()) == ("0", [])


def test_above_the_cap_whole_fields_are_drawn_and_all_are_counted(make_project):
    project = make_project("current", rgb=tissue(1200, 700))
    project.predict(max_annotations=400)
    table = pd.read_parquet(io.BytesIO(project.files()["nuclei"]["_content"]))
    assert 350 < len(project.layer()) + len(project.squares()) <= 400
    assert int(project.properties()["nuclei_count"]) == len(table) > 1200


def test_chosen_fields_are_whole_and_reach_every_region():
    xy = np.random.default_rng(0).uniform(0, 8000, (60_000, 2))
    regions = [shapely.box(0, 0, 7600, 8000), shapely.box(7900, 7900, 8000, 8000)]
    chosen = choose_nuclei(xy, regions, 0.5, 2000, none := np.zeros(len(xy), bool))
    fields = pd.Series(chosen).groupby((xy // 400) @ [1, 100]).mean()
    assert 1800 < chosen.sum() <= 2000
    assert set(fields) == {0, 1}
    assert shapely.intersects_xy(regions[1], xy[chosen]).any()
    assert np.histogram2d(*xy[chosen].T, bins=2, range=[(0, 8000)] * 2)[0].min() > 0
    assert not choose_nuclei(xy, [], 0.5, 0, none).any()


def test_terms_are_found_beyond_the_first_page_and_created_only_when_needed(make_project, tmp_path):
    project = make_project("current", terms=[f"other {number}" for number in range(45)] + ["Tumor bed", "CANCER"])
    project.predict(model=write_biased_model(tmp_path / "a.npz", towards=0), max_annotations=3)  # too few for a sample
    assert {term for annotation in project.layer() for term in annotation["_terms"]} == {project.terms["CANCER"]}
    project.predict(model=write_biased_model(tmp_path / "b.npz", towards=2), max_annotations=3)
    assert [term["name"] for term in project.world.all("Term")][47:] == ["Lymphocyte"]


def test_a_two_class_project_gets_no_terms_for_further_classes(make_project, tmp_path):
    project = make_project("legacy", terms=["cancer", "non-cancer", "Look here next"])
    project.predict(model=write_biased_model(tmp_path / "a.npz", towards=3))
    assert {term for annotation in project.layer() for term in annotation["_terms"]} == {project.terms["non-cancer"]}
    assert {term["name"] for term in project.world.all("Term")[3:]} == {"Review sample", "Not a nucleus", "Cannot tell"}


def test_two_terms_that_fit_are_an_error_until_one_is_chosen(make_project):
    project = make_project("community", terms=["Tumour", "Cancer"])
    assert '"Tumour" (id' in run(*project.options(), expect=1)
    assert "no term with the id 1." in run(*project.options(), "--malignant-term", 1, expect=1)
    assert project.count("GET", "window") == 0
    for name in ("Cancer", "Tumour"):
        run(*project.options(), "--malignant-term", project.terms[name])
        assert sum(project.terms[name] in annotation["_terms"] for annotation in project.layer()) == int(
            project.properties()["malignant_count"]
        )


def test_our_nuclei_are_no_regions_under_a_shared_term(spring):
    spring.draw(shapely.box(0, 0, 150, 150), "Tumour")
    for _ in range(2):
        (result,) = spring.predict(terms={"roi": [spring.terms["Tumour"]]})
        assert len(result.regions) == 1


def test_an_image_without_a_pixel_size_fails_alone(project):
    unknown = project.world.add_image("unknown.png", ArraySlide(HE[:99]))
    assert "1 of 2 images failed" in run(*project.options(), expect=1)
    assert project.properties(unknown)["cellularity_status"].startswith("failed: The image has no pixel size")
    assert project.properties()["cellularity_status"] == "ok"
    run(*project.options(), "--images", unknown["id"], "--mpp", 0.5)
    assert project.properties(unknown)["cellularity_status"] == "ok"
    assert "no image with the id 7." in run(*project.options(), "--images", 7, expect=1)


def test_a_blind_project_shows_no_real_name_and_no_key(legacy, tmp_path):
    legacy.world.project["blindMode"] = True
    user = legacy.world.launch_job(legacy.world.manager)
    written = run(*legacy.options(user), "--out", tmp_path).encode()
    written += b"".join(path.read_bytes() for path in tmp_path.rglob("*.*"))
    written += repr(legacy.world.all("Job", "JobData", "Property")).encode()
    assert list(summary(tmp_path).index) == [str(legacy.image["baseImage"])]
    assert not [secret for secret in ("case 1", user["publicKey"], user["privateKey"]) if secret.encode() in written]


def test_a_finished_images_files_are_downloaded_only_to_be_kept(spring, tmp_path):
    spring.predict()
    table = f"attachedfile/{spring.files()['nuclei']['id']}/download"
    spring.predict()
    assert spring.count("GET", table) == 0
    spring.predict(out=tmp_path)
    assert spring.count("GET", table) == 1
