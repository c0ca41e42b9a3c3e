"""An image on the server, as a slide."""

import io

import imagecodecs
import numpy as np
from PIL import PngImagePlugin

from ..errors import CellularityError
from ..slides.colour_profile import to_srgb
from ..slides.slide import Box, Level, Rgb, Slide, on_white
from .connection import Connection, Json, PassingError

_LARGEST_WINDOW_PX = 2048  # servers refuse or silently shrink windows of over 10,000 px, and time out well before


class ServerSlide(Slide):
    """It has one level, since the generations disagree on what a window's zoom means."""

    def __init__(self, connection: Connection, image: Json) -> None:
        if not image.get("width") or not image.get("height"):
            raise CellularityError("The server does not know this image's width and height. Upload it again.")
        self._connection, self._path = connection, f"imageinstance/{image['id']}"
        self.levels = [Level(Box(0, 0, image["width"], image["height"]), 1)]
        across = image.get("physicalSizeX") or image.get("resolution")
        self.mpp = (float(across), float(image.get("physicalSizeY") or across)) if across else None

    def read(self, level: int, box: Box) -> Rgb:
        if max(box.width, box.height) <= _LARGEST_WINDOW_PX:
            return self._window(box)
        rgb = np.empty((box.height, box.width, 3), np.uint8)
        for window in box.split(_LARGEST_WINDOW_PX):
            rgb[window.relative_to(box).slices] = self._window(window)
        return rgb

    def overview(self, side_px: int) -> Rgb:
        full = self.levels[0].box
        if max(full) <= side_px:
            return self.read(0, full)
        # The same picture as thumb.png, for which cores since 5.2.0 give HTTP 500.
        rgb = self._connection.download(f"{self._path}/preview.png", _decode, maxSize=side_px)
        zoom = max(rgb.shape[:2]) / max(full)
        if np.abs(np.multiply(full[2:], zoom) - rgb.shape[1::-1]).max() > 2:
            raise CellularityError(
                f"The server's thumbnail, {rgb.shape[1]} × {rgb.shape[0]}, is not the image's shape."
            )
        return rgb

    def _window(self, box: Box) -> Rgb:
        # JPEG is quicker for the server, but compressing again shifts purity by about two points.
        path = f"{self._path}/window-{box.left}-{box.top}-{box.width}-{box.height}.png"
        rgb = self._connection.download(path, _decode)
        if rgb.shape[:2] != (box.height, box.width):
            raise CellularityError(f"The server sent {rgb.shape[1]} × {rgb.shape[0]} pixels for {path}.")
        return rgb


def _decode(content: bytes) -> Rgb:
    try:
        pixels = imagecodecs.png_decode(content)
    except (
        imagecodecs.PngError,
        ValueError,
    ) as error:  # a legacy core hides its image server's errors in an empty reply
        raise PassingError("The server sent no picture. Is its image server running?") from error
    if pixels.ndim < 3 or pixels.shape[2] < 3:
        raise CellularityError("The picture is grey. H&E has to be in colour.")
    # The image server does not apply a file's colour profile, but passes it on in a PNG.
    convert = to_srgb(PngImagePlugin.PngImageFile(io.BytesIO(content)).info.get("icc_profile"))
    return convert(on_white(pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)))
