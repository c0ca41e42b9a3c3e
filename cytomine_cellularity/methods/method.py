"""The protocol that every method follows. Code outside this package uses nothing else of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..slides.slide import Box, Rgb
from ..slides.tiling import BLOCK_PX, Grid
from .examples import Examples, Patients, Reference
from .nuclei import Nuclei

MPP = 0.5  # the scale at which nuclei are found

# Given the pixels of a window, its box on the grid and the slide's size there. Beyond that size is only context.
FindNuclei = Callable[[Rgb, Box, NDArray[np.float64]], Nuclei]
# For each nucleus: its index in `CALLS`, and the probability of each of `CLASSES` if it is a nucleus.
Called = tuple[NDArray[np.intp], NDArray[np.float32]]


class SlidePixels(Protocol):
    """What a method may read of a slide besides its tiles. Pixels that cannot be read raise `CellularityError`."""

    grid: Grid  # at `MPP`
    box: Box  # the whole slide, on that grid
    threads: int  # that may read at once

    def overview(self, side_px: int) -> Rgb: ...

    def read(self, window: Box) -> Rgb: ...


@dataclass(frozen=True)
class Classifier(ABC):
    """Turns features, a row a nucleus, into classes. Every field is an array, stored in the model file by its name."""

    @abstractmethod
    def classify(self, features: NDArray[Any]) -> Called: ...

    def calls(self, features: NDArray[Any]) -> NDArray[np.intp]:
        return self.classify(features)[0]

    def probabilities(self, features: NDArray[Any]) -> NDArray[np.float32]:
        return self.classify(features)[1]

    @property
    def knows_epithelium(self) -> bool:
        """If not, its class benign stands for every nucleus that is not malignant."""
        return True

    def pretrained(self) -> "Classifier | None":
        """The classifier as it was before any user's label; None if labels are all that it knows."""
        return None


@dataclass(frozen=True)
class MethodReport:
    """What a method adds to the report of a training run. The model stores it under these names."""

    remarks: list[str] = field(default_factory=list)  # what the labels could not teach
    stages: list[dict[str, Any]] = field(default_factory=list)  # each support vector machine, and its best features
    trials: list[dict[str, Any]] = field(default_factory=list)  # Azimi's Table 1


@dataclass(frozen=True)
class Method(ABC):
    """Finds nuclei, measures named features on them, and fits the classifier of those features.

    The model file stores its fields: those that are bytes as entries of their own, and the others in the header.
    """

    name: ClassVar[str]
    features_version: ClassVar[int]  # changes with anything that would give a stored classifier other features
    classifier_type: ClassVar[type[Classifier]]
    two_class: ClassVar[bool] = False  # it only tells cancer from the rest
    # The `Model.doubt` of an untrained one. From nuclei alone, benign epithelium cannot be told from cancer.
    first_doubt: ClassVar[tuple[float, float]] = 0.0, 100.0
    appearance_features: ClassVar[tuple[str, ...]]  # a nucleus's own stain and shape; suggested fields differ in them
    # By these two, tissue is told to be unfamiliar. A method that brings every slide to one stain has neither.
    # The stain is 12 optical densities: mean and SD inside the nucleus, then around it, each of red, green and blue.
    stain_features: ClassVar[tuple[str, ...]] = ()
    confidence_feature: ClassVar[str] = ""

    threshold: float  # the lowest peak that can be a nucleus
    halo_px: int  # as far as a nucleus and its class draw on their surroundings

    @property
    def block_px(self) -> int:
        """Tiles begin at multiples of this."""
        return BLOCK_PX

    @property
    @abstractmethod
    def feature_names(self) -> tuple[str, ...]:
        """Of the columns of `Nuclei.features`."""

    def columns(self, names: Iterable[str]) -> list[int]:
        """Where these features are in a row. A name that the method lacks raises `ValueError`."""
        return [self.feature_names.index(name) for name in names]

    @abstractmethod
    def for_slide(self, slide: SlidePixels) -> FindNuclei:
        """Looks at the slide as a whole, if it needs to. What it returns is called for each tile, on many threads."""

    def corrected(self, nuclei: Nuclei, called: Called) -> Called:
        """The classifier's calls for all nuclei of a window, after any step that looks at several together."""
        return called

    def check_enough(self, examples: Examples) -> None:  # noqa: B027 (most labels will do)
        """Raises `CellularityError` if these labels are too few to make a model."""

    @abstractmethod
    def fit(self, old: Any, reference: Reference, examples: Examples, patients: Patients) -> Classifier:
        """A classifier that has learned `examples`, in place of what users taught `old`, a `classifier_type`."""

    def report(self, classifier: Any, examples: Examples, patients: Patients) -> MethodReport:
        """On a classifier that `fit` made from `examples`."""
        return MethodReport()

    @classmethod
    def untrained(cls) -> tuple[Self, Classifier] | None:
        """What training starts from; None if it starts from the shipped model."""
        return None

    @classmethod
    def from_stored(cls, header: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> Self:
        values = {**header, **{name: array.tobytes() for name, array in arrays.items() if "." not in name}}
        return cls(**{part.name: values[part.name] for part in fields(cls)})


def similarity(rows: NDArray[Any], landmarks: NDArray[Any]) -> NDArray[Any]:
    """The Gaussian kernel, in place of scikit-learn's so that prediction need not import it."""
    exponent = rows @ (2 * landmarks.T)
    exponent -= (rows**2).sum(axis=1)[:, None]
    exponent -= (landmarks**2).sum(axis=1)
    return np.asarray(np.exp(exponent.clip(-30, 0, out=exponent), out=exponent))
