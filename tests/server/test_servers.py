"""What must hold on every server. It runs on the stand-in, or on the real Cytomine that docs/servers.md describes."""

import time
from collections import Counter
from functools import partial

import imagecodecs
import numpy as np
import pytest
import requests
import shapely

from cytomine_cellularity.analysis.scan import Parallelism
from cytomine_cellularity.analysis.verdict import ADEQUATE, INADEQUATE
from cytomine_cellularity.classes import MALIGNANT
from cytomine_cellularity.commands.project import Project, ProjectInputs
from cytomine_cellularity.commands.project_review import ProjectDesk
from cytomine_cellularity.model import load_model
from cytomine_cellularity.outputs.folder import MEASUREMENT
from cytomine_cellularity.parallel import concurrently
from cytomine_cellularity.server.annotations import ImageAnnotations
from cytomine_cellularity.server.connection import Patience, ServerError
from cytomine_cellularity.server.locks import ImageLock, LockLostError
from cytomine_cellularity.server.metadata import Domain, changed_ms, read_file
from cytomine_cellularity.server.slide import ServerSlide
from cytomine_cellularity.server.terms import Terms
from cytomine_cellularity.slides.slide import Box, resized
from cytomine_cellularity.web.app import ReviewServer

from helpers import HE, predict, read_slide, tissue, write_biased_model, write_tiff
from helpers.servers import SERVERS, throw_away_project

RGB = HE[:160, :260]
NUCLEUS_TERMS = "Tumour", "Benign", "Lymphocyte", "Stroma"


@pytest.fixture(params=SERVERS)
def lab(request):
    with throw_away_project(request.param) as lab:
        yield lab


@pytest.fixture
def file(tmp_path):
    return write_tiff(tmp_path / "case.tif", RGB, downsamples=(1, 2), compression="zlib")


@pytest.fixture
def image(lab, file):
    lab.add_terms(*NUCLEUS_TERMS, "ROI", "Checked", "Look here next")
    return lab.add_image(file)


def nuclei_on(lab, image):
    terms = {lab.terms[name] for name in NUCLEUS_TERMS}
    return {
        key: annotation
        for key, annotation in lab.annotations(image).items()
        if terms & set(annotation["term"]) and annotation["shape"].area
    }


def test_pixels_come_exact_and_from_the_top_left(lab, image):
    slide, box = ServerSlide(lab.member, image), Box(200, 30, 260, 160)
    assert slide.mpp == (0.5, 0.5)
    assert np.array_equal(slide.read(0, box), RGB[box.slices])
    assert np.abs(slide.overview(130) - RGB.reshape(80, 2, 130, 2, 3).mean(axis=(1, 3))).mean() < 8


@pytest.mark.parametrize("profile", [None, imagecodecs.cms_profile("adobergb")], ids=["sRGB", "with a profile"])
def test_jpeg_tiles_come_from_the_right_place_and_in_the_right_colours(lab, tmp_path, caplog, profile):
    rgb = resized(HE, 1000, 600)[:599, :999]
    file = write_tiff(tmp_path / "fine.tif", rgb, 0.25, (1, 4), compression="zlib", iccprofile=profile)
    slide, expected = ServerSlide(lab.member, lab.add_image(file)), resized(read_slide(file)[0][:598, :998], 499, 299)
    slide.allow_jpeg()
    for box in (Box(0, 0, 499, 299), Box(120, 30, 300, 280), Box(400, 250, 499, 299)):
        error = slide.read(1, box) - expected[box.slices].astype(int)
        assert 0 < np.abs(error).mean() < 4 and np.abs(error.mean(axis=(0, 1))).max() < 1
    assert "fetched as PNG" not in caplog.text


def test_nuclei_go_up_while_tiles_are_read(lab, tmp_path, monkeypatch):
    lab.add_terms(*NUCLEUS_TERMS)
    image = lab.add_image(write_tiff(tmp_path / "tall.tif", tissue(416, 2048), downsamples=(1, 2), compression="zlib"))
    read, early, deadline = ServerSlide.read, {}, time.monotonic() + 120

    def read_the_last_tile_late(slide, level, box):
        while box.top > 1600 and not early and time.monotonic() < deadline:
            time.sleep(0.2)
            early.update(lab.annotations(image))
        return read(slide, level, box)

    monkeypatch.setattr(ServerSlide, "read", read_the_last_tile_late)
    lab.run(lab.manager, "predict", "--max-annotations", 1000, "--tile-size", 256)
    drawn = nuclei_on(lab, image)
    assert early and early.keys() < drawn.keys()
    assert 700 < len({item["location"] for item in drawn.values()}) == len(drawn) <= 900


