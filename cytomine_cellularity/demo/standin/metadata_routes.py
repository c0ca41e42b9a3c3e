"""Properties, attached files, descriptions and tags."""

from .routing import Reply, Request, collection, route
from .world import Item, RefusalError, served


def _owner(request: Request, values: Item, is_file: bool = False) -> Item:
    """Checks that the user may annotate what `values` points to, and returns the two keys that point there."""
    world = request.world
    domain = world.domain(values["domainClassName"], values["domainIdent"])
    if domain is world.project and (is_file or not world.legacy) and not request.user["_manager"]:
        raise RefusalError(403, "You must be project manager.")
    world.check_may_write(request.user, domain.get("user"))
    return {"domainClassName": domain["class"], "domainIdent": domain["id"]}


def _of(request: Request, kind: str, class_name: str, domain_id: int) -> list[Item]:
    return request.world.all(kind, domainIdent=request.world.domain(class_name, domain_id)["id"])


def _key_and_value(body: Item) -> Item:
    if not str(body.get("value") or "").strip() or not 0 < len(body["key"]) <= 255:
        raise RefusalError(400, "A property needs a key and a value.")
    return {"key": body["key"], "value": str(body["value"])}


@route("GET", "domain/*/#/property.json")
def properties(request: Request, class_name: str, domain_id: int) -> Reply:
    return collection(request, _of(request, "Property", class_name, domain_id))


@route("POST", "domain/*/#/property.json")
def add_property(request: Request, class_name: str, domain_id: int) -> Reply:
    """Never an update: Spring stores any duplicate, and legacy refuses only one of equal value."""
    values = _owner(request, request.json) | _key_and_value(request.json)
    if request.world.legacy and request.world.all("Property", **values):
        raise RefusalError(409, "Property already exists")
    return {"property": request.world.add("Property", **values)}


@route("PUT", "domain/*/#/property/#.json")
def update_property(request: Request, class_name: str, domain_id: int, property_id: int) -> Reply:
    stored = request.world.get(property_id, "Property")
    stored |= _owner(request, stored) | _key_and_value(request.json) | {"updated": request.world.now_ms()}
    if not request.world.legacy:
        stored["created"] = request.json.get("created")  # Spring erases it unless it is sent along
    return {"property": stored}


@route("DELETE", "domain/*/#/property/#.json")
def delete_property(request: Request, class_name: str, domain_id: int, property_id: int) -> Reply:
    return {"property": _delete(request, "Property", property_id)}


@route("GET", "domain/*/#/attachedfile.json")
def files(request: Request, class_name: str, domain_id: int) -> Reply:
    return collection(request, _of(request, "AttachedFile", class_name, domain_id))


@route("POST", "attachedfile.json")
def attach(request: Request) -> Reply:
    if len(request.file) > request.world.largest_file_bytes:
        raise RefusalError(500, "")
    owner = _owner(request, request.query, is_file=True)
    return served(request.world.add("AttachedFile", filename=request.query["filename"], _content=request.file, **owner))


@route("GET", "attachedfile/#/download")
def download(request: Request, file_id: int) -> Reply:
    return bytes(request.world.get(file_id, "AttachedFile")["_content"])


@route("DELETE", "attachedfile/#.json")
def detach(request: Request, file_id: int) -> Reply:
    return {"attachedfile": _delete(request, "AttachedFile", file_id)}


def _delete(request: Request, kind: str, item_id: int) -> Item:
    stored = request.world.get(item_id, kind)
    _owner(request, stored, is_file=kind == "AttachedFile")
    request.world.remove(stored)
    return served(stored)


@route("GET", "domain/*/#/description.json")
def description(request: Request, class_name: str, domain_id: int) -> Reply:
    for found in _of(request, "Description", class_name, domain_id):
        return found
    raise RefusalError(404, "Description not found")


@route("POST", "description.json")
def describe(request: Request) -> Reply:
    owner = _owner(request, request.json)
    if request.world.all("Description", **owner):
        raise RefusalError(409, "Description already exists")
    return {"description": request.world.add("Description", data=request.json["data"], **owner)}


@route("GET", "domain/*/#/tag_domain_association.json")
def tags(request: Request, class_name: str, domain_id: int) -> Reply:
    if request.world.current and class_name.endswith("Annotation"):
        raise RefusalError(500, "")  # for everyone but the server's admins
    return collection(request, _of(request, "TagDomainAssociation", class_name, domain_id), pageable=True)


@route("POST", "tag.json")
def add_tag(request: Request) -> Reply:
    return {"data" if request.world.current else "tag": served(request.world.add("Tag", name=request.json["name"]))}


@route("POST", "tag_domain_association.json")
def attach_tag(request: Request) -> Reply:
    world, body = request.world, request.json
    tag, domain_id = (body[key] for key in (("tagId", "domainId") if world.current else ("tag", "domainIdent")))
    owner = _owner(request, {"domainClassName": body["domainClassName"], "domainIdent": domain_id})
    return served(world.add("TagDomainAssociation", tag=world.get(tag, "Tag")["id"], **owner))


@route("GET", "imageinstance/property/key.json")
def image_keys(request: Request) -> Reply:
    world = request.world
    images = {image["id"] for image in world.all("ImageInstance", project=int(request.query["idProject"]))}
    keys = sorted({prop["key"] for prop in world.all("Property") if prop["domainIdent"] in images})
    return {"collection": keys, "offset": 0, "perPage": len(keys), "size": len(keys), "totalPages": 1}
