"""TIFF and SVS files. Tiles are decoded directly, which is several times faster than through OpenSlide."""

import functools
import re
import threading
from typing import Any

import numpy as np
import tifffile

from ..errors import CellularityError
from .slide import Box, Level, PixelSize, Rgb, Slide, on_white

_CACHE_BYTES = 48 * 2**20  # neighbouring analysis tiles share the file's tiles under their halos
_UM_PER_UNIT = {
    "nm": 1e-3,
    "µm": 1.0,
    "\\u00B5m": 1.0,
    "um": 1.0,
    "micron": 1.0,
    "mm": 1e3,
    "centimeter": 1e4,
    "inch": 25400.0,
}
_COLOUR = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)


class TiffSlide(Slide):
    def __init__(self, file: tifffile.TiffFile) -> None:
        self._file = file
        self._lock = threading.Lock()
        series = file.series[0]
        self._pages: list[Any] = [level.keyframe for level in series.levels]
        _check(series, self._pages, file.filehandle.size)
        self.mpp = _pixel_size(file, self._pages[0])
        self.levels = [_level(page, self._pages[0]) for page in self._pages]
        tile_bytes = 3 * self._pages[0].tilewidth * self._pages[0].tilelength
        self._tile = functools.lru_cache(_CACHE_BYTES // max(tile_bytes, 1))(self._decode_tile)
        self._whole = functools.cache(self._map_whole)

    def read(self, level: int, box: Box) -> Rgb:
        page = self._pages[level]
        if not page.is_tiled or page.axes != "YXS":
            with self._lock:
                whole = self._whole(level)
            return on_white(whole[box.slices])
        rgb = np.empty((box.height, box.width, 3), np.uint8)
        width, height = page.tilewidth, page.tilelength
        for row in range(box.top // height, -(-box.bottom // height)):
            for column in range(box.left // width, -(-box.right // width)):
                tile = Box(column * width, row * height, (column + 1) * width, (row + 1) * height)
                shared, pixels = tile.within(box), self._tile(level, row * page.chunked[1] + column)
                rgb[shared.relative_to(box).slices] = 255 if pixels is None else pixels[shared.relative_to(tile).slices]
        return rgb

    def close(self) -> None:
        self._tile.cache_clear()
        self._whole.cache_clear()
        self._file.close()

    def _decode_tile(self, level: int, index: int) -> Rgb | None:
        """None for a tile that the scanner left out."""
        page = self._pages[level]
        if not page.databytecounts[index]:
            return None
        with self._lock:
            self._file.filehandle.seek(page.dataoffsets[index])
            data, decode = self._file.filehandle.read(page.databytecounts[index]), page.decode
        return on_white(decode(data, index, jpegtables=page.jpegtables)[0][0])

    def _map_whole(self, level: int) -> Rgb:
        """Strips and planes cannot be read by the tile, so they are mapped from disk and not held in memory."""
        page = self._pages[level]
        return np.moveaxis(np.asarray(page.asarray(out="memmap")), page.axes.index("S"), -1)


def _check(series: Any, pages: list[Any], file_bytes: int) -> None:
    first = pages[0]
    if first.photometric not in _COLOUR or first.samplesperpixel not in (3, 4):
        raise CellularityError("The TIFF is not an RGB picture: it is grey, indexed or has separate channels.")
    if first.photometric == tifffile.PHOTOMETRIC.YCBCR and first.compression.name not in ("JPEG", "OJPEG"):
        raise CellularityError("The TIFF holds YCbCr values outside JPEG. Save it as RGB.")
    if first.dtype != np.uint8:
        raise CellularityError(f"The TIFF has {first.bitspersample} bits a channel. Save it with 8.")
    if series.ndim != 3:
        raise CellularityError(f"The TIFF is a stack of pictures (shape {series.shape}). Save one plane.")
    if any(np.add(page.dataoffsets, page.databytecounts).max() > file_bytes for page in pages):
        raise CellularityError("The file is truncated. Copy it again.")


def _level(page: Any, full: Any) -> Level:
    # A level's size is rounded, so the ratio of sizes is only near the whole factor that made it.
    ratio = full.imagewidth / page.imagewidth
    whole = abs(full.imagewidth / round(ratio) - page.imagewidth) <= 1
    return Level(Box(0, 0, page.imagewidth, page.imagelength), round(ratio) if whole else ratio)


def _pixel_size(file: tifffile.TiffFile, page: Any) -> PixelSize | None:
    if aperio := re.search(r"\|MPP = ([\d.]+)", page.description):
        return float(aperio[1]), float(aperio[1])
    if file.ome_metadata:
        images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (images[0] if isinstance(images, list) else images)["Pixels"]
        sizes = [
            pixels.get(f"PhysicalSize{axis}", 0) * _UM_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        ]
        if all(sizes):
            return sizes[0], sizes[1]
    unit = (file.imagej_metadata or {}).get("unit") or tifffile.RESUNIT(page.resolutionunit).name.lower()
    across, down = page.resolution
    if "XResolution" not in page.tags or unit not in _UM_PER_UNIT or not across or not down:
        return None
    return _UM_PER_UNIT[unit] / across, _UM_PER_UNIT[unit] / down
