"""A 40× slide comes as JPEG, but only from a server whose JPEG shows what its PNG does."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from cytomine_cellularity.errors import CellularityError
from cytomine_cellularity.server.slide import ServerSlide
from cytomine_cellularity.slides.local import ArraySlide
from cytomine_cellularity.slides.slide import Box, resized

from helpers import HE, distances_to_nearest, nuclei, predict, tissue, write_tiff

FINE = resized(HE, 1000, 600)
BOX = Box(100, 40, 420, 280)
EXACT = resized(FINE, 500, 300)[BOX.slices]


def encoded(rgb, kind="JPEG", **options):
    Image.fromarray(rgb).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(project, monkeypatch, suffix, spoil):
    """`spoil` makes each reply with this suffix anew, from its pixels."""
    connection = project.connect()
    download = connection.download

    def spoilt(path, decode):
        if not path.endswith(suffix):
            return download(path, decode)
        return download(path, lambda content: decode(spoil(np.asarray(Image.open(io.BytesIO(content))))))

    monkeypatch.setattr(connection, "download", spoilt)
    slide = ServerSlide(connection, project.world.add_image("fine.svs", ArraySlide(FINE, (0.25, 0.25))))
    slide.allow_jpeg()
    return slide


@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        ("jpg", lambda rgb: encoded(rgb, quality=70), "quality below 75"),
        ("jpg", lambda rgb: encoded(rgb[:-1]), "sent 128 × 127 pixels for 128 × 128"),
        ("jpg", lambda rgb: encoded(rgb[::-1]), "another place"),
        ("jpg", lambda rgb: encoded(cv2.subtract(rgb, (0, 4, 0, 0))), "other colours"),
        ("jpg", lambda rgb: b"", "no picture"),
        ("png", lambda rgb: encoded(cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA), "PNG"), "transparency"),
    ],
    ids=["coarse", "short", "flipped", "tinted", "empty", "transparent"],
)
def test_a_jpeg_that_will_not_do_is_replaced_by_exact_pixels(spring, monkeypatch, caplog, suffix, spoil, message):
    slide = opened(spring, monkeypatch, suffix, spoil)
    for _ in range(2):
        assert np.array_equal(slide.read(1, BOX), EXACT)
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda rgb: encoded(rgb[:-1]), "sent 640 × 479 pixels"), (lambda rgb: encoded(rgb)[:-3000], "no picture")],
    ids=["short", "cut off"],
)
def test_a_wrong_tile_after_a_good_trial_is_an_error(spring, monkeypatch, spoil, message):
    slide = opened(spring, monkeypatch, "jpg", lambda rgb: encoded(rgb) if len(rgb) == 128 else spoil(rgb))
    with pytest.raises(CellularityError, match=message):
        slide.read(1, BOX)


@pytest.mark.parametrize(("mpp", "is_jpeg"), [(0.25, True), (0.263, True), (0.5, False)])
def test_only_a_40x_slide_comes_as_jpeg_and_its_nuclei_lie_as_on_disk(make_project, tmp_path, mpp, is_jpeg):
    rgb = resized(tissue(round(5400 * mpp / 0.5), round(200 * mpp / 0.5)), 5400, 200)
    project = make_project("community", rgb=rgb)
    project.image |= {"physicalSizeX": mpp, "physicalSizeY": mpp}
    project.predict(max_annotations=0, out=tmp_path / "server")
    found = nuclei(tmp_path / "server", "case 1")[["x", "y"]]
    expected = predict(write_tiff(tmp_path / "a.tif", rgb, mpp), tmp_path / "disk")[1][["x", "y"]]
    for one, other in ((found, expected), (expected, found)):
        assert (distances_to_nearest(one, other) * mpp < 1).mean() > 0.9
    assert (project.count("GET", ".jpg") > 1, project.count("GET", ".png") == 2) == (is_jpeg, is_jpeg)
