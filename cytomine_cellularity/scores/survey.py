"""All that a report says of a set of images."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .cases import Case
from .result import Scores
from .standing import OK, STATUSES, Standing
from .verdict import NOT_ASSESSABLE, VERDICTS

# What decides an image's numbers, besides its own regions and pixel size.
_SETTINGS = ("version", "threshold", "fewest_malignant", "dissection_purity")


@dataclass(frozen=True)
class Survey:
    images: Sequence[Standing]
    cases: Sequence[Case]
    title: str = ""

    @property
    def current(self) -> list[Scores]:
        """Only these count in summary figures."""
        return [one.result.scores for one in self.images if one.result.scores and one.status == OK]

    @property
    def counts(self) -> dict[str, int]:
        """Each image once: by its verdict or, without a current one, by its status."""
        found = Counter([*(scores.verdict for scores in self.current), *(one.status for one in self.images)])
        return {name: found[name] for name in (*VERDICTS, *STATUSES) if name != OK}

    @property
    def purities(self) -> dict[str, list[float]]:
        """Of the images that can be assessed, by verdict."""
        return {
            verdict: [scores.purity or 0 for scores in self.current if scores.verdict == verdict]
            for verdict in VERDICTS
            if verdict != NOT_ASSESSABLE
        }

    @property
    def median_purity(self) -> float | None:
        purities = [purity for group in self.purities.values() for purity in group]
        return statistics.median(purities) if purities else None

    @property
    def thresholds(self) -> list[float]:
        return sorted({one.result.settings["threshold"] for one in self.images if one.status == OK})

    @property
    def settings(self) -> Mapping[tuple[object, ...], int]:
        """How many images have each model with each set of `_SETTINGS`."""
        analysed = [one.result for one in self.images if one.result.scores]
        return Counter((result.model, *map(result.settings.get, _SETTINGS)) for result in analysed)

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.counts.items() if count)
        return f"{len(self.images):,} image{'s' * (len(self.images) != 1)} ({counts})"
