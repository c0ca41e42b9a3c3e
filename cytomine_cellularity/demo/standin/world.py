"""What the stand-in stores, and who may change it."""

import itertools
import time
import uuid
from collections import defaultdict
from typing import Any

from ...slides.slide import Slide

Item = dict[str, Any]

# Grails (3.x); Spring (Community Edition 2023 to 2025); the monorepo since December 2025.
GENERATIONS = ("legacy", "community", "current")

_PACKAGES = {
    "Project": "project",
    "ImageInstance": "image",
    "DeleteCommand": "command",
    **dict.fromkeys(("Term", "Tag", "UserAnnotation", "AlgoAnnotation", "ReviewedAnnotation"), "ontology"),
    **dict.fromkeys(("Property", "AttachedFile", "Description", "TagDomainAssociation"), "meta"),
    **dict.fromkeys(("Job", "JobData"), "processing"),
    **dict.fromkeys(("User", "UserJob"), "security"),
}
ANNOTATIONS = ("UserAnnotation", "AlgoAnnotation", "ReviewedAnnotation")


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class World:
    """One project. Items are stored as they are served; keys that start with _ stay on the server."""

    def __init__(self, generation: str) -> None:
        self.generation, self.legacy, self.current = generation, generation == "legacy", generation == "current"
        self.image_search_is_up = True  # the current core needs it to add or delete an annotation
        self.ontology_is_readable = True  # on the current core, not if it has the same id as a storage
        self.largest_file_bytes = 15 * 2**30  # set 2**20 for the 2023 and 2024 releases
        self._ids = itertools.count(101)
        self._clock_ms = 0
        self._tables: defaultdict[str, dict[int, Item]] = defaultdict(dict)
        self.project = self.add(
            "Project", name="Stand-in", ontology=next(self._ids), blindMode=False, isReadOnly=False, isRestricted=False
        )
        self.manager = self.add_user("manager", manager=True)

    def now_ms(self) -> int:
        """Never the same twice."""
        self._clock_ms = max(self._clock_ms + 1, time.time_ns() // 10**6)
        return self._clock_ms

    def add(self, kind: str, /, **values: Any) -> Item:
        prefix = "be.cytomine" if self.legacy else "be.cytomine.domain"
        item: Item = values | {
            "id": next(self._ids),
            "class": f"{prefix}.{_PACKAGES[kind]}.{kind}",
            "created": self.now_ms(),
        }
        self.put(item)
        return item

    def put(self, item: Item) -> None:
        self._tables[item["class"].rpartition(".")[2]][item["id"]] = item

    def all(self, *kinds: str, **wanted: Any) -> list[Item]:
        items = [item for kind in kinds for item in self._tables[kind].values()]
        return [item for item in items if all(item.get(key) == value for key, value in wanted.items())]

    def get(self, item_id: Any, *kinds: str) -> Item:
        for kind in kinds:
            if int(item_id) in self._tables[kind]:
                return self._tables[kind][int(item_id)]
        raise RefusalError(404, f"{kinds[0]} {item_id} not found")

    def domain(self, class_name: str, item_id: Any) -> Item:
        item = self.get(item_id, class_name.rpartition(".")[2])
        if item["class"] != class_name:
            raise RefusalError(404, f"Class {class_name} not found")
        return item

    def remove(self, item: Item) -> None:
        del self._tables[item["class"].rpartition(".")[2]][item["id"]]

    def add_user(self, name: str, manager: bool = False, member: bool = True) -> Item:
        """A manager may also edit the ontology."""
        flags = {} if self.current else {"algo": False}
        return self.add("User", username=name, _manager=manager, _outsider=not member, **flags, **_new_keys())

    def add_term(self, name: str, color: str = "#808080") -> Item:
        owner = {"ontologyId" if self.current else "ontology": self.project["ontology"]}
        return self.add("Term", name=name, color=color, **owner)

    def add_image(self, filename: str, slide: Slide) -> Item:
        across, down = slide.mpp or (None, None)
        return self.add(
            "ImageInstance",
            project=self.project["id"],
            user=self.manager["id"],
            baseImage=next(self._ids),
            instanceFilename=filename,
            width=slide.levels[0].box.width,
            height=slide.levels[0].box.height,
            physicalSizeX=across,
            physicalSizeY=down,
            inReview=False,
            _slide=slide,
        )

    def launch_job(self, launcher: Item) -> Item:
        """As the legacy web UI does: a job, and a new user for it with the launcher's rights. Returns that user."""
        job = self.add("Job", project=self.project["id"], status=1, progress=0, statusComment=None, _history=[])
        return self.add(
            "UserJob",
            username=f"JOB[{job['id']}]",
            algo=True,
            humanUsername=launcher["username"],
            job=job["id"],
            _manager=launcher["_manager"],
            **_new_keys(),
        )

    def term(self, term_id: int) -> Item:
        if self.current and not self.ontology_is_readable:
            raise RefusalError(404, "Term null not found")
        return self.get(term_id, "Term")

    def check_image_search(self) -> None:
        if self.current and not self.image_search_is_up:
            raise RefusalError(500, "")

    def check_may_write(self, user: Item, owner_id: int | None) -> None:
        restricted = self.project["isRestricted"] and owner_id != user["id"]
        if not user["_manager"] and (self.project["isReadOnly"] or restricted):
            raise RefusalError(403, "You must be project manager to add, edit or delete this resource.")


def _new_keys() -> Item:
    return {"publicKey": str(uuid.uuid4()), "privateKey": str(uuid.uuid4())}


def served(item: Item) -> Item:
    """Times are sent as text, except in a listing of annotations."""
    shown = {key: value for key, value in item.items() if not key.startswith("_")}
    return shown | {key: str(item[key]) for key in ("created", "updated") if item.get(key)}
