from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cytomine_cellularity.methods.network import Network
from cytomine_cellularity.methods.nuclei import ray_directions
from cytomine_cellularity.pretraining.datasets import NUCLEUS_SETS, REGIONS, read_set
from cytomine_cellularity.pretraining.fields import FINE_RAYS, Field
from cytomine_cellularity.pretraining.nucleus_crops import SHARES, draw_crops

from helpers import HE


@pytest.fixture
def torch():
    pytest.importorskip("onnx", reason="needs the pretrain extra")
    return pytest.importorskip("torch", reason="needs the pretrain extra")


@pytest.fixture
def field():
    """One black ellipse, long and tilted, on white."""
    shear, centre = np.array([[1 / 16, 0.04], [0, 1 / 8]]), np.array([90.0, 110])
    offsets = np.stack(np.mgrid[:200, :200][::-1], -1) + 0.5 - centre
    rgb = np.where(np.linalg.norm(offsets @ shear, axis=-1, keepdims=True) < 1, 0, [255] * 3).astype(np.uint8)
    radii = 1 / np.linalg.norm(ray_directions(FINE_RAYS) @ shear, axis=1)
    box, allowed = np.array([0.0, 0, 200, 200]), np.eye(4, dtype=bool)[:1]
    return Field("nucls", "patient", "hospital", 0.5, rgb, box, "", centre[None], allowed, radii[None], np.ones(1))


def test_targets_turn_with_the_picture(field, monkeypatch):
    monkeypatch.setattr("cytomine_cellularity.pretraining.nucleus_crops._INKED_SHARE", 0)
    crops = draw_crops([field] * 10, np.random.default_rng(0), plain_views=2)
    assert len(crops.xy) >= 15
    for crop, xy, radii in zip(crops.crop, crops.xy, crops.radii, strict=True):
        for margin_px, dark in ((-2.5, True), (3.5, False)):
            x, y = (xy + (radii[:, None] + margin_px) * ray_directions()).astype(int).clip(0, 159).T
            assert ((crops.rgb[crop][y, x].mean(axis=1) < 128) == dark).all()
        assert crops.centre_map[crop][int(xy[1] / 2), int(xy[0] / 2)] > 0.85
    assert (
        np.unique(crops.identity, return_inverse=True)[1] == np.unique(crops.crop // 2, return_inverse=True)[1]
    ).all()


def test_only_train_rows_are_read_and_whole_hospitals_set_aside(data):
    names = (*NUCLEUS_SETS[1:], "ucsb")
    fields = [field for name in names for field in read_set(data / name)]
    rows = pd.concat(pd.read_csv(data / name / "images.csv") for name in names)
    assert len(fields) == (rows.split == "train").sum()
    assert not {field.patient for field in fields} & set(rows.patient[rows.split == "test"])
    tcga = [field for field in fields if field.patient.startswith("TCGA")]
    assert not {field.hospital for field in tcga if field.set_aside} & {
        field.hospital for field in tcga if not field.set_aside
    }


def test_the_labelled_boxes_lie_on_train_slides(data):
    slides = pd.read_csv(data / "sources.csv").query("set == 'slides' and split == 'train'").set_index("image")
    boxes = pd.read_csv(REGIONS).join(slides, on="image")
    assert ((boxes.left < boxes.right) & (boxes.right <= boxes.width)).all()
    assert ((boxes.top < boxes.bottom) & (boxes.bottom <= boxes.height)).all()


def test_training_is_seeded_and_the_export_computes_nearly_the_same(torch, field, tmp_path):
    from cytomine_cellularity.pretraining.export import export_nucleus_network as export
    from cytomine_cellularity.pretraining.fit import Batches, Recipe, fit
    from cytomine_cellularity.pretraining.nucleus_losses import nucleus_losses
    from cytomine_cellularity.pretraining.nucleus_network import NucleusNetwork

    def trained(name, seed=7):
        torch.manual_seed(seed)
        batches = Batches([field], SHARES, draw_crops, Recipe(3, seed, fields=1, rate=6e-3))
        return fit(NucleusNetwork(), batches, nucleus_losses, tmp_path / name)

    rgb, (first, second, resumed) = HE[:288, :320].copy(), map(trained, "aba")
    assert export(first, [rgb]) == export(second, [rgb]) == export(resumed, [rgb])
    with pytest.raises(ValueError, match="other settings"):
        trained("a", seed=8)

    network, xy = Network(0.3, 96, *export(first, [rgb])), np.float32([[97, 97], [177, 133], [223, 191]])
    centre_map, maps = network.maps(rgb)
    with torch.no_grad():
        logits, expected_maps = first.trunk(torch.tensor(rgb[None]).float())
        expected = first.heads(first.heads.sample(expected_maps, torch.zeros(3).long(), torch.tensor(xy)))
    core = np.s_[48:-48, 48:-48]
    pairs = zip([centre_map[core], *network.at(maps, xy)[:3]], [logits[0].sigmoid()[core], *expected], strict=True)
    for exported, original in pairs:
        assert np.abs(exported - original.numpy()).max() < 0.1 * np.ptp(original.numpy())


def test_the_tissue_network_learns_a_diagnosis_and_its_export_keeps_it(torch, field, tmp_path):
    import onnxruntime

    from cytomine_cellularity.pretraining import tissue_network as tissue
    from cytomine_cellularity.pretraining.export import export_tissue_network
    from cytomine_cellularity.pretraining.fit import Batches, Recipe, fit

    blank = replace(field, dataset="ucsb", diagnosis="benign", rgb=np.full_like(field.rgb, 200))
    batches = Batches(
        [blank, replace(blank, diagnosis="malignant", rgb=HE)],
        tissue.SHARES,
        tissue.draw_windows,
        Recipe(120, 0, fields=6, rate=3e-3, muon=False),
    )
    torch.manual_seed(0)
    network = fit(tissue.TissueNetwork(), batches, tissue.tissue_losses, tmp_path / "tissue")
    windows = tissue.draw_windows(list(batches.fields) * 40, np.random.default_rng(1))
    session = onnxruntime.InferenceSession(export_tissue_network(network, windows.rgb))
    _, features = session.run(None, {"rgb": windows.rgb.astype(np.float32)})
    assert ((features[:, 0] > 0) == windows.malignant).mean() > 0.9
