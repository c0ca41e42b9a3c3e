"""Nuclei go up while tiles are still being analysed, and the scores before the other nuclei."""

import gzip
import json
import threading
import time

import numpy as np
import pytest
import shapely

from cytomine_cellularity.analysis.scan import Parallelism
from cytomine_cellularity.commands.predict import predict
from cytomine_cellularity.commands.project import ProjectInputs
from cytomine_cellularity.commands.project_sink import open_project
from cytomine_cellularity.errors import CellularityError
from cytomine_cellularity.server.locks import LOCK
from cytomine_cellularity.server.selection import EarlyFields

from helpers import tissue, write_biased_model

TALL, CAP = tissue(416, 1800), 1300
LAST_ROW = f"window-0-{1536 - 96}-"


def run_in_rows(project, meanwhile=lambda: None):
    """The last row of tiles comes only once nuclei have arrived. `meanwhile` may then return a fault for it."""
    waiting = threading.Lock()

    def fault(method, path):
        if LAST_ROW not in path:
            return None
        with waiting:
            for _ in range(3000):
                if len(project.layer()) >= 100:
                    return meanwhile()
                time.sleep(0.01)
        return 400

    project.server.fault = fault
    inputs = ProjectInputs(project.world.project["id"], max_annotations=CAP)
    try:
        with open_project(project.connect(), inputs, Parallelism(1, 512), None, lambda *_: None) as opened:
            return predict(*opened)
    finally:
        project.server.fault = lambda *_: None


@pytest.fixture
def tall(make_project):
    return make_project("community", rgb=TALL)


@pytest.fixture
def plain_outcome(make_project, monkeypatch):
    """Of a run that draws nothing before the end."""
    project = make_project("community", rgb=TALL)
    with monkeypatch.context() as patch:
        patch.setattr("cytomine_cellularity.server.head_start.HeadStart.add", lambda *_: None)
        inputs = ProjectInputs(project.world.project["id"], max_annotations=CAP)
        with open_project(project.connect(), inputs, Parallelism(1, 512), None, lambda *_: None) as opened:
            predict(*opened)
    return project.outcome()


def test_early_nuclei_are_among_the_final_ones_and_a_second_run_changes_nothing(tall, plain_outcome):
    shown = []
    run_in_rows(tall, lambda: shown.append(tall.properties()))
    assert shown[0].keys() == {"cellularity_status", LOCK} and shown[0]["cellularity_status"] == "running"
    assert tall.outcome() == plain_outcome
    assert CAP - 200 < len(tall.layer()) + len(tall.squares()) <= CAP
    assert tall.count("DELETE", "/annotation/") == 0
    before = tall.snapshot()
    tall.predict(max_annotations=CAP)
    assert tall.snapshot() == before


@pytest.mark.parametrize("is_killed", [False, True], ids=["a tile fails", "the job is killed"])
def test_an_analysis_that_stops_halfway_is_completed_by_the_next_run(tall, plain_outcome, is_killed):
    def stop():
        if is_killed:  # to the server, the end of all requests
            tall.server.fault = lambda *_: 401
        return 401

    with pytest.raises(CellularityError, match="cannot be read"):
        run_in_rows(tall, stop)
    assert tall.layer() and "purity_percent" not in tall.properties()
    assert tall.properties()["cellularity_status"].startswith("running" if is_killed else "failed")
    run_in_rows(tall)
    assert tall.outcome() == plain_outcome


def test_what_a_person_does_to_early_nuclei_stays(tall, tmp_path):
    done, person = [], tall.connect(tall.pathologist)

    def edit():
        if not done:
            deleted, noted = tall.layer()[:2]
            done.extend([deleted["_shape"], noted["id"]])
            person.delete(f"annotation/{deleted['id']}.json")
            tall.note(noted, "remark", "mitosis")

    run_in_rows(tall, edit)
    assert not any(item["_shape"].equals(done[0]) for item in tall.layer())
    tall.predict(model=write_biased_model(tmp_path / "a.npz", towards=3, by=0.1), max_annotations=CAP)
    assert done[1] in [item["id"] for item in tall.layer()]
    assert not any(item["_shape"].equals(done[0]) for item in tall.layer())


def test_early_nuclei_that_are_cleared_before_a_kill_stay_cleared(tall):
    cleared, person = [], tall.connect(tall.pathologist)

    def recorded_ids():
        newest = max(tall.world.all("AttachedFile"), key=lambda file: file["id"])
        return {entry["id"] for entry in json.loads(gzip.decompress(newest["_content"]))["predictions"]}

    def clear_and_kill():
        deadline = time.monotonic() + 30
        while None in (ids := recorded_ids()) and time.monotonic() < deadline:
            time.sleep(0.05)
        for item in (item for item in tall.layer() if item["id"] in ids or None in ids):
            cleared.append(item["_shape"].wkt)
            person.delete(f"annotation/{item['id']}.json")
        tall.server.fault = lambda *_: 401
        return 401

    with pytest.raises(CellularityError, match="cannot be read"):
        run_in_rows(tall, clear_and_kill)
    tall.predict(max_annotations=CAP)
    assert cleared and tall.layer() and not {item["_shape"].wkt for item in tall.layer()} & set(cleared)


def test_the_scores_come_before_the_annotations(spring):
    seen = []

    def look(method, path):
        if (method, path) == ("POST", "/api/annotation.json") and spring.count("GET", "window"):
            seen.append(spring.properties())

    spring.server.fault = look
    spring.predict(max_annotations=20)
    del seen[0][LOCK]
    assert seen[0] == spring.properties() | {"cellularity_status": "running"}


def test_a_score_that_is_typed_over_after_a_kill_during_the_upload_is_kept(spring):
    def kill(method, path):
        if (method, path) == ("POST", "/api/annotation.json") and spring.count("GET", "window"):
            spring.server.fault = lambda *_: 401

    spring.server.fault = kill
    with pytest.raises(CellularityError):
        spring.predict(max_annotations=20)
    spring.server.fault = lambda *_: None
    spring.world.all("Property", key="purity_percent")[0]["value"] = "55"
    spring.predict(max_annotations=20)
    assert {key: value for key, value in spring.properties().items() if "by_hand" in key} == {
        "purity_percent.by_hand": "55"
    }


def test_early_fields_are_whole_and_spread_and_the_same_however_they_are_counted():
    xy, searched = np.random.default_rng(0).uniform(0, 8000, (60_000, 2)), shapely.box(0, 0, 8000, 6000)
    at_once, in_rows, chosen = EarlyFields(searched, 0.5, 1800), EarlyFields(searched, 0.5, 1800), []
    early = xy[np.isin(at_once.count(xy), expected := at_once.newly_chosen())]
    for top in range(0, 8000, 700):
        in_rows.count(xy[(top <= xy[:, 1]) & (xy[:, 1] < top + 700)])
        chosen += in_rows.newly_chosen(top + 700)
    assert chosen == expected
    assert 1000 < len(early) <= 1200 and shapely.intersects_xy(searched, early).all()
    assert np.isin(xy // 400 @ [1, 100], early // 400 @ [1, 100]).sum() == len(early)
    assert np.ptp(early, axis=0).min() > 4000
    for nothing in (EarlyFields(searched, 0.5, 600), EarlyFields(shapely.Polygon(), 0.5, 1800)):
        assert (nothing.count(xy).max(), nothing.newly_chosen()) == (-1, [])
