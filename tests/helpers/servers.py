"""A throw-away project, on a real Cytomine or on the stand-in. Once it is set up, tests see it only through the API."""

import base64
import hmac
import os
import uuid
from contextlib import ExitStack, closing, contextmanager
from email.utils import formatdate

import requests
import shapely

from cytomine_cellularity.demo.standin import GENERATIONS, StandIn
from cytomine_cellularity.server.connection import Connection, Credentials
from cytomine_cellularity.server.metadata import Domain
from cytomine_cellularity.server.terms import list_terms
from cytomine_cellularity.slides.local import open_slide

from helpers import run

# Not the program's own variables, so that no test ever writes to the server that someone works on.
HOST = os.environ.get("CELLULARITY_TEST_HOST")
SERVERS = ("real",) if HOST else GENERATIONS


class Lab:
    """`manager` owns the project and its ontology; `member` only takes part. Shapes have y up."""

    def __init__(self, stack, host, manager_keys, member_keys):
        self._stack, self.host = stack, host
        self.manager, self.member = (
            stack.enter_context(closing(Connection(Credentials(host, *keys)))) for keys in (manager_keys, member_keys)
        )
        self._keys = {self.manager: manager_keys, self.member: member_keys}
        self.project, self.terms = None, {}

    def add_terms(self, *names):
        for name in names:
            self.manager.post("term.json", {"name": name, "color": "#808080", "ontology": self.project["ontology"]})
        self.terms = {term["name"]: term["id"] for term in list_terms(self.manager, self.project["id"])}

    def set_mode(self, **flags):
        path = f"project/{self.project['id']}.json"
        self.manager.put(path, self.manager.get(path) | flags)

    def environment(self, person):
        public, private = self._keys[person]
        return {"CYTOMINE_HOST": self.host, "CYTOMINE_PUBLIC_KEY": public, "CYTOMINE_PRIVATE_KEY": private}

    def run(self, person, command, *options, expect=0):
        return run(command, "--project", self.project["id"], *options, expect=expect, env=self.environment(person))

    def draw(self, person, image, shape, term):
        body = {"image": image["id"], "user": person.user["id"], "location": shape.wkt, "term": [self.terms[term]]}
        return person.post("annotation.json", body)["annotation"]

    def tag(self, person, item):
        reply = self.manager.post("tag.json", {"name": f"cellularity-test-{uuid.uuid4().hex[:8]}"})
        tag = (reply.get("tag") or reply["data"])["id"]
        self._drop_later(f"tag/{tag}.json")
        names = ("tagId", "domainId") if person.is_monorepo else ("tag", "domainIdent")
        body = dict(zip(names, (tag, item["id"]), strict=True)) | {"domainClassName": item["class"]}
        person.post("tag_domain_association.json", body)

    def _drop_later(self, path):
        """The stand-in forgets everything by itself."""

    def annotations(self, image, **filters):
        """By id, oldest first."""
        shown = {"showWKT": "true", "showTerm": "true", "showMeta": "true"}
        listed = self.manager.listing("annotation.json", image=image["id"], **shown, **filters)
        listed.sort(key=lambda item: item["id"])
        return {item["id"]: item | {"shape": shapely.from_wkt(item["location"])} for item in listed}

    def properties(self, item):
        stored = Domain.of(self.manager, item).properties()
        values = {item["key"]: item["value"] for item in stored}
        assert len(values) == len(stored), "a property is doubled"
        return values

    def files(self, item):
        return Domain.of(self.manager, item).attachments()


class _RealLab(Lab):
    def __init__(self, stack):
        keys = (os.environ[f"CELLULARITY_TEST_{role}"].split(":") for role in ("MANAGER", "MEMBER"))
        super().__init__(stack, HOST, *keys)
        name = f"cellularity-test-{uuid.uuid4().hex[:8]}"
        founder = self.manager
        if admin := os.environ.get("CELLULARITY_TEST_ADMIN"):  # the monorepo gives others no right to a new ontology
            founder = stack.enter_context(closing(Connection(Credentials(HOST, *admin.split(":")))))
        self._founder = founder
        reply = founder.post("ontology.json", {"name": name})
        ontology = reply.get("ontology") or reply["data"]
        stack.callback(founder.delete, f"ontology/{ontology['id']}.json")
        self._uploads = stack.enter_context(ExitStack())  # a file cannot be deleted while a project uses it
        project = {"name": name, "ontology": ontology["id"], "admins": [self.manager.user["id"]]}
        self.project = founder.post("project.json", project)["project"]
        stack.callback(self.manager.delete, f"project/{self.project['id']}.json")
        stack.callback(self._empty_project)
        self.manager.post(f"project/{self.project['id']}/user/{self.member.user['id']}.json", {})

    def _drop_later(self, path):
        self._uploads.callback(self._founder.delete, path)

    def _empty_project(self):
        """A project cannot be deleted while it holds another person's review, and with many nuclei that times out."""
        people = {person.user["id"]: person for person in self._keys}
        for item in self.manager.listing("annotation.json", project=self.project["id"], reviewed="true"):
            people[item["reviewUser"]].delete(f"annotation/{item['parentIdent']}/review.json")
        for item in self.manager.listing("annotation.json", project=self.project["id"]):
            self.manager.delete(f"annotation/{item['id']}.json")

    def _upload(self, path, query):
        """The image server lies outside /api, and wants the same form of signature as the core."""
        public, private = self._keys[self.manager]
        request = requests.Request(
            "POST", f"{HOST}/upload", {"date": formatdate()}, {"files[]": (path.name, path.read_bytes())}, params=query
        ).prepare()
        lines = ["POST", "", request.headers["content-type"], request.headers["date"]]
        lines += [] if self.manager.is_monorepo else [request.path_url]
        digest = hmac.digest(private.encode(), "\n".join(lines).encode(), "sha1")
        request.headers["authorization"] = f"CYTOMINE {public}:{base64.b64encode(digest).decode()}"
        with requests.Session() as session:
            return session.send(request, timeout=600)

    def add_image(self, path):
        storages = self.manager.listing("storage.json")
        storage = next(
            item["id"] for item in storages if item.get("user", item.get("userId")) == self.manager.user["id"]
        )
        query = {"idStorage": storage, "idProject": self.project["id"], "sync": "true"}
        reply = self._upload(path, query)
        assert reply.ok, f"the server refused the image: {reply.text}"
        self._uploads.callback(self.manager.delete, f"uploadedfile/{reply.json()[0]['uploadedFile']['id']}.json")
        return max(
            self.manager.listing(f"project/{self.project['id']}/imageinstance.json"), key=lambda item: item["id"]
        )


class _StandInLab(Lab):
    def __init__(self, stack, generation):
        server = stack.enter_context(StandIn(generation))
        self._world = server.world
        if generation == "community":
            self._world.largest_file_bytes = 2**20
        people = self._world.manager, self._world.add_user("member")
        super().__init__(stack, server.host, *((person["publicKey"], person["privateKey"]) for person in people))
        self.project = self.manager.get(f"project/{self._world.project['id']}.json")

    def add_image(self, path):
        image = self._world.add_image(path.name, self._stack.enter_context(closing(open_slide(path))))
        return self.manager.get(f"imageinstance/{image['id']}.json")


@contextmanager
def throw_away_project(server):
    with ExitStack() as stack:
        yield _RealLab(stack) if server == "real" else _StandInLab(stack, server)
