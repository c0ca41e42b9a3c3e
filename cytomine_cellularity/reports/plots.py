"""Plots for pages, as data URIs. They hold no user's text: that goes in a caption, where any script shows."""

import base64
import io

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from ..scores.raters import Comparison

BLUE, ORANGE, GREY = "#1f5fa8", "#c8590a", "#777777"
PERCENT_RANGE = (-3, 103)


def data_uri(figure: Figure) -> str:
    """The same plot gives the same bytes."""
    with mpl.rc_context({"svg.hashsalt": "plot", "svg.fonttype": "none"}):
        figure.savefig(file := io.BytesIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def agreement_plot(comparison: Comparison) -> str:
    """A scatter plot beside a Bland-Altman plot. Points are translucent, so that heaps of equal scores show."""
    reference, other = 100 * np.array(comparison.pairs).T
    first, second = ("Rater", "Model") if comparison.other is None else ("First rater", "Second rater")
    opacity = float(np.clip(6 / np.sqrt(len(other)), 0.1, 0.7))
    figure = Figure(figsize=(8.6, 3.6))
    scatter, differences = figure.add_axes((0.08, 0.14, 0.35, 0.83)), figure.add_axes((0.53, 0.14, 0.35, 0.83))
    scatter.plot(PERCENT_RANGE, PERCENT_RANGE, color=GREY, linewidth=0.8)
    scatter.scatter(reference, other, s=22, color=BLUE, alpha=opacity, linewidths=0)
    scatter.set(xlim=PERCENT_RANGE, ylim=PERCENT_RANGE, xlabel=f"{first} (%)", ylabel=f"{second} (%)")
    differences.axhline(0, color=GREY, linewidth=0.8)
    differences.scatter((reference + other) / 2, other - reference, s=22, color=BLUE, alpha=opacity, linewidths=0)
    levels = 100 * np.array([found.bias, *found.limits] if (found := comparison.statistics) else [])
    for level, style in zip(levels, ("-", "--", "--"), strict=False):
        differences.axhline(level, color=ORANGE, linewidth=1, linestyle=style)
    reach = 1.1 * np.abs([20, *levels, *(other - reference)]).max()
    differences.set(xlim=PERCENT_RANGE, ylim=(-reach, reach), xlabel="Mean of both (%)")
    differences.set_ylabel(f"{second} minus {first.lower()} (points)")
    if found:
        text = "Bias\n{:+.1f}\n\n95% limits\n{:+.1f} to\n{:+.1f}".format(*levels)
        differences.text(1.04, 0.5, text, color=ORANGE, verticalalignment="center", transform=differences.transAxes)
    return data_uri(figure)
