"""Whatever goes wrong on the way, the server ends as after one clean run, or the user is told why not."""

import copy
import gzip
import itertools
import json
import random
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import pytest

from cytomine_cellularity.demo.standin import GENERATIONS
from cytomine_cellularity.demo.standin.world import ANNOTATIONS
from cytomine_cellularity.errors import CellularityError
from cytomine_cellularity.server.connection import Connection, Credentials, Patience
from cytomine_cellularity.server.locks import LOCK
from cytomine_cellularity.server.metadata import Domain, read_file
from cytomine_cellularity.slides.local import ArraySlide

from helpers import HE, QUICK, run, write_biased_model

SMALL = HE[:120, :220]
FAULTS = [500, 504, 429, "reset", "lost", "cut", "stall", "late"]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    """It changes the class of some nuclei."""
    return write_biased_model(tmp_path_factory.mktemp("model") / "stromal.npz", towards=3, by=2)


def everything(project):
    """All that is on the server, without the ids and times."""
    world = project.world
    names = {term["id"]: term["name"] for term in world.all("Term")}
    drawn = [
        (annotation["image"], annotation["_shape"].wkt, *map(names.get, annotation["_terms"]))
        for annotation in world.all(*ANNOTATIONS)
    ]
    properties = [(prop["domainIdent"], prop["key"], prop["value"]) for prop in world.all("Property")]
    files = []
    for file in world.all("AttachedFile"):
        if "record" in file["filename"]:
            record = json.loads(gzip.decompress(file["_content"]))
            states = sorted((entry["shape"], entry["label"], entry["state"]) for entry in record["predictions"])
            files.append((file["domainIdent"], "record", states, record["finished"]["result"]))
        else:
            files.append((file["domainIdent"], file["filename"]))
    return sorted(drawn), sorted(properties), sorted(files), sorted(names.values())


def use_patience(project, user, patience):
    project.connect(user).close()
    credentials = Credentials(project.server.host, user["publicKey"], user["privateKey"])
    project._connections[user["id"]] = Connection(credentials, patience)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_flaky_server_ends_like_a_sound_one(make_project, other_model, generation):
    sound, flaky = (make_project(generation, rgb=SMALL) for _ in range(2))
    rng, faults = random.Random(generation), itertools.cycle(FAULTS)
    use_patience(flaky, flaky.world.manager, Patience(reply_s=1, pauses_s=(0.05,) * 8))
    flaky.server.fault = lambda *_: next(faults) if rng.random() < 0.1 else None
    for model in (None, other_model):
        assert flaky.predict(model=model) == sound.predict(model=model)
        assert everything(flaky) == everything(sound)


def test_a_file_in_parts_survives_a_flaky_server(spring):
    image, rng, faults = Domain.of(spring.connect(), spring.image), random.Random(0), itertools.cycle(FAULTS[:6])
    spring.world.largest_file_bytes = 2**20
    spring.server.fault = lambda *_: next(faults) if rng.random() < 0.2 else None
    for content in (rng.randbytes(3_500_000) for _ in range(3)):
        assert read_file(image.connection, image.attach("large.bin", content)) == content
        assert len(spring.world.all("AttachedFile")) == 4 + 1


def test_every_write_can_lose_its_reply(make_project):
    sound, flaky = (make_project("community", rgb=SMALL, terms=[]) for _ in range(2))
    posts = itertools.count()
    flaky.server.fault = lambda method, _: "lost" if method == "POST" and next(posts) % 2 else None
    assert flaky.predict() == sound.predict()
    assert everything(flaky) == everything(sound)


