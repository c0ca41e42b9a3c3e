"""Learning a lab's tissue from regions and diagnoses. The lab is made up from the reference sample's epithelium."""

from dataclasses import replace

import numpy as np
import pytest

from cytomine_cellularity.classes import BENIGN, CALLS, MALIGNANT
from cytomine_cellularity.methods.examples import Examples
from cytomine_cellularity.model import load_model, parse_model
from cytomine_cellularity.training.outcome import checks_of
from cytomine_cellularity.training.validation import validate

MODEL = load_model()
TISSUE = MODEL.method.columns(MODEL.method.tissue_features)
KNOWN = MODEL.reference.features[MODEL.reference.set_aside]
EPITHELIUM = KNOWN[MODEL.classifier.probabilities(KNOWN)[:, [MALIGNANT, BENIGN]].sum(axis=1) > 0.9]


def image(number, label, benign_share=0.0, log_odds=1.0):
    """The shipped model takes all of this lab's epithelium for cancer. A few other features tell its kinds apart."""
    rng = np.random.default_rng([number, label == "malignant"])
    features = EPITHELIUM[rng.choice(len(EPITHELIUM), 60)].astype(np.float32)
    malignant = (np.arange(60) >= benign_share * 60) & (label == "malignant")
    weights, bias = MODEL.classifier.malignancy[:-1], MODEL.classifier.malignancy[-1]
    features[:, TISSUE[0]] += rng.normal(log_odds + malignant, 0.5) - features @ weights - bias
    features[:, TISSUE[-16:-8]] += 1  # the lab's stain
    features[:, TISSUE[-8:]] += np.where(malignant, 0.7, -0.7)[:, None]
    allowed, flags = np.tile(np.array(CALLS) == label, (60, 1)), np.ones(60, bool)
    keys, xy = np.full(60, f"{label} {number}"), np.zeros((60, 2), np.float32)
    return Examples(features.astype(np.float16), allowed, ~flags, flags, keys, xy)


def lab(label, count=6, first=0, **options):
    return Examples.joined([image(number, label, **options) for number in range(first, first + count)])


def trained(*parts, old=MODEL):
    examples = Examples.joined(parts)
    new = replace(old, classifier=old.refitted(examples, {}), examples=examples, calibration={})
    validation = validate(old, new.classifier, examples, {})
    new = replace(new, doubt=validation.doubt)
    return new, checks_of(old, new, validation, {})


def log_odds(model, examples):
    return np.subtract(*np.log(model.classifier.probabilities(examples.features)[:, [MALIGNANT, BENIGN]].T))


def called_malignant(model, label):
    return (log_odds(model, lab(label, first=100)) > 0).mean()


@pytest.mark.parametrize("benign_share", [0, 0.4])
def test_both_kinds_are_learned_even_if_cancers_hold_benign_tissue(benign_share):
    new, checks = trained(lab("benign"), lab("malignant", benign_share=benign_share))
    assert called_malignant(MODEL, "benign") > 0.9
    assert called_malignant(new, "benign") < 0.1 < 0.9 < called_malignant(new, "malignant")
    assert [check.text for check in checks if not check.passed] == []


def test_many_tumour_free_images_do_not_outvote_one_cancer():
    assert called_malignant(trained(lab("benign", 30), lab("malignant", 1))[0], "malignant") > 0.9


def test_tumour_free_images_alone_do_not_make_everything_benign():
    new, checks = trained(lab("benign", 20))
    assert called_malignant(new, "benign") < 0.35 < 0.7 < called_malignant(new, "malignant")
    # Whatever cancer it has unlearned is in doubt, and not ruled out.
    assert new.doubt[0] < MODEL.doubt[0] - 1
    assert all(check.passed for check in checks)
    assert "untested on your cancers" in checks[1].text


def test_cancers_alone_make_no_default_and_nothing_surer():
    cancers = lab("malignant", log_odds=-2)
    new, checks = trained(cancers)
    moved = (log_odds(new, cancers) - log_odds(MODEL, cancers)).mean()
    assert moved > 0.5
    assert new.doubt[1] == pytest.approx(MODEL.doubt[1] + moved, abs=0.2)
    assert (checks[1].passed, "Add tumour-free ones" in checks[1].text) == (False, True)


def test_a_tumour_free_image_that_looks_malignant_widens_the_doubt():
    odd = image(50, "malignant", log_odds=MODEL.doubt[1] + 2)
    odd = replace(odd, allowed=image(50, "benign").allowed)
    new, _ = trained(lab("benign"), lab("malignant"), odd)
    assert (log_odds(new, odd) > new.doubt[1]).mean() <= 0.25
    assert new.doubt[1] > MODEL.doubt[1] + 1


def test_a_stored_model_still_knows_the_shipped_classifier():
    new = parse_model(trained(lab("benign"), lab("malignant"))[0].to_bytes(), "model")
    assert called_malignant(new, "benign") < 0.1
    assert replace(MODEL, classifier=new.classifier.pretrained()).digest == MODEL.digest


def test_regions_turn_no_stroma_into_epithelium():
    stroma = KNOWN[~np.isin(MODEL.classifier.calls(KNOWN), [MALIGNANT, BENIGN])]
    new, _ = trained(lab("benign"), replace(lab("malignant", 2), features=stroma[:120]))
    assert np.array_equal(new.classifier.calls(stroma), MODEL.classifier.calls(stroma))


def test_the_correction_does_not_see_the_tissue_features():
    points = lab("benign", 1)
    scale = MODEL.refitted(replace(points, by_region=~points.by_region), {}).scale
    assert np.flatnonzero(scale == 0).tolist() == TISSUE
