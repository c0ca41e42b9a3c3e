"""Reads what people type about a case. Each reader gives None for text that it cannot be sure of."""

import re

CASE, NODES, METASTASIS, BED = "case", "nodes_positive", "metastasis_mm", "bed_mm"
EITHER = " or "  # joins the values of a property that an image has twice
_BLANKS = ("-", "\N{EN DASH}", "?", "na", "n/a", "none", "unknown")
_LENGTH = re.compile(r"(\d*\.\d+|\d+(?:,\d\d?)?)\s*(mm|cm)?\.?")
_LONGEST_MM = 500


def filled_in(text: str) -> str:
    """With single spaces, and empty if it only says that there is no value."""
    text = " ".join(text.split())
    return "" if text.casefold() in _BLANKS else text


def read_nodes(text: str) -> int | None:
    """As 2, or as 2/14 or "2 of 14" with the number examined. None examined is not none positive."""
    found = re.fullmatch(r"(\d{1,2})(?:[.,]0+)?(?:\s*(?:/|of|out of)\s*(\d{1,3}))?", text.casefold())
    return int(found[1]) if found and (not found[2] or int(found[2]) >= max(1, int(found[1]))) else None


def read_metastasis_mm(text: str) -> float | None:
    """The largest of its dimensions, if several are given."""
    return max(_lengths_mm(text), default=None)


def read_bed_mm(text: str) -> tuple[float, float] | None:
    """The two largest dimensions, the longer first."""
    lengths = sorted(_lengths_mm(text), reverse=True)
    return (lengths[0], lengths[1]) if len(lengths) > 1 and lengths[1] else None


def _lengths_mm(text: str) -> list[float]:
    """Up to three, as in "2,5 x 1 cm". A unit at the end holds for those that have none."""
    parts = [_LENGTH.fullmatch(part.strip()) for part in re.split(r"[x×*]|by", text.casefold())]
    found = [part for part in parts if part]
    if not len(found) == len(parts) <= 3:
        return []
    last_unit = found[-1][2]
    if not last_unit and any(part[2] == "cm" for part in found):
        return []
    lengths = [float(part[1].replace(",", ".")) * (10 if (part[2] or last_unit) == "cm" else 1) for part in found]
    return [round(length, 6) for length in lengths] if max(lengths) <= _LONGEST_MM else []