def test_killed_at_twenty_points_and_run_again(make_project, other_model):
    """One image has its nuclei replaced, and one gets its first. To the server, a kill is the end of all requests."""
    project = make_project("community", rgb=SMALL)
    world, server = project.world, project.server
    predict = partial(project.predict, max_annotations=30)
    predict()
    second = world.add_image("case 2.svs", ArraySlide(HE[150:270, 250:470], (0.5, 0.5)))
    start = copy.deepcopy(world._tables)

    def killed_after(writes):
        world._tables, sent, made = copy.deepcopy(start), itertools.count(1), [0]

        def fault(method, path):
            made[0] = made[0] if method == "GET" else next(sent)
            return None if made[0] < writes else "lost" if made[0] == writes and method != "GET" else 401

        server.fault = fault
        with suppress(CellularityError):
            predict(model=other_model)
        server.fault = lambda *_: None
        return made[0]

    writes = killed_after(10**6)
    expected, skipped = everything(project), 0
    for point in random.Random(0).sample(range(1, writes + 1), 20):
        killed_after(point)
        shown = {image["id"]: world.all("Property", domainIdent=image["id"]) for image in (project.image, second)}
        values = {
            image: {annotation["value"].split("-")[0] for annotation in stored} for image, stored in shown.items()
        }
        finished = [image for image in values if values[image] >= {"ok", "biased"}]
        server.requests.clear()
        predict(model=other_model)
        assert everything(project) == expected, point
        assert not any(project.count("GET", f"{image}/window") for image in finished), point
        skipped += len(finished)
    assert skipped > 3


@pytest.mark.parametrize("models_differ", [False, True])
def test_two_jobs_at_once_end_like_one_after_the_other(make_project, other_model, models_differ):
    project, clean = (make_project("community", rgb=SMALL, terms=["Tumour"]) for _ in range(2))
    users = project.world.manager, project.world.add_user("second", manager=True)
    models, both_read = (None, other_model if models_differ else None), threading.Barrier(2)
    windows = itertools.count()
    for user in users:
        use_patience(project, user, Patience(pauses_s=(0,) * 5 + (8,)))
    project.server.latency_s = 0.005
    project.server.fault = lambda _, path: (
        both_read.wait(60) and None if "window" in path and next(windows) < 2 else None
    )
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda user, model: project.predict(user, model=model), users, models))
    last = [result.model for (result,) in results].index(project.properties()["cellularity_model"])
    assert clean.predict(model=models[last]) == results[last]
    assert project.outcome() == clean.outcome()
    with pytest.raises(CellularityError, match="nothing to learn"):  # neither took the other's deletions for a person's
        project.train()


def test_the_claim_of_a_killed_job_is_waited_out(make_project, caplog):
    project = make_project("legacy", rgb=SMALL)
    use_patience(project, project.world.manager, Patience(pauses_s=(30,)))
    claim = project.world.add("Property", domainIdent=project.image["id"], key=LOCK, value="of a killed job")
    claim |= {"domainClassName": project.image["class"], "created": 10**15}

    def let_it_lapse(method, path):
        if "Waiting" in caplog.text:
            waited.append(len(project.layer()))
            claim["created"], project.server.fault = project.world.now_ms() - 31_000, lambda *_: None
            project.world.remove(claim)

    waited, project.server.fault = [], let_it_lapse
    with caplog.at_level("INFO", "cytomine_cellularity"):
        project.predict()
    assert waited == [0]
    project.world.add("Property", **claim)["created"] -= 31_000
    project.predict()
    assert LOCK not in project.properties()


def test_a_job_whose_claim_was_taken_over_writes_no_more(make_project):
    project = make_project("community", rgb=SMALL)

    def take_over(method, path):
        if method == "POST" and (claims := project.world.all("Property", key=LOCK)):
            project.world.remove(claims[0])
            threading.Event().wait(1.1)  # until the claim is due for renewal

    project.server.fault = take_over
    with pytest.raises(CellularityError, match="another took the image over"):
        project.predict(max_annotations=20)
    assert (project.layer(), project.properties()) == ([], {"cellularity_status": "running"})


def test_rejected_nuclei_fail_the_image_even_under_http_200(project):
    def delete_the_term(method, path):
        if "window" in path and project.world.all("Term", name="Tumour"):
            project.world.remove(project.world.get(project.terms["Tumour"], "Term"))

    project.server.fault = delete_the_term
    reason = "a term was deleted" if project.world.current else r"The server .*(refused \d+|store all) of \d+ nuclei"
    with pytest.raises(CellularityError, match=reason):
        project.predict()
    assert re.match(f"failed: .*{reason}", project.properties()["cellularity_status"])


