"""`report` on the stand-in server."""

import gzip
import io
import json

import pandas as pd
import pytest
import shapely

from cytomine_cellularity.analysis.cases import residual_cancer_burden
from cytomine_cellularity.slides.local import ArraySlide

from helpers import HE, run, write_biased_model

FILES = {"report", "summary", "regions", "outlines", "cases"}


def report(project, *options, user=None, expect=0):
    return run(*project.options(user, "report"), *options, expect=expect)


def attached(project, item=None):
    """By name without the digest."""
    stored = project.world.all("AttachedFile", domainIdent=(item or project.world.project)["id"])
    files = {image["filename"].split("-", 1)[1].rpartition("-")[0]: image["_content"] for image in stored}
    assert len(files) == len(stored), "a file is doubled"
    return files


def table(project, name):
    return pd.read_csv(io.BytesIO(attached(project)[name]), index_col=0)


def add_image(project, name, mpp=(0.5, 0.5)):
    return project.world.add_image(name, ArraySlide(HE[:120, :160], mpp))


def with_a_bed(project):
    project.terms["Tumour bed"] = project.world.add_term("Tumour bed")["id"]
    bed = project.draw(shapely.box(0, 0, 300, 200), "Tumour bed")
    project.predict(max_annotations=10)
    return bed


def test_every_image_is_listed_without_reading_pixels_and_a_second_run_changes_nothing(project, tmp_path):
    add_image(project, "no size.png", None)
    run(*project.options(), "--max-annotations", 10, expect=1)
    add_image(project, "=cmd().svs")
    before = project.snapshot()
    project.server.requests.clear()

    outcome = report(project, "--out", tmp_path)
    summary, files, shown = table(project, "summary"), attached(project), project.properties(project.world.project)
    assert "3 images" in outcome
    assert "attached to the project" in outcome
    assert summary.status.to_dict() == {"'=cmd()": "not analysed", "case 1": "ok", "no size": "failed"}
    assert "no pixel size" in summary.message["no size"]
    assert f"{100 * summary.purity['case 1']:.1f}" == project.properties()["purity_percent"]
    assert shown["cellularity_report_median_purity_percent"] == project.properties()["purity_percent"]
    assert [shown[f"cellularity_report_{key}"] for key in ("images", "failed", "not_analysed")] == ["3", "1", "1"]
    assert files == {file.stem: file.read_bytes() for file in tmp_path.glob("[!.]*")}
    assert files.keys() == FILES
    page, link = files["report"].decode(), f"/project/{project.world.project['id']}/image/{project.image['id']}"
    assert f'href="{project.server.host}{"" if project.world.current else "/#"}{link}"' in page
    assert page.count("data:image/jpeg") == 1
    assert project.count("GET", "window") + project.count("GET", "preview") == 0

    once = project.snapshot()
    on_images = [image for image in once if image.get("domainIdent") != project.world.project["id"]]
    assert [image for image in on_images if image != project.files()["sheet"]] == before
    report(project)
    assert project.snapshot() == once


def test_each_change_makes_a_result_out_of_date_until_it_is_undone(spring, tmp_path):
    def state():
        report(spring)
        return tuple(table(spring, "summary").loc["case 1", ["status", "message"]])

    spring.draw(shapely.box(0, 0, 200, 200), "ROI")
    spring.predict(max_annotations=10)
    spring.draw(shapely.box(0, 0, 50, 50), "Checked")
    assert state()[0] == "ok"

    fold = spring.draw(shapely.box(0, 0, 50, 50), "Exclude")
    assert state() == ("out of date", "Its regions have changed.")
    assert "cellularity_report_median_purity_percent" not in spring.properties(spring.world.project)
    spring.connect(spring.pathologist).delete(f"annotation/{fold['id']}.json")

    spring.image["physicalSizeX"] = 0.25
    assert state() == ("out of date", "Analysed at 0.5 µm a pixel, but the pixel size is 0.25.")
    spring.image["physicalSizeX"] = 0.5

    run(*spring.options(command="models"), "--add", write_biased_model(tmp_path / "model.npz", 0), "--default", 1)
    assert ", not model-1-" in state()[1]
    report(spring, "--model-number", 0)
    assert table(spring, "summary").status["case 1"] == "ok"


def test_a_record_of_the_first_release_is_out_of_date_and_a_damaged_one_fails_alone(spring):
    damaged = add_image(spring, "damaged.svs")
    spring.predict(max_annotations=10)
    stored = json.loads(gzip.decompress(spring.files()["record"]["_content"]))
    finished, result = stored["finished"], stored["finished"]["result"]
    del finished["regions"], finished["files"]["preview.jpg"]
    finished["result"] = {key: result[key] for key in ("image", "model", "regions", "suggestions", "failure")} | {
        "scores": dict(list(result["scores"].items())[:12]),
        "settings": {"version": "0.1.0", "mpp": [0.5, 0.5], "tile_px": 1024, "size_px": [320, 200]},
    }
    spring.files()["record"]["_content"] = gzip.compress(json.dumps(stored | {"format_version": 1}).encode())
    for file in spring.world.all("AttachedFile", domainIdent=damaged["id"]):
        file["_content"] = b"?"
    report(spring)
    summary = table(spring, "summary")
    assert summary.status.to_dict() == {"case 1": "out of date", "damaged": "failed"}
    assert summary.nuclei["case 1"] == result["scores"]["nuclei"]
    assert "older version" in summary.message["case 1"]
    assert b"No picture is stored" in attached(spring)["report"]


