"""Sends requests that do not depend on each other at once, so that they cost one round trip."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

_AT_ONCE = 16


def together(*calls: Callable[[], Any]) -> list[Any]:
    """Their outcomes, in order. One that fails does not stop the others, so a retry has little left to do."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        wait(futures := [pool.submit(call) for call in calls])
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]
