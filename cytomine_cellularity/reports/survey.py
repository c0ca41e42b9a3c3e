"""The page that `report` makes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .. import __version__
from ..errors import CellularityError
from ..learning.calibration import KINDS, read_ratings
from ..scores.burden import CLASS_LIMITS
from ..scores.raters import RatedArea, compare_with_raters
from ..scores.standing import OK, Standing
from ..scores.survey import Survey
from ..scores.verdict import ADEQUATE, BORDERLINE, INADEQUATE
from ..vocabulary import CONCEPTS
from .figures import RAMP
from .pages import render
from .plots import data_uri
from .previews import embedded_previews

# They differ in lightness too, for print and for colour-blind readers.
_VERDICT_COLOURS = {ADEQUATE: "#4c9f70", BORDERLINE: "#f0c05a", INADEQUATE: "#9c1c16"}


def survey_page(survey: Survey) -> bytes:
    try:
        rated, unread = _rated_areas(survey.images), ""
    except CellularityError as error:  # one mistyped score should not cost the whole report
        rated, unread = {}, str(error)
    return render(
        "survey.html",
        survey=survey,
        previews=embedded_previews(survey.images),
        histogram=_histogram(survey) if len(survey.images) > 1 and survey.median_purity is not None else "",
        agreements=[compare_with_raters(kind, areas) for kind, areas in rated.items() if areas],
        ratings={(area.image, area.region, kind): area.raters for kind, areas in rated.items() for area in areas},
        unread=unread,
        concepts=CONCEPTS,
        ramp=[f"#{colour.tobytes().hex()}" for colour in RAMP[0, ::51]],
        class_limits=CLASS_LIMITS,
        version=__version__,
    )


def _rated_areas(images: Sequence[Standing]) -> dict[str, list[RatedArea]]:
    """By kind. The model has a say only where its result is current and assessable."""
    by_name = {one.result.image: one for one in images}
    values = {
        (name, region): found
        for name, one in by_name.items()
        for region, found in {"": one.result.values, **one.region_values}.items()
    }
    rated: dict[str, list[RatedArea]] = {kind: [] for kind in KINDS}
    for (name, region), kinds in read_ratings(values, lambda key: ", region ".join(filter(None, key))).items():
        result = by_name[name].result
        scores = {"": result.scores, **dict(result.regions)}.get(region) if by_name[name].status == OK else None
        scores = None if scores and scores.flags else scores
        for kind, raters in kinds.items():
            rated[kind].append(
                RatedArea(name, region, getattr(scores, kind, None), raters, result.values.get("patient", ""))
            )
    return rated


def _histogram(survey: Survey) -> str:
    figure = Figure(figsize=(8.6, 2.1))
    axes, purities = figure.add_axes((0.06, 0.22, 0.74, 0.74)), survey.purities
    axes.hist(
        [100 * np.array(group) for group in purities.values()],
        range(0, 101, 5),
        stacked=True,
        color=[_VERDICT_COLOURS[verdict] for verdict in purities],
        edgecolor="white",
        label=[verdict.capitalize() for verdict in purities],
    )
    for threshold in survey.thresholds:
        axes.axvline(100 * threshold, color="black", linestyle="--", label=f"Threshold, {100 * threshold:g}%")
    axes.set(xlim=(0, 100), xticks=range(0, 101, 10), xlabel="Purity (%)", ylabel="Images")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center left", bbox_to_anchor=(1.01, 0.5), frameon=False)
    return data_uri(figure)
