"""What the nucleus network is taught. Points, boxes and outlines all teach it."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ..classes import BENIGN, MALIGNANT
from .nucleus_network import NucleusNetwork

_JITTER_PX = 1.0  # about how far a found peak lies from the labelled centre
_SMOOTHING = 0.05


def nucleus_losses(network: NucleusNetwork, crops: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weighted terms whose sum is minimised. `crops` holds the columns of `Crops`."""
    logits, maps = network.trunk(crops["rgb"].float())
    centre_error = functional.binary_cross_entropy_with_logits(logits, crops["centre_map"], reduction="none")
    jitter = torch.randn_like(crops["xy"]) * _JITTER_PX
    shift, log_radii, scores = network.at(maps, crops["crop"], crops["xy"] + jitter)
    return {
        "centres": 13 * _mean(centre_error, crops["labelled"]),
        "radii": 3 * _mean((log_radii - crops["radii"].log()).abs().mean(1), crops["radii_weight"]),
        "shift": 0.3 * _mean((shift + jitter).abs().mean(1), crops["radii_weight"]),
        "classes": _class_loss(scores, crops["allowed"], crops["crop"]),
        "agreement": 4 * _disagreement(scores.softmax(1), crops["identity"]),
    }


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp(min=1)


def _class_loss(scores: Tensor, allowed: Tensor, crop: Tensor) -> Tensor:
    """Epithelium is one class here. Whether it is malignant is for the tissue network to say."""
    allowed = torch.cat([allowed[:, MALIGNANT, None] | allowed[:, BENIGN, None], allowed[:, BENIGN + 1 :]], 1)
    log_p, known = scores.log_softmax(1), (~allowed.all(1)).float()
    likelihood = (1 - _SMOOTHING) * log_p.masked_fill(~allowed, -1e4).logsumexp(1) + _SMOOTHING * log_p.mean(1)
    # Nuclei of one crop are alike, so a crowded crop counts as the root of its number.
    return -_mean(likelihood, known / torch.bincount(crop, known)[crop].clamp(min=10).sqrt())


def _disagreement(probabilities: Tensor, identity: Tensor) -> Tensor:
    """How far the views of one nucleus differ, so that its class depends on neither viewpoint nor stain."""
    _, nucleus, views = torch.unique(identity, return_inverse=True, return_counts=True)
    mean = probabilities.new_zeros(len(views), probabilities.shape[1]).index_add(0, nucleus, probabilities)
    return _mean((probabilities - (mean / views[:, None])[nucleus]).square().sum(1), views[nucleus] > 1)
