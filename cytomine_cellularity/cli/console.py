"""Messages and the progress bar, both on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

_LOGGED_EVERY_S = 30


@contextmanager
def console() -> Iterator[Callable[[float, str], None]]:
    """Yields a callback for progress: a bar in a terminal, and a line now and then in a log."""
    log = logging.getLogger("cytomine_cellularity")
    log.setLevel(logging.INFO)
    log.handlers = [logging.StreamHandler()]
    layout = "{percentage:3.0f}% {bar:24} {elapsed}<{remaining} {desc}"
    with tqdm(total=1.0, bar_format=layout, disable=None, leave=False) as bar, logging_redirect_tqdm([log]):
        next_line = time.monotonic() + _LOGGED_EVERY_S

        def show(share_done: float, doing: str) -> None:
            nonlocal next_line
            if not bar.disable:
                bar.set_description_str(doing, refresh=False)
                bar.update(share_done - bar.n)
            elif time.monotonic() > next_line:
                next_line = time.monotonic() + _LOGGED_EVERY_S
                log.info("%.0f%% %s", 100 * share_done, doing)

        yield show
