"""The stand-in has the quirks of real servers, as the unmodified Python client meets them."""

import io
import json
from contextlib import nullcontext

import pytest
import shapely
from cytomine import Cytomine
from cytomine.models import Annotation, AnnotationCollection, ImageInstance, TermCollection
from PIL import Image

from cytomine_cellularity.server.connection import ServerError

SQUARE, BOW_TIE = "POLYGON ((1 1, 9 1, 9 9, 1 9, 1 1))", "POLYGON ((0 0, 9 9, 9 0, 0 9, 0 0))"


def client(project, user=None):
    user = user or project.world.manager
    return Cytomine(
        project.server.host, user["publicKey"], user["privateKey"], use_cache=False, configure_logging=False
    )


def test_each_generation_takes_one_form_of_signature(project):
    assert bool(client(project).current_user) == (project.world.generation != "current")
    assert not client(project, project.world.manager | {"privateKey": "wrong"}).current_user


def test_spring_says_200_to_a_wholly_rejected_upload(make_project):
    project = make_project("current")
    with pytest.raises(ServerError, match="not Cytomine's JSON") as refusal:
        project.connect().post("annotation.json", [{"image": project.image["id"], "location": BOW_TIE}])
    assert (refusal.value.status, project.layer()) == (200, [])


def test_the_monorepo_fails_on_what_other_generations_take(project):
    connection, image = project.connect(), project.image["id"]
    drawn = project.draw(shapely.from_wkt(SQUARE), "Stroma")
    for number in range(20):
        project.world.add_term(str(number))
    for ask in (
        lambda: connection.download(f"imageinstance/{image}/thumb.png", bytes),
        lambda: connection.post("annotation.json", [{"image": image, "location": SQUARE}]),
        lambda: connection.get(f"project/{project.world.project['id']}/term.json"),
        lambda: connection.get(f"domain/{drawn['class']}/{drawn['id']}/tag_domain_association.json"),
    ):
        with pytest.raises(ServerError, match="HTTP 500") if project.world.current else nullcontext():
            ask()


@pytest.mark.parametrize(("generation", "copies"), [("legacy", 2), ("community", 3)])
def test_posting_a_property_never_updates_it(make_project, generation, copies):
    project = make_project(generation)
    client(project)
    image = ImageInstance().fetch(project.image["id"])
    owner = {"domainClassName": image.class_, "domainIdent": image.id}
    for value in ("a", "a", "b"):
        Cytomine.get_instance().post(
            f"domain/{image.class_}/{image.id}/property.json", json.dumps(owner | {"key": "k", "value": value})
        )
    assert len(project.world.all("Property")) == copies


def test_lists_are_paged(spring):
    client(spring)
    page = TermCollection(filters={"project": spring.world.project["id"]}, max=2, offset=1).fetch()
    assert [term.name for term in page] == ["Stroma", "ROI"]


def test_a_legacy_job_has_its_own_hidden_layer(legacy):
    first, second = (legacy.world.launch_job(legacy.world.manager) for _ in range(2))
    client(legacy, first)
    saved = Annotation(SQUARE, legacy.image["id"]).save()
    client(legacy, second)
    assert len(AnnotationCollection(image=legacy.image["id"]).fetch()) == 0
    assert len(AnnotationCollection(image=legacy.image["id"], user=first["id"]).fetch()) == 1
    assert saved.delete() is False


def test_a_window_past_the_edge_is_clipped_only_on_legacy(project):
    def fetch():
        path = f"imageinstance/{project.image['id']}/window-300-0-100-50.png"
        return project.connect().download(path, lambda content: Image.open(io.BytesIO(content)).size)

    if project.world.legacy:
        assert fetch() == (20, 50)
    else:
        with pytest.raises(ServerError):
            fetch()
