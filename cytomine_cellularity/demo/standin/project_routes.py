"""Users, the project, its terms, its images and their pixels, and legacy jobs."""

import io
from collections.abc import Callable

from PIL import Image

from ...slides.slide import Box, Rgb, resized
from .routing import Reply, Request, collection, route
from .world import Item, RefusalError, served

_LEGACY_WINDOW_PX, _SPRING_WINDOW_PX = 12_000, 10_000


@route("GET", "user/current.json")
def current_user(request: Request) -> Reply:
    return served(request.user)


@route("GET", "project/#.json")
def project(request: Request, project_id: int) -> Reply:
    if request.user.get("_outsider"):
        raise RefusalError(403, "You don't have the right to read or modify this resource!")
    return served(request.world.get(project_id, "Project"))


@route("PUT", "project/#.json")
def update_project(request: Request, project_id: int) -> Reply:
    if not request.user["_manager"]:
        raise RefusalError(403, "You must be project manager.")
    stored = request.world.get(project_id, "Project")
    stored |= {key: request.json[key] for key in ("blindMode", "isReadOnly", "isRestricted")}
    return {"project": served(stored)}


@route("GET", "project/#/user.json")
def members(request: Request, project_id: int) -> Reply:
    return collection(request, [{key: user[key] for key in ("id", "username")} for user in request.world.all("User")])


@route("GET", "project/#/term.json")
def terms(request: Request, project_id: int) -> Reply:
    request.world.get(project_id, "Project")
    page = collection(request, request.world.all("Term"), pageable=True)
    if request.world.current and len(page["collection"]) == page["perPage"]:
        raise RefusalError(500, "")  # a full page makes it count the terms, with a broken query
    return page


@route("GET", "term/#.json")
def term(request: Request, term_id: int) -> Reply:
    return served(request.world.term(term_id))


@route("POST", "term.json")
def add_term(request: Request) -> Reply:
    world, body = request.world, request.json
    if world.current:  # it checks neither the right nor the name
        return {"data": served(world.add_term(body["name"], body["color"]))}
    if not request.user["_manager"] or body["ontology"] != world.project["ontology"]:
        raise RefusalError(403, "You don't have the right to modify this ontology.")
    if world.all("Term", name=body["name"]):
        raise RefusalError(409, f"Term {body['name']} already exist!")
    return {"term": world.add_term(body["name"], body["color"])}


@route("PUT", "term/#.json")
def update_term(request: Request, term_id: int) -> Reply:
    stored = request.world.get(term_id, "Term")
    if not request.user["_manager"]:
        raise RefusalError(404 if request.world.generation == "current" else 403, "You may not modify this term.")
    stored |= {key: request.json[key] for key in ("name", "color")}
    return {"term": served(stored)}


def _as_seen(request: Request, image: Item) -> Item:
    if not request.world.project["blindMode"]:
        return served(image) | {"blindedName": None}
    hidden = {} if request.user["_manager"] else {"instanceFilename": None}
    return served(image) | {"blindedName": str(image["baseImage"])} | hidden


@route("GET", "project/#/imageinstance.json")
def images(request: Request, project_id: int) -> Reply:
    found = request.world.all("ImageInstance", project=project_id)
    return collection(request, [_as_seen(request, image) for image in reversed(found)])


@route("GET", "imageinstance/#.json")
def image(request: Request, image_id: int) -> Reply:
    return _as_seen(request, request.world.get(image_id, "ImageInstance"))


@route("GET", "imageinstance/#/window-#-#-#-#.*")
def window(request: Request, image_id: int, x: int, y: int, width: int, height: int, suffix: str) -> Reply:
    slide = request.world.get(image_id, "ImageInstance")["_slide"]
    asked = Box(x, y, x + width, y + height)
    box = asked.within(slide.levels[0].box)
    if not request.world.legacy and (box != asked or max(width, height) > _SPRING_WINDOW_PX):
        raise RefusalError(500 if request.world.generation == "current" else 400, "The region is invalid or too large.")
    return _picture(request, slide.profile, lambda: _shrunk(slide.read(0, box), _LEGACY_WINDOW_PX), suffix)


