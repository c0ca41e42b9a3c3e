"""Residual cancer burden (RCB) of Symmans et al., J Clin Oncol 2007."""

import math
from collections.abc import Sequence

CLASS_LIMITS = (1.36, 3.28)  # the highest burden in class I, and in class II
_POWER = 0.17


def residual_cancer_burden(
    diameters_mm: Sequence[float], cellularity: float, in_situ_share: float, nodes_positive: int, metastasis_mm: float
) -> float:
    """`diameters_mm` are the bed's two, and `metastasis_mm` is that of the largest nodal metastasis."""
    primary = cellularity * (1 - in_situ_share) * math.sqrt(math.prod(diameters_mm))
    nodal = 4 * (1 - 0.75**nodes_positive) * metastasis_mm
    return 1.4 * math.pow(primary, _POWER) + math.pow(nodal, _POWER)


def burden_class(burden: float) -> str:
    """There is no class 0: only a pathologist declares a complete response."""
    return ("I", "II", "III")[sum(burden > limit for limit in CLASS_LIMITS)]
