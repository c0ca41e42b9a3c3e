"""What the network is taught. Points, boxes and outlines all teach it, and a label is a set of allowed classes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..nuclei.classes import BENIGN, MALIGNANT
from ..nuclei.peaks import find_peaks
from .architecture import Network
from .crops import Batch

_JITTER_PX = 1.0  # about how far a found peak lies from the labelled centre
_SURE_PEAK = 0.3
_SMOOTHING = 0.05


def batch_losses(network: Network, batch: Batch) -> dict[str, Tensor]:
    """The weighted terms whose sum is minimised."""
    logits, maps = network.trunk(torch.from_numpy(batch.rgb).permute(0, 3, 1, 2))
    labelled = torch.from_numpy(batch.labelled)
    centre_error = functional.binary_cross_entropy_with_logits(logits, torch.tensor(batch.centre_map), reduction="none")

    # A field with only a diagnosis has no labelled nuclei, so the network's own stand in.
    found = {
        crop: find_peaks(logits[crop].detach().sigmoid().numpy(), _SURE_PEAK)[0]
        for crop in np.flatnonzero(batch.diagnosis != "")
    }
    crop = torch.tensor(np.concatenate([batch.crop, *(np.full(len(xy), crop) for crop, xy in found.items())]))
    xy = torch.tensor(np.concatenate([batch.xy, *found.values()]))
    jitter = torch.randn_like(xy) * _JITTER_PX
    shift, log_radii, embedding = network.heads(maps, crop, xy + jitter)
    scores, known = network.classes(embedding), len(batch.xy)

    radii_weight = torch.tensor(batch.radii_weight)
    radii_error = (log_radii[:known] - torch.tensor(batch.radii).log()).abs().mean(1)
    benign = torch.tensor(batch.diagnosis == "benign")[crop[known:]]
    return {
        "centres": 10 * _mean(centre_error, labelled),
        "radii": 3 * _mean(radii_error, radii_weight),
        "shift": 0.3 * _mean((shift + jitter)[:known].abs().mean(1), radii_weight),
        "classes": _class_loss(scores[:known], torch.tensor(batch.allowed), crop[:known]),
        "diagnosis": 0.2 * _diagnosis_loss(scores[known:], benign, crop[known:]),
    }


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp(min=1)


def _tempered(weight: Tensor, crop: Tensor) -> Tensor:
    """Nuclei of one crop are alike, so a crowded crop counts as the root of its number."""
    return weight / torch.bincount(crop, weight)[crop].clamp(min=10).sqrt()


def _class_loss(scores: Tensor, allowed: Tensor, crop: Tensor) -> Tensor:
    log_p = scores.log_softmax(1)
    likelihood = (1 - _SMOOTHING) * log_p.masked_fill(~allowed, -1e4).logsumexp(1) + _SMOOTHING * log_p.mean(1)
    return -_mean(likelihood, _tempered((~allowed.all(1)).float(), crop))


def _diagnosis_loss(scores: Tensor, benign: Tensor, crop: Tensor) -> Tensor:
    """A diagnosis teaches only malignant or benign, on nuclei that look epithelial.

    A plain "not malignant" label would teach that ducts are stroma.
    """
    epithelial = scores.softmax(1)[:, [MALIGNANT, BENIGN]].sum(1).detach()
    side = scores[:, [MALIGNANT, BENIGN]].log_softmax(1)
    return -_mean(torch.where(benign, side[:, 1], side[:, 0]), _tempered(epithelial, crop))
