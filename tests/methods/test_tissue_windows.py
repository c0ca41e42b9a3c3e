"""Where the tissue network looks. A made-up network reports each window's mean level as its log odds."""

from types import SimpleNamespace

import numpy as np
import pytest

from cytomine_cellularity.methods.network.tissue import BLANK_LEVEL, INPUT_PX, WINDOW_PX, tissue_features
from cytomine_cellularity.slides.slide import Box

HALO_PX = WINDOW_PX // 2


class MeanLevel:
    def __init__(self, epithelium=1.0):
        self.seen, self.epithelium = [], epithelium

    def get_outputs(self):
        return [None, SimpleNamespace(shape=[None, 1])]

    def run(self, _, inputs):
        self.seen += list(windows := inputs["rgb"])
        return np.full(len(windows), self.epithelium), windows.mean(axis=(1, 2, 3))[:, None]


def log_odds(network, image, xy, core=None, seams=None):
    """Beyond the image it is black, which no window may show."""
    size = np.array(image.shape[1::-1], float)
    core = core or Box(0, 0, *image.shape[1::-1]).aligned(32)
    padded = np.pad(image, [(HALO_PX, HALO_PX + 32)] * 2 + [(0, 0)])
    rgb = padded[core.top : core.bottom + WINDOW_PX, core.left : core.right + WINDOW_PX]
    return tissue_features(
        network, rgb, core.grown(HALO_PX), size, np.array(xy, float), {} if seams is None else seams
    )[:, 0]


def test_a_window_at_the_edge_moves_inwards():
    image = np.full((400, 500, 3), 200, np.uint8)
    assert log_odds(MeanLevel(), image, [(1, 1), (499, 399), (250, 2)]) == pytest.approx(200)


def test_an_image_smaller_than_a_window_is_framed_in_grey_and_not_mirrored():
    log_odds(network := MeanLevel(), np.full((96, 96, 3), 200, np.uint8), [(10, 10), (90, 50)])
    for window in network.seen:
        assert (window == 200).mean() == pytest.approx(1 / 4)
        assert (window == BLANK_LEVEL).mean() == pytest.approx(3 / 4)
        assert window[INPUT_PX // 2, INPUT_PX // 2, 0] == 200


@pytest.mark.parametrize("epithelium", [0.1, 1.0])
def test_every_tile_gives_a_nucleus_the_same_features(epithelium):
    rng = np.random.default_rng(0)
    image = np.kron(rng.integers(0, 256, (42, 42, 1)), np.ones((50, 50, 3))).astype(np.uint8)
    core = Box(1792, 1536, 2112, 2048)  # the slide ends in it
    xy = rng.uniform(core[:2], (2100, 2048), (50, 2))
    whole = log_odds(MeanLevel(epithelium), image, xy)
    assert np.ptp(whole) > 10
    assert log_odds(MeanLevel(epithelium), image, xy, core) == pytest.approx(whole)


def test_neighbouring_tiles_share_the_windows_on_their_seam():
    image = np.random.default_rng(0).integers(0, 256, (2100, 2100, 3), np.uint8)
    left, right, seams = Box(256, 256, 512, 512), Box(512, 256, 768, 512), {}
    log_odds(MeanLevel(), image, [(500, 300)], left, seams)
    expected = log_odds(alone := MeanLevel(), image, [(520, 300)], right)
    assert log_odds(second := MeanLevel(), image, [(520, 300)], right, seams) == expected
    assert len(second.seen) == len(alone.seen) / 2
