"""The tissue network, the windows that teach it, and its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ..classes import BENIGN, MALIGNANT
from ..columns import Columns
from ..methods.method import MPP
from ..methods.network.tissue import BLANK_LEVEL, INPUT_PX, WINDOW_PX
from ..slides.slide import Box
from .augment import View, from_another_lab
from .fields import NO_CELL, Field, scaled

IMAGENET_WEIGHTS = "timm/resnet18.a1_in1k"
# A source that gave one diagnosis alone would teach its own look in place of cancer's.
SHARES = {
    "nucls": 0.15,
    "nucls ducts": 0.05,
    "brca_m2c": 0.14,
    "brecahad malignant": 0.03,
    "ucsb benign": 0.12,
    "ucsb malignant": 0.06,
    "breast slides benign": 0.05,
    "breast slides malignant": 0.05,
    "slides benign": 0.04,
    "slides malignant": 0.03,
    f"slides {NO_CELL}": 0.02,
    "atlas benign": 0.11,
    "atlas malignant": 0.06,
    "ebhi benign": 0.04,
    "ebhi malignant": 0.04,
    "oral benign": 0.03,
    "oral malignant": 0.03,
}
_MEAN_LEVEL, _LEVEL_SPREAD = 115.0, 58.0  # of ImageNet
_CUT_SHARE, _CUT_SIDE_UM = 0.25, (55, 95)
_INPUT_MPP = MPP * WINDOW_PX / INPUT_PX
_PIXEL_CENTRES = np.arange(INPUT_PX, dtype=np.float32) + 0.5
_RESTAINING = 1.3
_PLAIN_EPITHELIUM, _FEWEST_IN_A_DUCT = 6, 8  # nuclei
_LEAST_BENIGN_WEIGHT, _LEAST_MALIGNANT_WEIGHT = 0.3, 0.1
_SMOOTHING = 0.02


class _Block(nn.Module):
    """ResNet's basic block, with the names that the published weights use."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        narrowing = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*narrowing if stride > 1 else ())

    def forward(self, features: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))
        return functional.relu(self.downsample(features) + change)


class TissueNetwork(nn.Module):
    """ResNet-18 to its third stage. The stem and first stage keep the weights that they start with."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(_Block(64, 64), _Block(64, 64))
        self.layer2 = nn.Sequential(_Block(64, 128), _Block(128, 128))
        self.layer3 = nn.Sequential(_Block(128, 256), _Block(256, 256))
        self.head = nn.Linear(256, 2)
        for part in (self.conv1, self.bn1, self.layer1):
            part.requires_grad_(False)

    def stages(self, rgb: Tensor) -> list[Tensor]:
        """From (window, row, column, channel) levels of 0-255 to the mean features of each stage."""
        levels = (rgb.permute(0, 3, 1, 2) - _MEAN_LEVEL) / _LEVEL_SPREAD
        features, means = functional.max_pool2d(self.bn1(self.conv1(levels)).relu(), 3, 2, 1), []
        for stage in (self.layer1, self.layer2, self.layer3):
            features = stage(features)
            means.append(features.mean((2, 3)))
        return means

    def forward(self, rgb: Tensor) -> Tensor:
        """For each window, the logits of being malignant and of holding epithelium."""
        return self.head(self.stages(rgb)[-1])  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Windows(Columns):
    rgb: NDArray[np.uint8]
    malignant: NDArray[np.float32]  # the share of its epithelium; NaN where that is unknown
    epithelium: NDArray[np.float32]  # from none, 0, to plenty, 1; NaN where no nucleus is labelled


def draw_windows(fields: Sequence[Field], rng: np.random.Generator) -> Windows:
    """One from each field."""
    return Windows.joined([_window(field, rng) for field in fields])


def _window(field: Field, rng: np.random.Generator) -> Windows:
    corner, opposite = field.labelled_box.reshape(2, 2)
    room = np.maximum((opposite - corner) / 2 - 32 / field.mpp, 8 / field.mpp)
    centre = (corner + opposite) / 2 + rng.uniform(-1, 1, 2) * room
    # nucls's fields are smaller than a window, so a blank margin must not pass for a sign of cancer.
    half_px = (rng.uniform(*_CUT_SIDE_UM) / 2 if rng.random() < _CUT_SHARE else 100) / field.mpp
    origin, end = (centre - half_px).clip(0).astype(int), (centre + half_px).astype(int)
    scale = 0.5 if field.mpp == MPP else 1.0  # turning alone would alias
    rgb = scaled(field.rgb[origin[1] : end[1], origin[0] : end[0]], scale)
    view = View.random((centre - origin) * scale, INPUT_PX, _INPUT_MPP / field.mpp * scale, rng)
    if field.diagnosis:
        labels = float(field.diagnosis == "malignant"), 0.0 if field.diagnosis == NO_CELL else np.nan
    else:
        reach = np.abs(view.positions((field.xy - origin) * scale) - INPUT_PX / 2).max(axis=1, initial=0)
        labels = _labels_of(field.allowed[reach < INPUT_PX / 2])
    seen = from_another_lab(view.pixels(rgb), _RESTAINING, rng)
    seen[~view.shows(Box(0, 0, *rgb.shape[1::-1]), _PIXEL_CENTRES)] = BLANK_LEVEL
    return Windows(seen[None], *np.array(labels, np.float32)[:, None])


def _labels_of(allowed: NDArray[np.bool_]) -> tuple[float, float]:
    """From the labels of a window's nuclei. In a tumour, the label epithelial is malignant."""
    known = allowed[~allowed.all(axis=1)]
    if len(known) < len(allowed) / 2:
        return np.nan, np.nan
    epithelial = known[known[:, [MALIGNANT, BENIGN]].any(axis=1)]
    return epithelial[:, MALIGNANT].sum() / max(len(epithelial), 1), 1 - np.exp(-len(epithelial) / _PLAIN_EPITHELIUM)


def with_ducts_apart(field: Field) -> Field:
    """nucls's few fields of benign epithelium get a share of their own."""
    benign = (field.allowed[:, BENIGN] & ~field.allowed[:, MALIGNANT]).sum()
    return replace(field, dataset=f"{field.dataset} ducts") if benign >= _FEWEST_IN_A_DUCT else field


def tissue_losses(network: TissueNetwork, windows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A cancer's field also holds plain stroma, so a window counts by how much epithelium it seems to hold."""
    malignancy, epithelium = network(windows["rgb"].float()).T
    known, labelled, target = (
        ~windows["epithelium"].isnan(),
        ~windows["malignant"].isnan(),
        windows["malignant"].nan_to_num(),
    )
    weight = torch.where(known, windows["epithelium"], epithelium.detach().sigmoid())
    weight = weight.maximum(torch.where(target > 0.5, _LEAST_MALIGNANT_WEIGHT, _LEAST_BENIGN_WEIGHT)) * labelled
    error = functional.binary_cross_entropy_with_logits
    malignancy_error = error(malignancy, target * (1 - 2 * _SMOOTHING) + _SMOOTHING, reduction="none")
    epithelium_error = error(epithelium, windows["epithelium"].nan_to_num(), reduction="none")
    return {
        "malignancy": (malignancy_error * weight).sum() / weight.sum(),
        "epithelium": 0.3 * (epithelium_error * known).sum() / known.sum().clamp(min=1),
    }
