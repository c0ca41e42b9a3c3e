"""Opens a file as a slide: TIFF and SVS, every other format of OpenSlide, PNG and JPEG."""

from pathlib import Path

import openslide
import tifffile
from PIL import Image

from ..errors import CellularityError
from .slide import Box, Level, PixelSize, Rgb, Slide, picture_rgb
from .tiff import TiffSlide

_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
_UM_PER_INCH = 25400


class ArraySlide(Slide):
    def __init__(self, rgb: Rgb, mpp: PixelSize | None = None) -> None:
        self._rgb, self.mpp = rgb, mpp
        self.levels = [Level(Box(0, 0, rgb.shape[1], rgb.shape[0]), 1)]

    def read(self, level: int, box: Box) -> Rgb:
        return self._rgb[box.slices]


class VendorSlide(Slide):
    """A scanner's own format, through OpenSlide. As in QuPath, the origin is the corner of the scanned area."""

    def __init__(self, path: Path) -> None:
        self._slide = openslide.OpenSlide(path)
        bounds = (self._slide.properties.get(f"openslide.bounds-{name}") for name in ("x", "y", "width", "height"))
        whole = 0, 0, *self._slide.dimensions
        self._left, self._top, width, height = (int(given or full) for given, full in zip(bounds, whole, strict=True))
        self.levels = [
            Level(Box(0, 0, max(1, round(width / downsample)), max(1, round(height / downsample))), downsample)
            for downsample in self._slide.level_downsamples
        ]
        across, down = (self._slide.properties.get(f"openslide.mpp-{axis}") for axis in "xy")
        self.mpp = (float(across), float(down)) if across and down else None

    def read(self, level: int, box: Box) -> Rgb:
        downsample = self.levels[level].downsample
        corner = self._left + round(box.left * downsample), self._top + round(box.top * downsample)
        return picture_rgb(self._slide.read_region(corner, level, (box.width, box.height)))

    def close(self) -> None:
        self._slide.close()


def open_slide(path: Path) -> Slide:
    if not path.is_file():
        raise CellularityError(f"{path} is not a file.")
    vendor = openslide.OpenSlide.detect_format(path)
    try:
        if vendor and vendor not in _PLAIN_TIFF_VENDORS:
            return VendorSlide(path)
        if vendor or path.suffix.lower() in (".tif", ".tiff", ".svs", ".btf"):
            return _open_tiff(path)
        return _open_picture(path)
    except (OSError, ValueError, IndexError, openslide.OpenSlideError, Image.DecompressionBombError) as error:
        raise CellularityError(f"The file is damaged, or not a slide, TIFF, PNG or JPEG: {error}") from error


def _open_tiff(path: Path) -> Slide:
    file = tifffile.TiffFile(path)
    try:
        if file.pages.first.compression == tifffile.COMPRESSION.APERIO_JP2000_YCBC:  # tifffile leaves it unconverted
            file.close()
            return VendorSlide(path)
        return TiffSlide(file)
    except BaseException:
        file.close()
        raise


def _open_picture(path: Path) -> Slide:
    with Image.open(path, formats=("PNG", "JPEG")) as picture:
        across, down = picture.info.get("dpi", (0, 0))
        mpp = (_UM_PER_INCH / across, _UM_PER_INCH / down) if across and down else None
        return ArraySlide(picture_rgb(picture), mpp)
