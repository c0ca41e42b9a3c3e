"""The network: a trunk that maps nucleus centres, and heads that run only at those centres."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..nuclei.classes import CLASSES
from ..nuclei.peaks import RAYS

# Channels are multiples of 8, which is what ONNX Runtime's AVX2 convolutions work in.
WIDTHS = (24, 32, 48, 64)
STRIDES_PX = (4, 8, 16, 32)
EMBEDDING = 64
_MEAN_LEVEL = 153.0
_RING_PX = 5.0


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.change = _convolution(width, width)[:2]

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + self.change(x), inplace=True)


class Trunk(nn.Module):
    """A U-Net. The centre map sees no further than a tile's halo, so tiles agree on the nuclei at their seam.

    The deepest level sees further, and informs only the class.
    """

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse, context = WIDTHS
        self.fine = nn.Sequential(_convolution(3, 8, 4, 2), _convolution(8, fine, 3, 2), _Residual(fine))
        self.middle = nn.Sequential(_convolution(fine, middle, 3, 2), _Residual(middle), _Residual(middle))
        self.coarse = nn.Sequential(_convolution(middle, coarse, 3, 2), _Residual(coarse))
        self.context = nn.Sequential(
            _Residual(coarse), _convolution(coarse, context, 3, 2), _Residual(context), _Residual(context)
        )
        self.from_coarse, self.up_middle = _convolution(coarse, middle, 1), _convolution(middle, middle)
        self.from_middle, self.up_fine = _convolution(middle, fine, 1), _convolution(fine, fine)
        # Four outputs a cell give a centre map at stride 2 without any costly layer at that stride.
        self.centres = nn.Conv2d(fine, 4, 3, padding=1)
        nn.init.constant_(self.centres.get_parameter("bias"), -3.0)

    def forward(self, rgb: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From (crop, channel, row, column) levels of 0-255 to centre logits and channel-last feature maps."""
        fine = self.fine(rgb - _MEAN_LEVEL)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up_middle(middle + functional.interpolate(self.from_coarse(coarse), scale_factor=2.0))
        fine = self.up_fine(fine + functional.interpolate(self.from_middle(middle), scale_factor=2.0))
        maps = [level.permute(0, 2, 3, 1) for level in (fine, middle, coarse, self.context(coarse))]
        return functional.pixel_shuffle(self.centres(fine), 2)[:, 0], maps


def _sample(features: Tensor, stride_px: int, crop: Tensor, xy: Tensor) -> Tensor:
    """Bilinear samples of a channel-last map at (nucleus, point, 2) positions, as one row a nucleus."""
    _, height, width, channels = features.shape
    position = xy / stride_px - 0.5
    corner = position.floor()
    weights = torch.stack([1 - (position - corner), position - corner], -1)
    cells = corner.long()[..., None] + torch.arange(2)
    columns, rows = cells[:, :, 0].clamp(0, width - 1), cells[:, :, 1].clamp(0, height - 1)
    index = (crop[:, None, None, None] * height + rows[..., None]) * width + columns[:, :, None]
    weight = (weights[:, :, 1, :, None] * weights[:, :, 0, None, :]).reshape(-1, 1, 4)
    corners = features.reshape(-1, channels).index_select(0, index.reshape(-1)).reshape(-1, 4, channels)
    return (weight @ corners).reshape(-1, xy.shape[1] * channels)


class Heads(nn.Module):
    """For each centre: a correction of its position, the log radii of its outline, and an embedding."""

    ring: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ring", _RING_PX * torch.tensor([[0.0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]]))
        self.near = len(self.ring) * WIDTHS[0] + WIDTHS[1]
        self.outline = nn.Sequential(nn.Linear(self.near, 128), nn.ReLU(), nn.Linear(128, 2 + RAYS))
        self.embed = nn.Sequential(nn.Dropout(0.1), nn.Linear(self.near + sum(WIDTHS[2:]), EMBEDDING), nn.ReLU())

    def forward(self, maps: list[Tensor], crop: Tensor, xy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points = [xy[:, None] + self.ring] + [xy[:, None]] * (len(maps) - 1)
        levels = zip(maps, STRIDES_PX, points, strict=True)
        features = torch.cat([_sample(level, stride, crop, at) for level, stride, at in levels], 1)
        outline = self.outline(features[:, : self.near])
        return outline[:, :2], outline[:, 2:] + 2, self.embed(features)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.heads = Trunk(), Heads()
        self.classes = nn.Linear(EMBEDDING, len(CLASSES))
