"""What the two published methods have in common, and how it differs from the network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..slides.slide import Box, Rgb
from .table import Nuclei

PUBLISHED = ("peikari", "azimi")
AXIS_RATIO_FEATURE = 0  # in both methods

FindNuclei = Callable[[Rgb, Box, NDArray[np.float64]], Nuclei]  # as `Network.find_nuclei`
Called = tuple[NDArray[np.intp], NDArray[np.float32]]  # indices in `CALLS`, and the probability of each class


@dataclass(frozen=True)
class Published(ABC):
    """Segments by rule and measures by formula. Unlike the network, it has to see a slide's colours first."""

    name: ClassVar[str]
    features_version: ClassVar[int]  # changes with anything that would give a stored classifier other features
    feature_names: ClassVar[tuple[str, ...]]
    halo_px: ClassVar[int]
    threshold: float  # the lowest peak that can be a marker for the watershed; a slide may raise it

    @abstractmethod
    def for_slide(self, sample: Sequence[Rgb]) -> FindNuclei:
        """`sample` is some patches of the slide's tissue. On glass there are none."""

    def corrected(self, nuclei: Nuclei, called: Called) -> Called:
        """The classifier's calls for all nuclei of a window, after any step that looks at several together."""
        return called


def published_method(name: str) -> Published:
    """Imported late, since the network does without SciPy and scikit-image."""
    method: Published = getattr(import_module(f".{name}", __package__), name.capitalize())()
    return method
