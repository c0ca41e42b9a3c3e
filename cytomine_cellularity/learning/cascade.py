"""The published methods' classifier: RBF support vector machines, one a question. It predicts from its own arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..nuclei.classes import BENIGN, CLASSES, LYMPHOCYTE, MALIGNANT, REJECTED, STROMAL
from ..nuclei.published import AXIS_RATIO_FEATURE, Called
from .classifier import Caller, similarity

# Each is asked as yes or no: is it a nucleus; is it epithelial; if so, malignant; if not, a lymphocyte?
STAGES = ("nucleus", "epithelial", "malignant", "lymphocyte")
CERTAIN = 30.0  # the log odds of a stage that has only one answer
_LARGEST_DEVIATIONS = 5.0  # one wild feature would put a nucleus far from every support vector
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Cascade(Caller):
    centre: NDArray[np.float32]
    scale: NDArray[np.float32]  # 0 for a feature that is not used
    vectors: NDArray[np.float16]  # (support vector, feature), unscaled
    stage: NDArray[np.int8]  # of each vector
    weights: NDArray[np.float32]  # of each vector, such that a stage gives log odds
    bias: NDArray[np.float32]  # of each stage, as are the next two
    gamma: NDArray[np.float32]
    penalty: NDArray[np.float32]  # C
    stromal_ratio: NDArray[np.float32]  # one number: from this ratio of its axes, a nucleus is stromal unasked

    def scaled(self, features: NDArray[Any]) -> NDArray[np.float32]:
        deviations = (features.astype(np.float32) - self.centre) * self.scale
        return np.asarray(deviations.clip(-_LARGEST_DEVIATIONS, _LARGEST_DEVIATIONS))

    def elongated(self, features: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(features[:, AXIS_RATIO_FEATURE] >= self.stromal_ratio)

    def log_odds(self, features: NDArray[Any]) -> NDArray[np.float32]:
        """(nucleus, stage), of yes."""
        rows, odds = self.scaled(features), np.tile(self.bias, (len(features), 1))
        for stage in np.unique(self.stage):
            own, root = self.stage == stage, np.sqrt(self.gamma[stage])
            vectors = self.scaled(self.vectors[own]) * root
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = slice(start, start + _ROWS_AT_ONCE)
                odds[some, stage] += similarity(rows[some] * root, vectors) @ self.weights[own]
        return odds

    def classify(self, features: NDArray[Any]) -> Called:
        odds = self.log_odds(features).T
        nucleus, epithelial, malignant, lymphocyte = odds > 0
        within = np.where(epithelial, np.where(malignant, MALIGNANT, BENIGN), np.where(lymphocyte, LYMPHOCYTE, STROMAL))
        calls = np.where(nucleus, within, REJECTED)
        _, first, second, third = 1 / (1 + np.exp(-odds.clip(-CERTAIN, CERTAIN)))
        probabilities = np.column_stack(
            [first * second, first * (1 - second), (1 - first) * third, (1 - first) * (1 - third)]
        )
        elongated = self.elongated(features)
        calls[elongated], probabilities[elongated] = STROMAL, np.arange(len(CLASSES)) == STROMAL
        return calls, probabilities