def test_a_request_is_stored_in_order_and_as_sent_but_for_what_is_refused(lab, image):
    annotations, term = ImageAnnotations(lab.member, image), lab.terms["Stroma"]
    boxes = [shapely.box(x + 0.25, 3, x + 5.75, 9.5) for x in range(0, 60, 10)]
    ids = annotations.add([(box, term) for box in boxes[:4]])
    with pytest.raises(ServerError, match=r"(refused 1|not store all) of 2"):
        annotations.add([(shapely.Polygon([(0, 0), (9, 9), (9, 0), (0, 9)]), term), (boxes[4], term)])
    found = annotations.everything()
    assert [annotation.id for annotation in found[:4]] == ids
    assert all(annotation.shape.equals(box) for annotation, box in zip(found, boxes[:5], strict=True))
    assert [annotation.terms for annotation in found] == [{term: {lab.member.user["id"]}}] * 5
    assert [annotation.id for annotation in annotations.by_user(lab.member.user["id"], near=boxes[2])] == [ids[2]]


def test_writes_that_collide_are_sent_again(lab, image):
    drawn = [lab.draw(lab.member, image, shapely.box(x, 0, x + 5, 5), "Stroma") for x in range(2)]
    concurrently(*(partial(lab.member.delete, f"annotation/{annotation['id']}.json") for annotation in drawn))
    assert lab.annotations(image) == {}
    domain = Domain.of(lab.member, image)
    for _ in range(2):
        concurrently(*(partial(domain.set_properties, {"key": value}) for value in "abc"))
    domain.set_properties({"key": "µm² <b>", "gone": None})
    assert lab.properties(image) == {"key": "µm² <b>"}


def test_every_kind_of_note_is_seen(lab, image):
    shapes = [shapely.Point(3.25, 2.5), *(shapely.box(x, 0, x + 5, 5) for x in range(5))]
    drawn = [lab.draw(lab.member, image, shape, "Stroma") for shape in shapes]
    noted = [Domain.of(lab.member, item) for item in drawn[2:]]
    noted[0].set_properties({"remark": "mitosis"})
    assert read_file(lab.member, noted[1].attach("note.bin", bytes(range(256)))) == bytes(range(256))
    lab.member.post("description.json", noted[2]._identity | {"data": "odd"})
    lab.tag(lab.member, drawn[-1])
    annotations = ImageAnnotations(lab.manager, image)
    assert [annotations.has_notes(found) for found in annotations.everything()] == [False] * 2 + [True] * 4


def test_a_large_ontology_is_read_whole(lab):
    lab.add_terms(*(f"other {number}" for number in range(20)), "Tumour")
    terms = Terms(lab.member, lab.project, {})
    assert (len(terms.names), terms.ids["malignant"]) == (21, [lab.terms["Tumour"]])


def test_a_file_of_any_size_is_stored_once_and_read_back(lab, image):
    domain, stored = (
        Domain.of(lab.member, image),
        partial(lab.member.listing, f"domain/{image['class']}/{image['id']}/attachedfile.json"),
    )
    content = np.random.default_rng(0).bytes(2_500_000)
    file_id, before = domain.attach("large.bin", content), stored()
    assert read_file(lab.manager, file_id) == content
    assert (domain.attach("large.bin", content), stored()) == (file_id, before)
    assert [file["id"] for file in domain.files("large.bin")] == [file_id]
    lab.member.delete(f"attachedfile/{min(file['id'] for file in before)}.json")
    assert domain.files("large.bin") == []
    assert (read_file(lab.manager, domain.attach("large.bin", content)), len(stored())) == (content, len(before))
    assert [domain.attach("large.bin", b"small")] == [file["id"] for file in stored()]


def test_a_region_gets_the_scores_of_a_local_run_and_a_rerun_changes_nothing(lab, image, file, tmp_path):
    row, expected = predict(file, tmp_path / "out")
    region = lab.draw(lab.member, image, shapely.box(0, 0, 260, 160), "ROI")
    lab.run(lab.manager, "predict")
    for shown in map(lab.properties, (image, region)):
        assert (shown["nuclei_count"], shown["purity_percent"]) == (str(row.nuclei), f"{100 * row.purity:.1f}")
    upright = shapely.transform(
        [annotation["shape"] for annotation in nuclei_on(lab, image).values()], lambda xy: xy * (1, -1) + (0, 160)
    )
    assert len(upright) == row.nuclei
    assert shapely.hausdorff_distance(upright[:, None], np.array(expected.geometry)).min(axis=0).max() < 0.5
    before = lab.annotations(image), lab.properties(image), lab.files(image)
    assert "up to date" in lab.run(lab.member, "predict")
    assert (lab.annotations(image), lab.properties(image), lab.files(image)) == before


