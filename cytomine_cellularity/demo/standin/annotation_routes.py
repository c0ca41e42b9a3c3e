"""Annotations, their terms and reviews."""

import shapely
from shapely import Geometry

from .routing import Reply, Request, collection, route
from .world import ANNOTATIONS, Item, RefusalError, World, served

_MOST_VERTICES = 200
_GROUPS = {
    "showMeta": ("created", "image", "project", "user", "reviewed", "nbComments", "parentIdent", "reviewUser"),
    "showTerm": ("term", "userByTerm"),
    "showWKT": ("location",),
}


def _whole(annotation: Item) -> Item:
    givers = annotation["_terms"]
    links = [{"id": term, "term": term, "user": users} for term, users in givers.items()]
    return served(annotation) | {"location": annotation["_shape"].wkt, "term": list(givers), "userByTerm": links}


def _ids(request: Request, name: str) -> set[int]:
    text = request.query.get(name) or request.query.get(f"{name}s")
    return {int(part) for part in text.split(",")} if text else set()


@route("GET", "annotation.json")
def annotations(request: Request) -> Reply:
    world, query = request.world, request.query
    images, users, terms = (_ids(request, name) for name in ("image", "user", "term"))
    if not images and "project" not in query:
        raise RefusalError(400, "There is no project or image filter.")
    for user in users:
        world.get(user, "User", "UserJob")
    kinds = ["ReviewedAnnotation" if query.get("reviewed") == "true" else "UserAnnotation"]
    jobs_asked = query.get("includeAlgo") == "true" or users & {user["id"] for user in world.all("UserJob")}
    if jobs_asked and kinds == ["UserAnnotation"]:
        kinds.append("AlgoAnnotation")
    view = shapely.box(*map(float, query["bbox"].split(","))) if "bbox" in query else None
    groups = [group for group in _GROUPS if query.get(group, "").lower() == "true"] or ["showMeta", "showTerm"]
    # Legacy only flags a removed term, and its join then drops an annotation that has no other.
    hides_stripped = world.legacy and "showTerm" in groups
    asks_untagged = query.get("noTag") == "true" and "tags" in query
    tags = world.all("TagDomainAssociation") if asks_untagged else []
    tagged = {link["domainIdent"] for link in tags if link.get("tag") not in _ids(request, "tag")}
    found = [
        _whole(item | {"_terms": {term: by for term, by in item["_terms"].items() if not terms or term in terms}})
        for item in reversed(world.all(*kinds))
        if (not images or item["image"] in images)
        and (not users or item["user"] in users)
        and (not terms or terms & item["_terms"].keys())
        and not (hides_stripped and item.get("_lost_a_term") and not item["_terms"])
        and item["id"] not in tagged
        and (view is None or view.intersects(item["_shape"]))
    ]
    keys = {"id", "class", *(key for group in groups for key in _GROUPS[group])}
    listing = collection(request, [{key: item[key] for key in keys & item.keys()} for item in found])
    for item in listing["collection"]:
        item |= {"created": float(item["created"])} if "created" in item else {}
    return listing


@route("GET", "annotation/#.json")
def annotation(request: Request, annotation_id: int) -> Reply:
    return _whole(request.world.get(annotation_id, *ANNOTATIONS))


def _accepted_shape(world: World, location: str, image: Item) -> Geometry:
    shape = shapely.from_wkt(location, on_invalid="ignore")
    if shape is None or not shape.is_valid:
        raise RefusalError(400, "Annotation location is not valid")
    frame = shapely.box(0, 0, image["width"], image["height"])
    shape = shape if frame.covers(shape) else shape.intersection(frame)
    left, bottom, right, top = shape.bounds
    sliver = shape.area > 0 and min(right - left, top - bottom) < 1
    if shape.is_empty or (not world.legacy and (sliver or shape.geom_type == "GeometryCollection")):
        raise RefusalError(400, "Annotation location is not valid")
    tolerance_px = 0.5
    while shapely.get_num_coordinates(shape) > _MOST_VERTICES and tolerance_px < 100:
        shape, tolerance_px = shape.simplify(tolerance_px), tolerance_px * 2
    return shape


def _add(request: Request, body: Item) -> Item:
    world, user = request.world, request.user
    world.check_may_write(user, user["id"])
    image = world.get(body["image"], "ImageInstance")
    shape = _accepted_shape(world, body["location"], image)
    if world.current and "user" not in body:
        raise RefusalError(500, "")
    world.check_image_search()
    return world.add(
        "AlgoAnnotation" if user.get("algo") else "UserAnnotation",
        image=image["id"],
        project=image["project"],
        user=user["id"],
        reviewed=False,
        nbComments=0,
        _shape=shape,
        _terms={world.term(term)["id"]: [user["id"]] for term in body.get("term") or ()},
    )


