"""The report of a training run: one self-contained page."""

import jinja2

from ..learning.training import Training

_MOST_DISPUTES = 500


def training_report(training: Training, outcome: str) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("training.html")
    return page.render(
        vars(training), is_better=training.is_better, outcome=outcome, most_disputes=_MOST_DISPUTES
    ).encode()