def test_another_account_rescores_from_the_stored_measurement(lab, image, tmp_path):
    options = "--max-annotations", 4, "--model", write_biased_model(tmp_path / "model.npz", MALIGNANT)
    lab.run(lab.manager, "predict", *options, "--min-tumour-nuclei", 1000)
    before = lab.properties(image)
    assert "scoring the stored nuclei again" in lab.run(lab.member, "predict", *options, "--min-tumour-nuclei", 1)
    after = lab.properties(image)
    assert (before["purity_verdict"], after["purity_verdict"]) == (INADEQUATE, ADEQUATE)
    assert (after["purity_percent"], after["nuclei_count"]) == (before["purity_percent"], before["nuclei_count"])
    assert len(Domain.of(lab.member, image).files(MEASUREMENT)) == 1


def test_jobs_hold_an_image_in_turn(lab, image):
    holders = []

    def hold(person):
        with ImageLock(Domain.of(person, image)):
            holders.append(person)
            time.sleep(0.3)
            holders.append(person)

    concurrently(partial(hold, lab.manager), partial(hold, lab.member))
    assert holders[::2] == holders[1::2] and len(set(holders)) == 2
    assert lab.properties(image) == {}


def test_a_lock_lasts_while_it_is_renewed_and_then_is_taken_over(lab, image):
    lab.manager.patience = lab.member.patience = Patience(pauses_s=(0.5, 1.5))
    first, second = (ImageLock(Domain.of(person, image)) for person in (lab.manager, lab.member))
    with first:
        (claimed,) = Domain.of(lab.member, image).properties()
        time.sleep(1)
        first.keep()
        (renewed,) = Domain.of(lab.member, image).properties()
        assert changed_ms(renewed) >= changed_ms(claimed) + 1000
        with second, pytest.raises(LockLostError):
            first.keep()
    assert lab.properties(image) == {}


@pytest.mark.parametrize("role", ["manager", "member"])
def test_the_whole_loop(lab, image, tmp_path, role):
    runner, person = (lab.manager, lab.member) if role == "manager" else (lab.member, lab.manager)
    lab.run(runner, "predict", "--model", write_biased_model(tmp_path / "malignant.npz", towards=0))
    first = sorted(nuclei_on(lab, image).values(), key=lambda annotation: annotation["shape"].centroid.x)
    area = shapely.box(0, 0, 90, 160)
    checked = [annotation for annotation in first if area.intersects(annotation["shape"].centroid)]
    renamed, reviewed, reshaped, noted, deleted = sorted(
        first[len(checked) :], key=lambda annotation: -annotation["shape"].area
    )[:5]

    person.delete(f"annotation/{renamed['id']}/term/{lab.terms['Tumour']}.json")
    link = {"userannotation": renamed["id"], "term": lab.terms["Stroma"]}
    person.post(f"annotation/{renamed['id']}/term/{lab.terms['Stroma']}.json", link)
    lab.member.post(f"imageinstance/{image['id']}/review.json", {})  # on the monorepo, a manager's review hangs
    lab.member.post(f"annotation/{reviewed['id']}/review.json", {"terms": [lab.terms["Lymphocyte"]]})
    path = f"annotation/{reshaped['id']}.json"
    person.put(path, person.get(path) | {"location": reshaped["shape"].buffer(-1, 1).wkt})
    Domain.of(person, noted).set_properties({"remark": "mitosis"})
    person.delete(f"annotation/{deleted['id']}.json")
    lab.draw(person, image, area, "Checked")
    work = {
        annotation["id"]: nuclei_on(lab, image)[annotation["id"]]
        for annotation in (renamed, reviewed, reshaped, noted, *checked)
    }

    lab.run(runner, "train", "--out", tmp_path / "trained.npz")
    labels = {"malignant": len(checked) + 1, "stromal": 1, "lymphocyte": 1, "not a nucleus": 1}
    assert load_model(tmp_path / "trained.npz").origin["labels"] == labels
    holder = lab.project if role == "manager" else image
    assert any(file["filename"].startswith("cellularity-model-1-") for file in lab.files(holder))
    lab.run(runner, "models", "--default", 1)
    lab.run(runner, "predict")
    assert lab.properties(image)["cellularity_model"].startswith("model-1-")

    lab.run(runner, "predict", "--model", write_biased_model(tmp_path / "benign.npz", towards=1))
    last = nuclei_on(lab, image)
    assert {key: last.get(key) for key in work} == work
    others = Counter(tuple(annotation["term"]) for key, annotation in last.items() if key not in work)
    assert others == {(lab.terms["Benign"],): len(first) - len(work) - 1}
    assert (len(lab.annotations(image, reviewed="true")), lab.properties(noted)) == (1, {"remark": "mitosis"})