def test_a_tile_that_never_comes_fails_the_image(project):
    class Broken(type(project.image["_slide"])):
        def read(self, level, box):
            raise OSError

    project.image["_slide"].__class__ = Broken
    with pytest.raises(CellularityError, match="cannot be read"):
        project.predict()
    assert project.count("GET", "window") == len(QUICK.pauses_s) + 1
    assert project.layer() == []


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        ("read-only", "may not write to the project's images"),
        ("restricted", "may not write to the project's images"),
        ("files", "may not write to the project's images"),
        ("annotations", "may not add annotations"),
        ("terms", 'ontology lacks "Benign epithelium", "Lymphocyte"'),
        ("outsider", "may not open project"),
        ("empty", "has no images"),
    ],
)
def test_what_would_be_refused_is_said_once_before_any_slide_is_read(project, obstacle, message):
    world = project.world
    user = world.add_user("someone", manager=obstacle in ("files", "annotations"), member=obstacle != "outsider")
    world.add_image("case 2.svs", ArraySlide(HE, (0.5, 0.5)))
    world.project |= {"isReadOnly": obstacle == "read-only", "isRestricted": obstacle == "restricted"}
    for image in world.all("ImageInstance") if obstacle == "empty" else ():
        world.remove(image)
    blocked = {"files": "/api/attachedfile.json", "annotations": "/api/annotation.json"}.get(obstacle)
    before, project.server.fault = project.snapshot(), lambda *asked: 403 if asked == ("POST", blocked) else None
    (line,) = run(*project.options(user), expect=1).splitlines()
    assert message in line
    assert (project.count("GET", "window"), project.snapshot()) == (0, before)


@pytest.mark.parametrize("run_before", [False, True])
def test_the_monorepos_image_search_is_named_when_it_is_down(make_project, other_model, run_before):
    project = make_project("current", rgb=SMALL)
    if run_before:
        project.predict(model=other_model)
    project.world.image_search_is_up, drawn = False, len(project.layer())
    with pytest.raises(CellularityError, match="image-search service"):
        project.predict()
    assert "image-search service" in project.properties()["cellularity_status"]
    assert len(project.layer()) == drawn
    project.world.image_search_is_up = True
    project.predict()
    clean = make_project("current", rgb=SMALL)
    clean.predict()
    assert sorted(item["_shape"].wkt for item in project.layer()) == sorted(
        item["_shape"].wkt for item in clean.layer()
    )


def test_an_ontology_that_the_monorepo_hides_is_named_before_any_slide_is_read(make_project):
    project = make_project("current", rgb=SMALL)
    project.predict(max_annotations=1)  # creates the terms
    project.world.ontology_is_readable, before = False, (project.count("GET", "window"), project.snapshot())
    with pytest.raises(CellularityError, match="may not read the project's ontology"):
        project.predict()
    assert (project.count("GET", "window"), project.snapshot()) == before


def test_images_that_are_bound_to_fail_do_so_before_any_is_analysed(make_project):
    project = make_project("community", rgb=SMALL)
    world, user = project.world, project.pathologist
    world.add_image("of another.svs", ArraySlide(HE, (0.5, 0.5)))
    world.add_image("no size.png", ArraySlide(HE))["user"] = project.image["user"] = user["id"]
    world.project["isRestricted"] = True
    lines = run(*project.options(user), "--max-annotations", 0, expect=1).splitlines()
    assert lines[0].startswith("of another failed: This account may not write to this image.")
    assert lines[1].startswith("no size failed: The image has no pixel size.")
    assert project.properties()["cellularity_status"] == "ok"


def test_wrong_keys_are_named_but_not_shown(project):
    output = run(*project.options(project.world.manager | {"privateKey": "wrong-secret"}), expect=1)
    assert "does not accept these keys" in output
    assert "wrong-secret" not in output
    assert project.world.manager["publicKey"] not in output


def test_a_server_that_is_down_is_named(spring):
    with closing(socket.socket()) as deaf:
        deaf.bind(("127.0.0.1", 0))
        host = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        (line,) = run(*spring.options(), "--host", host, expect=1).splitlines()
    assert line.startswith(f"Error: No Cytomine answers at {host}.")
    assert line.endswith("Connection refused")
