"""Turns features into classes. scikit-learn fits it; it predicts from its own arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Classifier:
    """Multinomial logistic regression, with the scaling of the features folded in."""

    weights: NDArray[np.float32]  # (feature, class)
    bias: NDArray[np.float32]

    def probabilities(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        scores = features @ self.weights + self.bias
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def fit_classifier(features: NDArray[np.float32], targets: NDArray[np.float64], inverse_penalty: float) -> Classifier:
    """`targets` holds the weight with which each nucleus teaches each class, so a label can be a set of classes."""
    # Prediction does without scikit-learn, which takes a second to import.
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(features)
    rows, classes = np.nonzero(targets)
    fitted = LogisticRegression(C=inverse_penalty, max_iter=500)
    fitted.fit(scaler.transform(features)[rows], classes, sample_weight=targets[rows, classes])
    weights = fitted.coef_.T / scaler.scale_[:, None]
    return Classifier(weights.astype(np.float32), (fitted.intercept_ - scaler.mean_ @ weights).astype(np.float32))
