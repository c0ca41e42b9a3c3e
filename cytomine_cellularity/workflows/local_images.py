"""Local files as a source of images, for `predict` and `train`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from ..slides.annotation_files import AnnotationFiles
from ..slides.local import open_slide
from ..slides.manifest import read_manifest
from ..slides.slide import PixelSize, Slide, checked_pixel_size

_PIXEL_SIZE_FIX = "Give it in µm a pixel, with --mpp or in a --manifest."


class LocalImages:
    """The images of a run, each once, with what the manifest and annotation files say of them."""

    def __init__(
        self,
        paths: Sequence[Path],
        mpp: float | None,
        manifest: Path | None,
        annotations: Path | None,
        labels: Mapping[str, str],
    ) -> None:
        """The manifest's pixel sizes come before `mpp`."""
        self.paths, self._mpp = list({path.resolve(): path for path in paths}.values()), mpp
        self.entries = read_manifest(manifest, self.paths)
        self.annotations = AnnotationFiles(annotations, self.paths, labels) if annotations else None

    @contextmanager
    def open(self, path: Path) -> Iterator[tuple[Slide, PixelSize]]:
        listed = self.entries[path].mpp
        with closing(open_slide(path)) as slide:
            yield slide, checked_pixel_size(slide, self._mpp if listed is None else listed, _PIXEL_SIZE_FIX)
