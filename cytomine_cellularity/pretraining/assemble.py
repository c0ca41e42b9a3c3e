"""From trained networks to the model file: its classifier, interval, reference sample and check of the pixel size."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from sklearn.neural_network import MLPClassifier

from ..classes import BENIGN, CLASSES, MALIGNANT
from ..methods.examples import Examples, Reference
from ..methods.method import MPP
from ..methods.network import Network
from ..methods.network.classifier import LinearClassifier
from ..methods.network.features import SIZE
from ..methods.network.tissue import MALIGNANCY
from ..model import USUAL_LIMITS, Model
from ..slides.slide import Rgb, resized
from ..slides.tiling import BLOCK_PX
from .augment import from_another_lab
from .export import export_nucleus_network
from .fields import Field, sampling_odds
from .nucleus_crops import SHARES, draw_crops
from .nucleus_network import HALO_PX, NucleusNetwork
from .validation import LOWEST_THRESHOLD, Found, found_in, nuclei_of

# Chosen on bach's `tune` rows and the set-aside patients; docs/model-card.md says how.
_MALIGNANCY_OFFSET, _DOUBT = -0.8, [-1.8, 1.8]
# The tissue network is taught to ignore scale, yet large nuclei are a sign of cancer in every lab.
_LOG_ODDS_A_LOG_RADIUS, _USUAL_LOG_RADIUS_PX = 2.0, 2.0
_NEST_GAP_UM = 24.0  # about two cells
_RANGE_FIELDS = 32
# Where the networks' counts begin to move; docs/scores.md has the figures.
LIMITS = USUAL_LIMITS | {"sharpness": 0.24, "blurred": 0.18, "small_nuclei": 0.79, "large_nuclei": 0.88}
LIMITS |= {"stain_distance": 1.35, "exposure_slack": 1.0}
# Without other organs, the small crowded nuclei of lymph nodes and gut would pass for a wrong pixel size.
_PROBE_SHARES = {"nucls": 0.2, "brca_m2c": 0.3, "tnbc": 0.05, "brecahad malignant": 0.08, "ucsb malignant": 0.03}
_PROBE_SHARES |= {"ucsb benign": 0.02, "atlas benign": 0.18, "atlas malignant": 0.14}
_PROBE_ZOOMS, _PROBE_FIELDS, _PROBE_SIDE_PX = (0.5, 1, 2), 2500, 256
_FEWEST_TO_PROBE, _PROBED_NUCLEI, _PROBE_UNITS = 8, 20, 64
_SUSPICION = 1.0, 2.0  # added to the log odds of too small and too large, so that only a plainly right size vouches
_REFERENCE_SETS = ("nucls", "brca_m2c", "ucsb")
_REFERENCE_FIELDS = 4  # a patient
_REFERENCE_SIZES = {False: 6000, True: 3000}  # from the other patients, and from the set-aside ones


def bare_model(trained: NucleusNetwork, tissue_network: bytes, fields: Sequence[Field]) -> Model:
    """The networks and their classifier, with the lowest threshold and nothing known of their errors."""
    rng = np.random.default_rng(0)
    picks = rng.choice(len(fields), _RANGE_FIELDS, p=sampling_odds(fields, SHARES))
    crops = draw_crops([fields[pick] for pick in picks], rng).rgb
    network = Network(LOWEST_THRESHOLD, HALO_PX, *export_nucleus_network(trained, list(crops)), tissue_network)
    count, columns = len(network.feature_names), [0, 0, 1, 2]  # epithelium stands for both of its classes
    weights, malignancy = np.zeros((count, len(CLASSES)), np.float32), np.zeros(count + 1, np.float32)
    weights[: trained.classes.in_features] = trained.classes.weight.detach().numpy().T[:, columns]
    malignancy[network.columns([MALIGNANCY, SIZE])] = 1, _LOG_ODDS_A_LOG_RADIUS
    malignancy[-1] = _MALIGNANCY_OFFSET - _LOG_ODDS_A_LOG_RADIUS * _USUAL_LOG_RADIUS_PX
    classifier = LinearClassifier(weights, trained.classes.bias.detach().numpy()[columns], malignancy=malignancy)
    empty = Reference.none(count), Examples.none(count)
    return Model(network, classifier, *empty, "network", doubt=_DOUBT, nest_gap_um=_NEST_GAP_UM)


def with_reference(model: Model, fields: Sequence[Field]) -> Model:
    """Adds what the model keeps of its training fields: a sample of their nuclei, and what its flags rest on."""
    by_patient, rng = defaultdict(list), np.random.default_rng(0)
    for field in fields:
        if field.dataset in _REFERENCE_SETS:
            by_patient[field.group, field.patient].append(field)
    patients = [[own[row] for row in rng.permutation(len(own))] for own in by_patient.values()]
    found = [_with_diagnosis(found_in(field, model), model) for own in patients for field in own[:_REFERENCE_FIELDS]]
    return replace(model, reference=_reference(found, rng), scale_probe=_scale_probe(model, fields), limits=LIMITS)


def _with_diagnosis(found: Found, model: Model) -> Found:
    """In a field with a diagnosis, the nuclei that plainly look epithelial take it as their label."""
    if found.field.diagnosis:
        epithelial = model.classifier.probabilities(found.features)[:, [MALIGNANT, BENIGN]].sum(axis=1) > 0.6
        found.allowed[epithelial] = np.array(CLASSES) == found.field.diagnosis
    return found


def _reference(found: Sequence[Found], rng: np.random.Generator) -> Reference:
    """A patient counts as the root of their number of labelled nuclei."""
    parts = []
    for nuclei in found:
        known, field = ~nuclei.allowed.all(axis=1), nuclei.field
        sources = (np.full(known.sum(), source) for source in (field.dataset, field.patient, field.set_aside))
        parts.append(Reference(nuclei.features[known].astype(np.float16), nuclei.allowed[known], *sources))
    every, samples = Reference.joined(parts), []
    for set_aside, size in _REFERENCE_SIZES.items():
        group = every[every.set_aside == set_aside]
        sizes = Counter(group.patient.tolist())
        odds = np.array([sizes[patient] ** -0.5 for patient in group.patient.tolist()])
        samples.append(group[np.sort(rng.choice(len(group), min(size, len(group)), False, odds / odds.sum()))])
    return Reference.joined(samples)


def _scale_probe(model: Model, fields: Sequence[Field]) -> list[list[float]]:
    """A small network that judges each nucleus alone, so that a few lymphocytes can vouch for a large-celled cancer.

    See `Model.scale_probe`. The tissue's features get no weight.
    """
    network = replace(model.method, tissue_network=b"", halo_px=BLOCK_PX)  # type: ignore[call-arg]
    rng, found, kinds = np.random.default_rng(0), [], []
    for pick in rng.choice(len(fields), _PROBE_FIELDS, p=sampling_odds(fields, _PROBE_SHARES)):
        for kind, zoom in enumerate(_PROBE_ZOOMS):
            if len(features := nuclei_of(network, _zoomed(fields[pick], zoom, rng)).features) >= _FEWEST_TO_PROBE:
                found.append(rng.choice(features, _PROBED_NUCLEI))
                kinds += [kind] * _PROBED_NUCLEI
    features = np.vstack(found)
    centre, spread = features.mean(axis=0), features.std(axis=0) + 1e-3
    fitted = MLPClassifier((_PROBE_UNITS,), alpha=0.01, early_stopping=True, random_state=0)
    fitted.fit((features - centre) / spread, kinds)
    (inward, outward), (inner_bias, outer_bias) = fitted.coefs_, fitted.intercepts_
    probe = np.zeros((_PROBE_UNITS + 1, len(model.method.feature_names) + 3))
    probe[:-1, model.method.columns(network.feature_names)] = weights = inward.T / spread
    probe[:, -3] = *(inner_bias - weights @ centre), 1  # the last unit is always 1, and carries the biases
    probe[:, -2:] = np.vstack([outward, outer_bias]) @ [[1, 0], [-1, -1], [0, 1]]
    probe[-1, -2:] += _SUSPICION
    return list(probe.round(5).tolist())


def _zoomed(field: Field, zoom: float, rng: np.random.Generator) -> Rgb:
    """A square of the field with nuclei `zoom` times their size, in a stain and focus that must not pass for a zoom."""
    scale = zoom * field.mpp / MPP
    side = min(round(_PROBE_SIDE_PX / scale), *field.rgb.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in field.rgb.shape[:2])
    rgb = resized(field.rgb[top : top + side, left : left + side], *(round(side * scale),) * 2)
    # Enlarging softens a picture, so the others are softened too.
    if scale < 2 and rng.random() < 0.6:
        rgb = np.asarray(cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.4, 2)), np.uint8)
    return from_another_lab(rgb, 1.7 * rng.uniform(0.3, 1), rng)
