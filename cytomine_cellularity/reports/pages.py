"""Fills the templates of self-contained pages. Each extends base.html, and every value is escaped."""

from collections.abc import Callable
from typing import Any

import jinja2

from ..scores.raters import AMPLE_PAIRS, FEWEST_PAIRS
from .plots import agreement_plot


def _or_dash(show: Callable[[float], str]) -> Callable[[float | None], str]:
    return lambda value: "\N{EN DASH}" if value is None else show(value)


_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)
_PAGES.globals |= {"agreement_plot": agreement_plot, "FEWEST_PAIRS": FEWEST_PAIRS, "AMPLE_PAIRS": AMPLE_PAIRS}
_PAGES.filters |= {
    "percent": _or_dash("{:.1%}".format),
    "points": _or_dash(lambda share: f"{100 * share:z.1f}"),
    "decimal": _or_dash("{:z.2f}".format),
    "thousands": _or_dash("{:,}".format),
}


def render(template: str, **values: Any) -> bytes:
    return _PAGES.get_template(template).render(values).encode(errors="replace")  # a file's name may be no Unicode
