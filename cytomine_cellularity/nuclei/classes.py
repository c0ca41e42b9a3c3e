"""The classes of nuclei, and the labels that name one class or a set of them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

CLASSES = ("malignant", "benign", "lymphocyte", "stromal")
MALIGNANT, BENIGN = CLASSES.index("malignant"), CLASSES.index("benign")

LABEL_CLASSES: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in CLASSES},
    "epithelial": ("malignant", "benign"),
    "non-cancer": ("benign", "lymphocyte", "stromal"),
}


def allowed_classes(labels: Iterable[str]) -> NDArray[np.bool_]:
    """One row a label, one column a class. An empty label allows every class, so it teaches nothing."""
    rows = [[not label or name in LABEL_CLASSES[label] for name in CLASSES] for label in labels]
    return np.array(rows, dtype=bool).reshape(-1, len(CLASSES))