def test_burden_follows_the_properties_as_they_are_when_reporting(spring):
    spring.draw(shapely.box(0, 0, 300, 200), "Tumour")  # or the model's doubt would add to the message
    with_a_bed(spring)
    for key, value in {"Case": "B-1", "Nodes positive": "2", "metastasis_mm": "3 mm", "Bed (mm)": "20 x 10"}.items():
        spring.note(spring.image, key, value)
    report(spring)
    expected = residual_cancer_burden((20, 10), table(spring, "regions").cellularity.iloc[0], 0, 2, 3)
    assert table(spring, "cases").rcb["B-1"] == pytest.approx(expected, abs=1e-4)

    spring.note(spring.image, "nodes_positive", "3")
    report(spring)
    assert table(spring, "cases").message["B-1"] == 'nodes_positive is "2 or 3". Write a count, like 2.'


def test_a_report_on_chosen_images_sees_the_whole_case_and_leaves_the_projects_report(spring):
    with_a_bed(spring)
    for image in (spring.image, add_image(spring, "second.svs")):
        for key, value in {"case": "B-1", "nodes_positive": "0", "bed_mm": "20 x 10"}.items():
            spring.note(image, key, value)
    report(spring)
    files, shown = attached(spring), spring.properties(spring.world.project)
    report(spring, "--images", spring.image["id"])
    assert attached(spring).items() >= files.items()
    assert spring.properties(spring.world.project) == shown
    assert list(table(spring, "selection-summary").index) == ["case 1"]
    assert table(spring, "selection-cases").message["B-1"] == "second is not analysed."


def test_scores_on_images_and_regions_are_compared_with_the_model_once_there_are_six(spring):
    for left in range(0, 300, 50):
        spring.note(spring.draw(shapely.box(left, 0, left + 50, 200), "ROI"), "score.cellularity.anna", "100%")
    spring.predict(max_annotations=0)
    spring.note(spring.image, "score.purity.anna", "0%")
    report(spring)
    page, scores = attached(spring)["report"].decode(), table(spring, "regions")
    distance = 1 - scores.cellularity.mean()
    assert f'<td>Model and anna</td><td class="n">6</td><td class="n">{100 * distance:.1f}</td>' in page
    assert "scored the purity of 1 area." in page
    assert "Agreement with pathologists: purity" not in page


def test_a_blind_project_shows_blinded_names_even_to_a_manager(spring):
    spring.predict(max_annotations=10)
    spring.world.project["blindMode"] = True
    assert "case 1" not in report(spring)
    assert not any(b"case 1" in content for content in attached(spring).values())
    assert list(table(spring, "summary").index) == [spring.image["baseImage"]]


def test_a_member_is_told_where_the_report_is(spring, tmp_path):
    outcome = report(spring, user=spring.pathologist)
    assert f"attached to image {spring.image['id']}; only a manager" in outcome
    assert (attached(spring), attached(spring, spring.image).keys()) == ({}, FILES)
    spring.world.project["isReadOnly"] = True
    add_image(spring, "new.svs")
    assert "--out" in report(spring, user=spring.pathologist, expect=1)
    assert f"a copy is in {tmp_path}" in report(spring, "--out", tmp_path, user=spring.pathologist)
    assert b"new" in (tmp_path / "summary.csv").read_bytes()


def test_a_legacy_job_carries_the_report_and_its_outcome(legacy):
    user = legacy.world.launch_job(legacy.world.manager)
    outcome, job = report(legacy, user=user), legacy.world.get(user["job"], "Job")
    assert (job["status"], job["statusComment"]) == (3, outcome.strip())
    assert {file["filename"].split(".")[0] for file in legacy.world.all("JobData", job=job["id"])} == FILES


def test_results_that_cannot_be_fetched_fail_the_job_and_leave_the_last_report(legacy):
    legacy.predict(max_annotations=10)
    report(legacy)
    before, user = legacy.snapshot(), legacy.world.launch_job(legacy.world.manager)
    legacy.server.fault = lambda method, path: 403 if path.endswith("/download") else None
    report(legacy, user=user, expect=1)
    assert (legacy.world.get(user["job"], "Job")["status"], legacy.snapshot()) == (4, before)


def test_our_own_nuclei_are_no_changed_regions_where_one_term_serves_for_both(spring):
    options = "--region-terms", spring.terms["Tumour"]
    run(*spring.options(), *options, "--max-annotations", 20)
    assert any(spring.terms["Tumour"] in image["_terms"] for image in spring.layer())
    report(spring, *options)
    assert table(spring, "summary").status["case 1"] == "ok"
