"""Requests, replies and the table of routes."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from requests_toolbelt import MultipartDecoder

from .world import Item, RefusalError, World, served


@dataclass(frozen=True)
class Request:
    world: World
    user: Item
    query: dict[str, str]
    content_type: str
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def file(self) -> bytes:
        for part in MultipartDecoder(self.body, self.content_type).parts:
            if b'name="files[]"' in part.headers[b"Content-Disposition"]:
                return bytes(part.content)
        raise RefusalError(400, "No File attached")


# JSON, JSON with a status, bytes, or a function that makes the bytes once the world is unlocked.
Reply = Item | tuple[int, Item] | bytes | Callable[[], bytes]
Handler = Callable[..., Reply]
_ROUTES: list[tuple[str, re.Pattern[str], Handler]] = []


def route(method: str, path: str) -> Callable[[Handler], Handler]:
    """In `path`, # stands for a number and * for a name. The handler gets the request, then each of those."""
    pattern = re.escape(f"/api/{path}").replace(r"\#", r"(\d+)").replace(r"\*", "([^/]+)")

    def register(handler: Handler) -> Handler:
        _ROUTES.append((method, re.compile(pattern), handler))
        return handler

    return register


def dispatch(method: str, path: str, request: Request) -> Reply:
    for route_method, pattern, handler in _ROUTES:
        if route_method == method and (match := pattern.fullmatch(path)):
            return handler(request, *(int(part) if part.isdigit() else part for part in match.groups()))
    raise RefusalError(404, f"No route for {method} {path}")


def collection(request: Request, items: list[Item], pageable: bool = False) -> Item:
    """Paged by max and offset, or, where the current core uses Spring's paging, by page and size."""
    if pageable and request.world.current:
        size = min(int(request.query.get("size", 20)), 2000)
        offset = size * int(request.query.get("page", 0))
    else:
        size, offset = int(request.query.get("max", 0)) or len(items), int(request.query.get("offset", 0))
    page = [served(item) for item in items[offset : offset + size]]
    pages = math.ceil(len(items) / max(size, 1))
    return {"collection": page, "offset": offset, "perPage": size, "size": len(items), "totalPages": pages}