def test_missing_rights_are_found_first_and_leave_nothing(lab, file):
    lab.add_terms("Tumour")
    image = lab.add_image(file)
    assert 'lacks "Benign epithelium"' in lab.run(lab.member, "predict", expect=1)
    for read_only in (False, True):
        lab.set_mode(isRestricted=not read_only, isReadOnly=read_only)
        assert "may not write to the project's images" in lab.run(lab.member, "predict", expect=1)
    assert (lab.annotations(image), lab.properties(image), lab.files(image)) == ({}, {}, [])
    lab.run(lab.manager, "predict", "--max-annotations", 10)
    assert lab.properties(image)["cellularity_status"] == "ok"


def test_a_blind_project_hides_the_name_even_from_a_managers_job(lab, image):
    lab.set_mode(blindMode=True)
    assert lab.run(lab.manager, "predict", "--max-annotations", 0).startswith(f"{image['baseImage']}: purity")


def test_a_deletion_shows_the_last_edit_and_can_be_undone(lab, image):
    annotations, shape = ImageAnnotations(lab.manager, image), shapely.box(10, 10, 30, 30)
    (drawn,) = annotations.add([(shape, lab.terms["Tumour"])])
    (seen,), stroma = annotations.everything(), lab.terms["Stroma"]
    lab.member.post(f"annotation/{drawn}/term/{stroma}.json", {"userannotation": drawn, "term": stroma})
    seen.domain.set_properties({"remark": "mitosis"})
    (edited,) = annotations.everything()
    deleted, reply = annotations.delete(seen)
    assert deleted.terms.keys() == edited.terms.keys()
    assert annotations.restore(deleted, reply) == drawn
    (restored,) = annotations.everything()
    assert (restored.shape.equals(shape), restored.terms) == (True, edited.terms)
    assert restored.terms[stroma] == {lab.member.user["id"]}
    assert lab.properties(lab.annotations(image)[drawn]) == {"remark": "mitosis"}

    restored.domain.attach("note.bin", b"a file makes the server refuse to undo")
    redrawn = annotations.restore(*annotations.delete(restored))
    (restored,) = annotations.everything()
    assert (restored.id, restored.shape.equals(shape), restored.terms.keys()) == (redrawn, True, edited.terms.keys())


def test_a_reviewed_region_counts_once_after_its_deletion_is_undone(lab, image):
    annotations, roi = ImageAnnotations(lab.member, image), [lab.terms["ROI"]]
    lab.draw(lab.member, image, shapely.box(10, 10, 90, 90), "ROI")
    (region,) = annotations.with_terms(roi)
    lab.member.post(f"imageinstance/{image['id']}/review.json", {})
    lab.member.post(f"annotation/{region.id}/review.json", {"terms": roi})
    annotations.restore(*annotations.delete(region))
    assert [found.parent for found in annotations.with_terms(roi)] == [region.id]


def test_a_member_answers_the_sample_in_both_ways_and_signs_off(lab, image, tmp_path):
    options = "--max-annotations", 80, "--model", write_biased_model(tmp_path / "model.npz", MALIGNANT)
    lab.run(lab.manager, "predict", *options)
    lab.add_terms()
    squares = [item for item in lab.annotations(image).values() if lab.terms["Review sample"] in item["term"]]
    assert len(squares) == 20 and float(lab.properties(image)["purity_percent"]) > 80
    for square in squares:
        lab.draw(lab.member, image, square["shape"].centroid, "Stroma")
    lab.run(lab.manager, "report", *options[2:])
    assert lab.properties(image)["purity_percent"] == "0.0" and "20 answers" in lab.properties(image)["purity_basis"]

    desk = ProjectDesk(Project(lab.member, ProjectInputs(lab.project["id"]), Parallelism(1, 1024)), tmp_path)
    with (server := ReviewServer(desk)).running():
        address = f"{server.address}images/{image['id']}/"
        state = requests.get(f"{address}review").json()
        assert state["mine"][:21] == ["stromal"] * 20 + [None]
        assert requests.get(f"{address}tiles/0/0/0.jpg").ok and requests.get(f"{address}heat.png").ok
        for place, label in ((0, "cannot tell"), (20, "malignant"), (20, None), (20, "benign")):
            state = requests.post(
                f"{address}answer", json={"area": "", "xy": state["sample"][place], "label": label}
            ).json()
        form = {"name": "", "purity": "5", "cellularity": "", "in_situ_share": "", "reason": "a few cells at the edge"}
        assert requests.post(f"{address}sign-off", json={"area": "", "seen": state["to_sign"], "entered": form}).ok
    desk.update_results(is_last=True)
    signed = lab.properties(image)
    assert (
        signed["purity_percent"] == "5.0" and f"Signed off by {lab.member.user['username']}" in signed["purity_basis"]
    )
    assert "21 answers" in signed["purity_basis"] and len(lab.annotations(image, user=lab.member.user["id"])) == 21
    lab.run(lab.manager, "predict", *options)
    assert lab.properties(image) == signed