@route("GET", "imageinstance/#/preview.*")
def thumbnail(request: Request, image_id: int, suffix: str) -> Reply:
    slide, side_px = request.world.get(image_id, "ImageInstance")["_slide"], int(request.query.get("maxSize", 512))
    return _picture(request, slide.profile, lambda: _shrunk(slide.overview(side_px), side_px), suffix)


@route("GET", "imageinstance/#/thumb.*")
def listed_thumbnail(request: Request, image_id: int, suffix: str) -> Reply:
    if request.world.current:
        raise RefusalError(500, "")  # it wants a browser's token in the query
    return thumbnail(request, image_id, suffix)


def _shrunk(rgb: Rgb, side_px: int) -> Rgb:
    zoom = min(1, side_px / max(rgb.shape[:2]))
    return resized(rgb, max(1, round(rgb.shape[1] * zoom)), max(1, round(rgb.shape[0] * zoom)))


def _picture(request: Request, profile: bytes | None, read: Callable[[], Rgb], suffix: str) -> Callable[[], bytes]:
    def encode() -> bytes:
        try:
            picture = Image.fromarray(read())
        except Exception as error:
            if request.world.legacy:
                return b""  # the legacy core swallows its image server's errors
            raise RefusalError(500, "The image server failed.") from error
        kind, kept = ("JPEG", None) if suffix == "jpg" else ("PNG", profile)  # as the real image server does
        picture.save(file := io.BytesIO(), kind, compress_level=0, icc_profile=kept)
        return file.getvalue()

    return encode


@route("GET", "job/#.json")
def job(request: Request, job_id: int) -> Reply:
    return served(request.world.get(job_id, "Job"))


@route("PUT", "job/#.json")
def update_job(request: Request, job_id: int) -> Reply:
    stored, body = request.world.get(job_id, "Job"), request.json
    request.world.check_may_write(request.user, request.user["id"])
    if "project" not in body or len(body.get("statusComment") or "") > 255:
        raise RefusalError(400, "The whole job is needed, with a comment of at most 255 characters.")
    stored |= {key: body[key] for key in ("status", "progress", "statusComment")}
    stored["_history"].append((stored["status"], stored["progress"]))
    return {"job": served(stored)}


@route("DELETE", "job/#/alldata.json")
def delete_job_data(request: Request, job_id: int) -> Reply:
    world = request.world
    layer = world.all("AlgoAnnotation", user=world.all("UserJob", job=world.get(job_id, "Job")["id"])[0]["id"])
    if not request.user["_manager"]:
        raise RefusalError(403, "You must be project manager.")
    if any(annotation["reviewed"] for annotation in layer):
        raise RefusalError(400, "There are reviewed annotations. You cannot delete all job data!")
    for item in layer + world.all("JobData", job=job_id):
        world.remove(item)
    return {"message": "All data from job deleted!"}


@route("POST", "jobdata.json")
def add_job_data(request: Request) -> Reply:
    body = request.json
    job_id = request.world.get(body["job"], "Job")["id"]
    return {"jobdata": served(request.world.add("JobData", job=job_id, key=body["key"], filename=body["filename"]))}


@route("POST", "jobdata/#/upload")
def upload_job_data(request: Request, data_id: int) -> Reply:
    stored = request.world.get(data_id, "JobData")
    stored["_content"] = request.file
    return served(stored)


@route("GET", "job/#/jobdata.json")
def job_data(request: Request, job_id: int) -> Reply:
    return collection(request, request.world.all("JobData", job=job_id))


@route("GET", "jobdata/#/download")
def download_job_data(request: Request, data_id: int) -> Reply:
    return bytes(request.world.get(data_id, "JobData")["_content"])
