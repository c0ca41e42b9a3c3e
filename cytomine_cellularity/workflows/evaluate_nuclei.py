"""Pairs the nuclei that people labelled on an image with those that a model finds. Shapes here are in µm."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree
from shapely import Geometry

from ..columns import Columns
from ..learning.labelling import Marks, label_nuclei
from ..learning.marks import Lesson, Rank
from ..learning.matching import MATCH_UM, match
from ..nuclei.classes import CLASSES, REJECTED
from ..reports.nuclei_file import read_centres, read_outlines
from ..scores.nuclei import MISSED, NucleusPairs
from ..slides.regions import Region, clip_regions, polygons_of
from ..slides.slide import Box, PixelSize

SAME_PLACE_UM = 0.05  # closer than anyone clicks
_COPIED_SHARE = 0.2  # with this many labels in the very place of a found nucleus, it is no chance
_LEAST_LABELLED = 0.5  # of the nuclei found in a checked region; with less, it was not labelled nucleus by nucleus


@dataclass(frozen=True)
class _Labelled(Columns):
    xy: NDArray[np.float64]
    allowed: NDArray[np.bool_]  # nothing, if the label is a tie or to be skipped
    implied: NDArray[np.bool_]


def pair_nuclei(
    name: str,
    lesson: Lesson,
    slide_box: Box,
    mpp: PixelSize,
    all_labelled: bool,
    find: Callable[[Sequence[Region]], Path],
) -> tuple[NucleusPairs | None, dict[str, int]]:
    """The pairs, and what was left out. `find` analyses some regions, and gives the file of their nuclei."""

    def in_um(shape: Geometry) -> Geometry:
        return shapely.transform(shape, lambda xy: xy * mpp)

    regions = clip_regions([one for one in lesson.regions if all_labelled or one.kind != "roi"], slide_box)
    roi, exclude, checked = (
        [in_um(one.shape) for one in regions if one.kind == kind] for kind in ("roi", "exclude", "checked")
    )
    usable = in_um(shapely.box(*slide_box)).difference(shapely.union_all(exclude))
    marks = Marks.sorted_by_size([replace(mark, shape=in_um(mark.shape)) for mark in lesson.marks])
    points = replace(marks, on_nuclei=[mark for mark in marks.on_nuclei if usable.intersects(mark.shape)], regions=[])
    left_out = {
        "Areas too large to label one nucleus (those to analyse need the class ROI)": len(marks.regions),
        "Labels in excluded areas, or beyond the image's edge": len(marks.on_nuclei) - len(points.on_nuclei),
        "Lines, which say neither which nucleus nor which area is meant": marks.lines,
    }
    if not points.on_nuclei:
        return None, left_out
    labelled, fields = _labelled(points), (checked or roi or [usable]) if all_labelled else checked
    reach = polygons_of(shapely.union_all([points.reach(), *fields]).intersection(usable))
    file = find([Region("labelled", "roi", shapely.transform(reach, lambda xy: xy / mpp))])
    found_xy = read_centres(file) * mpp

    # A spot called no nucleus must not take a found one from its real neighbour, so it is matched second.
    partner, free = np.full(len(labelled), -1), np.ones(len(found_xy), bool)
    for rows in (~labelled.allowed[:, REJECTED], labelled.allowed[:, REJECTED]):
        nuclei, labels = match(found_xy[free], labelled.xy[rows])
        partner[np.flatnonzero(rows)[labels]] = taken = np.flatnonzero(free)[nuclei]
        free[taken] = False

    def count(field: Geometry, xy: NDArray[np.float64]) -> int:
        return int(shapely.intersects_xy(field, xy).sum())

    full = [one for one in fields if all_labelled or count(one, labelled.xy) >= _LEAST_LABELLED * count(one, found_xy)]
    complete, decided = shapely.union_all(full), labelled.allowed.any(axis=1)
    left_out |= {
        "Checked regions where under half of the nuclei have a label (those labels count)": len(fields) - len(full),
        "Nuclei whose class is to be skipped, or on which people are evenly split": int((~decided).sum()),
    }

    extra = np.flatnonzero(free & shapely.intersects_xy(complete, found_xy))
    copied = labelled.implied | _are_copied(labelled.xy, found_xy, outline_centres(file, mpp, labelled.xy))
    xy, rows = np.vstack([labelled.xy, found_xy[extra]]), np.append(partner, extra)
    answers = pq.read_table(file, columns=["label", "p_malignant"])
    pairs = NucleusPairs(
        np.full(len(xy), name),
        xy / mpp,
        np.pad(labelled.allowed, ((0, len(extra)), (0, 0))),
        np.array([*answers["label"].to_pylist(), MISSED])[rows],  # the last is for a partner of -1
        np.append(answers["p_malignant"].to_numpy(), np.nan)[rows],
        shapely.intersects_xy(complete, xy),
        np.pad(copied, (0, len(extra))),
    )
    return pairs[np.pad(decided, (0, len(extra)), constant_values=True)], left_out


def outline_centres(file: Path, mpp: PixelSize, near_um: NDArray[np.floating]) -> NDArray[np.float64]:
    """Of the found nuclei near these places, so that a whole slide's outlines are never held."""
    distances, _ = KDTree(near_um).query(read_centres(file) * mpp, distance_upper_bound=MATCH_UM)
    return np.asarray(shapely.get_coordinates(shapely.centroid(read_outlines(file, np.isfinite(distances))[1])) * mpp)


def _labelled(points: Marks) -> _Labelled:
    """One row a nucleus, however many people marked it. No model has a say, so all are judged on the same ones."""
    by_voter, xy = defaultdict(list), np.empty((0, 2))
    for mark in points.on_nuclei:
        by_voter[mark.who, mark.rank].append(mark.shape)
    for own in map(shapely.get_coordinates, by_voter.values()):
        xy = np.vstack([xy, np.delete(own, match(xy, own, unmatched_um=MATCH_UM + 0.01)[1], axis=0)])
    no_opinion = np.zeros((len(xy), len(CLASSES)), np.float32), np.zeros(len(xy), np.intp)
    labels = label_nuclei(xy, *no_opinion, points, [])
    rows = sorted(labels.votes)
    implied = [any(vote.rank is Rank.IMPLIED for vote in labels.votes[row]) for row in rows]
    return _Labelled(xy[rows], labels.allowed[rows], np.array(implied, bool))


def _are_copied(xy: NDArray[np.float64], *found: NDArray[np.float64]) -> NDArray[np.bool_]:
    """A table of points does not say that it began as a model's output, but its places do."""
    same = KDTree(np.vstack(found)).query(xy)[0] < SAME_PLACE_UM
    return np.asarray(same & (same.mean() >= _COPIED_SHARE))