@route("POST", "annotation.json")
def add_annotations(request: Request) -> Reply:
    body = request.json
    if isinstance(body, dict):
        return {"annotation": _whole(_add(request, body))}
    ids, errors = [], []
    for item in body:
        try:
            ids.append(str(_add(request, item)["id"]))
        except RefusalError as refusal:
            if refusal.status == 500 or (request.world.current and refusal.status == 404):  # all is rolled back
                for added in ids:
                    request.world.remove(request.world.get(added, *ANNOTATIONS))
                raise RefusalError(500, "") from refusal
            errors.append({"data": item, "message": str(refusal)})
    if errors and not request.world.legacy:
        return b"invalid json string"  # it fails to write down the items that it refused
    layer = "algo" if request.user.get("algo") else "user"
    outcome: Item = {"message": f"{layer}annotations {','.join(ids)} added"}
    if errors:
        outcome |= {"success": False, "errors": errors}
    status = 200 if not errors else 206 if ids else 400
    return (status, outcome) if request.world.legacy else {"status": status, "data": outcome}


def _editable(request: Request, annotation_id: int) -> Item:
    stored = request.world.get(annotation_id, *ANNOTATIONS)
    if stored["class"].endswith("AlgoAnnotation") and stored["user"] != request.user["id"]:
        raise RefusalError(403, "You must be the same user!")
    request.world.check_may_write(request.user, stored["user"])
    return stored


@route("PUT", "annotation/#.json")
def move_annotation(request: Request, annotation_id: int) -> Reply:
    stored = _editable(request, annotation_id)
    image = request.world.get(stored["image"], "ImageInstance")
    stored["_shape"] = _accepted_shape(request.world, request.json["location"], image)
    return {"annotation": _whole(stored)}


@route("DELETE", "annotation/#.json")
def delete_annotation(request: Request, annotation_id: int) -> Reply:
    world, stored = request.world, _editable(request, annotation_id)
    world.check_image_search()
    notes = world.all("Property", "AttachedFile", "Description", "TagDomainAssociation", domainIdent=annotation_id)
    for item in (stored, *notes):
        world.remove(item)
    command = world.add("DeleteCommand", user=request.user["id"], _items=[stored, *notes])
    return {"annotation": _whole(stored) | {"userByTerm": None}, "command": command["id"]}


@route("GET", "command/#/undo.json")
def undo(request: Request, command_id: int) -> Reply:
    """Only of one's own deletion of an annotation, and only once. As on ce-5.0.1, it comes back as new, unreviewed."""
    world, command = request.world, request.world.get(command_id, "DeleteCommand")
    if command["user"] == request.user["id"] and (items := command["_items"]):
        if any(item["class"].endswith("AttachedFile") for item in items):
            raise RefusalError(400, "Cannot persists object:java.lang.NullPointerException")
        items[0] |= {"reviewed": False, "created": world.now_ms()}
        while items:
            world.put(items.pop())
    return collection(request, [])


@route("POST", "annotation/#/term/#.json")
def add_annotation_term(request: Request, annotation_id: int, term_id: int) -> Reply:
    users = _editable(request, annotation_id)["_terms"].setdefault(request.world.get(term_id, "Term")["id"], [])
    if request.user["id"] in users:
        raise RefusalError(409, "Annotation-Term already exists")
    users.append(request.user["id"])
    return {"annotationterm": {"userannotation": annotation_id, "term": term_id}}


@route("DELETE", "annotation/#/term/#.json")
def remove_annotation_term(request: Request, annotation_id: int, term_id: int) -> Reply:
    stored = _editable(request, annotation_id)
    if not stored["_terms"].pop(term_id, None):
        raise RefusalError(404, "Annotation-Term not found")
    stored["_lost_a_term"] = True
    return {"annotationterm": {"userannotation": annotation_id, "term": term_id}}


@route("POST", "imageinstance/#/review.json")
def start_review(request: Request, image_id: int) -> Reply:
    image = request.world.get(image_id, "ImageInstance")
    if image["inReview"]:
        raise RefusalError(400, "The image is already in review.")
    image |= {"inReview": True, "reviewUser": request.user["id"]}
    return {"imageinstance": served(image)}


@route("POST", "annotation/#/review.json")
def review(request: Request, annotation_id: int) -> Reply:
    world, reviewer = request.world, request.user["id"]
    original = world.get(annotation_id, "UserAnnotation", "AlgoAnnotation")
    if world.get(original["image"], "ImageInstance").get("reviewUser") != reviewer or original["reviewed"]:
        raise RefusalError(400, "You must be the image's reviewer, and an annotation is reviewed once.")
    term_ids = request.json.get("terms") or []
    terms = [*original["_terms"], *term_ids] if world.current else term_ids or list(original["_terms"])
    original["reviewed"] = True
    giver = original["user"] if world.current else reviewer
    changes = {"parentIdent": annotation_id, "reviewUser": reviewer, "_terms": {term: [giver] for term in terms}}
    return {"reviewedannotation": _whole(world.add("ReviewedAnnotation", **original | changes))}
