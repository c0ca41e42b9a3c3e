"""An image on the server, as a slide."""

import io
import logging
import threading
from collections.abc import Callable
from functools import partial

import imagecodecs
import numpy as np
from PIL import JpegImagePlugin, PngImagePlugin

from ..errors import CellularityError
from ..slides.colour_profile import to_srgb
from ..slides.pyramid import decode_jpeg
from ..slides.slide import Box, Level, Rgb, Slide, on_white, resized
from .connection import Connection, Json, PassingError

log = logging.getLogger(__name__)

# A default tile with its halo fits. Servers refuse or silently shrink over 10,000 px, and time out well before.
_LARGEST_WINDOW_PX = 2560
# A legacy core hides its image server's errors in an empty reply.
_NO_PICTURE = "The server sent no picture. Is its image server running?"
_TRIAL_PX = 128
_COARSEST_STEPS = 29.1, 43.6  # the mean quantisation of brightness and of colour at quality 75, which was measured
_MOST_TINT, _MOST_NOISE = 2.0, 16.0  # in 8-bit levels


class ServerSlide(Slide):
    """It has one level and exact pixels, until `allow_jpeg` is called."""

    def __init__(self, connection: Connection, image: Json) -> None:
        if not image.get("width") or not image.get("height"):
            raise CellularityError("The server does not know this image's width and height. Upload it again.")
        self._connection, self._path = connection, f"imageinstance/{image['id']}"
        self._whole: Rgb | None = None  # of an image so small that its overview is all of it
        self._is_trial_due, self._trying = False, threading.Lock()
        self._jpeg_to_srgb: Callable[[Rgb], Rgb] | None = None  # None while tiles come as PNG
        self.levels = [Level(Box(0, 0, image["width"], image["height"]), 1)]
        across = image.get("physicalSizeX") or image.get("resolution")
        self.mpp = (float(across), float(image.get("physicalSizeY") or across)) if across else None

    def allow_jpeg(self) -> None:
        """For a slide that is to be shrunk, which averages JPEG's errors away. It also gets a level of half the size.

        That level is made here: a server takes longer to shrink a tile than to send it whole. See docs/servers.md.
        """
        full = self.levels[0]
        self.levels, self._is_trial_due = [full, Level(Box(0, 0, full.box.width // 2, full.box.height // 2), 2)], True

    def read(self, level: int, box: Box) -> Rgb:
        if level == 0 and self._whole is not None:
            return self._whole[box.slices].copy()
        shrink = int(self.levels[level].downsample)
        if len(windows := box.split(_LARGEST_WINDOW_PX // shrink)) == 1:
            return self._window(box, shrink)
        rgb = np.empty((box.height, box.width, 3), np.uint8)
        for window in windows:
            rgb[window.relative_to(box).slices] = self._window(window, shrink)
        return rgb

    def overview(self, side_px: int) -> Rgb:
        full = self.levels[0].box
        if max(full) <= side_px:
            self._whole = self.read(0, full)
            return self._whole.copy()
        # The same picture as thumb.png, for which cores since 5.2.0 give HTTP 500.
        rgb = self._connection.download(f"{self._path}/preview.png", _from_png, maxSize=side_px)
        zoom = max(rgb.shape[:2]) / max(full)
        if np.abs(np.multiply(full[2:], zoom) - rgb.shape[1::-1]).max() > 2:
            raise CellularityError(
                f"The server's thumbnail, {rgb.shape[1]} × {rgb.shape[0]}, is not the image's shape."
            )
        return rgb

    def _window(self, box: Box, shrink: int) -> Rgb:
        source = Box(*(edge * shrink for edge in box))
        with self._trying:
            if self._is_trial_due:
                self._jpeg_to_srgb, self._is_trial_due = self._try_jpeg(source), False
        path = self._window_path(source)
        if convert := self._jpeg_to_srgb:
            return convert(self._connection.download(f"{path}.jpg", partial(_from_jpeg, source, shrink)))
        rgb = self._connection.download(f"{path}.png", _from_png)
        _check_size(rgb.shape[1::-1], source)
        return resized(rgb, box.width, box.height)

    def _window_path(self, box: Box) -> str:
        return f"{self._path}/window-{box.left}-{box.top}-{box.width}-{box.height}"

    def _try_jpeg(self, tile: Box) -> Callable[[Rgb], Rgb] | None:
        """Fetches the middle of a tile both ways. Returns the conversion to sRGB, or None if JPEG will not do."""
        x, y = (tile.left + tile.right) // 2, (tile.top + tile.bottom) // 2
        spot = Box(x, y, x, y).grown(_TRIAL_PX // 2).within(tile)
        exact, profile = self._connection.download(f"{self._window_path(spot)}.png", _png_and_profile)
        _check_size(exact.shape[1::-1], spot)
        try:
            self._connection.download(f"{self._window_path(spot)}.jpg", partial(_check_jpeg, spot, exact))
        except CellularityError as error:
            log.warning("Tiles are fetched as PNG, which is slower than JPEG. %s", error)
            return None
        return to_srgb(profile)  # the image server leaves the profile out of a JPEG


def _check_jpeg(asked: Box, exact: Rgb, content: bytes) -> None:
    """Raises unless a server's JPEG can stand for these pixels."""
    if exact.shape[2] != 3 or exact.dtype != np.uint8:
        raise CellularityError("The image has transparency, or more than 8 bits.")
    error = _from_jpeg(asked, 1, content) - exact.astype(np.float32)
    tables = JpegImagePlugin.JpegImageFile(io.BytesIO(content)).quantization.values()
    if any(np.mean(table) > coarsest for table, coarsest in zip(tables, _COARSEST_STEPS, strict=False)):
        raise CellularityError("The server's JPEG has a quality below 75.")
    if np.abs(error.mean(axis=(0, 1))).max() > _MOST_TINT or np.abs(error).mean() > _MOST_NOISE:
        raise CellularityError("The server's JPEG shows other colours, or another place.")


def _check_size(size: tuple[int, ...], asked: Box) -> None:
    if size != (asked.width, asked.height):
        raise CellularityError(f"The server sent {size[0]} × {size[1]} pixels for {asked.width} × {asked.height}.")


def _from_jpeg(asked: Box, shrink: int, content: bytes) -> Rgb:
    try:
        _check_size(JpegImagePlugin.JpegImageFile(io.BytesIO(content)).size, asked)
        return decode_jpeg(content, shrink)
    except (SyntaxError, OSError, ValueError) as error:
        raise PassingError(_NO_PICTURE) from error


def _png_and_profile(content: bytes) -> tuple[Rgb, bytes | None]:
    """The image server does not apply a file's colour profile, but passes it on in a PNG."""
    try:
        pixels = imagecodecs.png_decode(content)
    except (imagecodecs.PngError, ValueError) as error:
        raise PassingError(_NO_PICTURE) from error
    if pixels.ndim < 3 or pixels.shape[2] < 3:
        raise CellularityError("The picture is grey. H&E has to be in colour.")
    return pixels, PngImagePlugin.PngImageFile(io.BytesIO(content)).info.get("icc_profile")


def _from_png(content: bytes) -> Rgb:
    pixels, profile = _png_and_profile(content)
    return to_srgb(profile)(on_white(pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)))
