import random
import threading
from contextlib import suppress

import pytest
from helpers import QUICK, run, write_biased_model

from cytomine_cellularity.demo.standin import GENERATIONS, StandIn
from cytomine_cellularity.errors import CellularityError
from cytomine_cellularity.server.connection import Connection, Credentials, Patience, ServerError


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("seed", range(2))
def test_a_flaky_server_ends_like_a_sound_one(make_project, tmp_path, generation, seed):
    sound, flaky, rng = make_project(generation), make_project(generation), random.Random(seed)
    flaky.connect()
    flaky.server.fault = lambda *_: rng.choice([500, 504, 429, "reset", "lost", "cut"]) if rng.random() < 0.1 else None
    for model in (None, write_biased_model(tmp_path / "model.npz", towards=3, by=3)):
        assert flaky.predict(model=model) == sound.predict(model=model)
        assert flaky.outcome() == sound.outcome()


def test_every_write_can_lose_its_reply(make_project):
    sound, flaky = make_project("community", terms=[]), make_project("community", terms=[])
    flaky.server.fault = lambda method, _: "lost" if method == "POST" and flaky.count("POST", "") % 2 else None
    assert flaky.predict() == sound.predict()
    assert flaky.outcome() == sound.outcome()


def test_a_run_cut_off_at_any_write_is_completed_by_the_next(make_project, tmp_path):
    def second_model_cut_off_after(writes):
        project = make_project("community")
        project.predict()
        project.server.requests.clear()

        def fault(method, path):
            done = sum(asked != "GET" for asked, _ in project.server.requests)
            return None if done < writes else "lost" if done == writes and method != "GET" else 401

        project.server.fault = fault
        with suppress(CellularityError):
            project.predict(model=model)
        done, project.server.fault = len(project.server.requests) - project.count("GET", ""), lambda *_: None
        project.predict(model=model)
        return project.outcome(), done

    model = write_biased_model(tmp_path / "model.npz", towards=3, by=1.5)
    expected, writes = second_model_cut_off_after(10**6)
    for cut in range(1, writes, max(1, writes // 12)):
        assert second_model_cut_off_after(cut)[0] == expected, cut


def test_rejected_nuclei_fail_the_image_even_under_http_200(project):
    def delete_the_term(method, path):
        if (method, path) == ("POST", "/api/annotation.json"):
            project.world.remove(project.world.get(project.terms["Tumour"], "Term"))

    project.server.fault = delete_the_term
    with pytest.raises(CellularityError, match=r"refused \d+ of 100 nuclei"):
        project.predict()
    assert project.properties().keys() == {"cellularity_status"}


def test_a_tile_that_never_comes_fails_the_image(project):
    class Broken(type(project.image["_slide"])):
        def read(self, level, box):
            raise OSError

    project.image["_slide"].__class__ = Broken
    with pytest.raises(CellularityError, match="cannot be read"):
        project.predict()
    assert project.count("GET", "window") == len(QUICK.pauses_s) + 1
    assert project.layer() == []


def test_a_stalled_reply_times_out_and_is_asked_for_again(spring):
    user, released = spring.world.manager, threading.Event()
    connection = Connection(
        Credentials(spring.server.host, user["publicKey"], user["privateKey"]), Patience(1, 0.5, (0,) * 9)
    )
    spring.server.fault = lambda *_: released.wait(60) and None if spring.count("GET", "project") == 1 else None
    assert connection.get(f"project/{spring.world.project['id']}.json")["name"] == "Stand-in"
    assert spring.count("GET", "project") > 1
    released.set()
    connection.close()


def test_wrong_keys_are_named_but_not_shown(project):
    output = run(*project.options(project.world.manager | {"privateKey": "wrong-secret"}), expect=1)
    assert "does not accept these keys" in output
    assert "wrong-secret" not in output
    assert project.world.manager["publicKey"] not in output


def test_a_server_that_is_down_is_named():
    with StandIn("legacy") as server:
        server.fault = lambda *_: "reset"
        with pytest.raises(ServerError, match=f"No Cytomine answers at {server.host}"):
            Connection(Credentials(server.host, "public", "private"), QUICK)
