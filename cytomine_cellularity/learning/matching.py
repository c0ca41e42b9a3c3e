"""Pairs found nuclei with labelled ones."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

MATCH_UM = 5.0


def match(
    found_um: NDArray[np.float64], labelled_um: NDArray[np.float64], unmatched_um: float = 1e4
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Row numbers of one-to-one pairs within `MATCH_UM`, with the least distance in all.

    A label without a nucleus costs `unmatched_um`. The default makes as many pairs as possible, as scoring wants.
    """
    labels, nuclei = len(labelled_um), len(found_um)
    if not labels or not nuclei:
        return np.empty(0, np.intp), np.empty(0, np.intp)
    near = KDTree(labelled_um).sparse_distance_matrix(KDTree(found_um), MATCH_UM, output_type="ndarray")
    # Each label has a spare partner of its own. The 1 keeps a distance of 0 from reading as no edge.
    rows, columns = np.append(near["i"], range(labels)), np.append(near["j"], np.arange(labels) + nuclei)
    # Whole numbers, since the solver can cycle on rounding errors.
    cost = np.rint(1000 * np.append(near["v"], np.full(labels, unmatched_um))) + 1
    labelled, found = min_weight_full_bipartite_matching(csr_array((cost, (rows, columns))))
    return found[found < nuclei], labelled[found < nuclei]
