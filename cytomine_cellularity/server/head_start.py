"""Draws nuclei on an image that has none yet, while its tiles are still being analysed."""

import logging
import queue
import threading
from collections.abc import Callable

from ..errors import CellularityError
from .annotations import ImageAnnotations
from .history import History
from .layer import Layer
from .locks import ImageLock
from .metadata import Domain
from .record import Prediction, Record
from .terms import Terms

log = logging.getLogger(__name__)

_IDLE_S = 1.0  # between looks at whether the lock needs renewing

MakePredictions = Callable[[], list[Prediction]]  # it may have to create terms


class HeadStart:
    """Uploads on a thread of its own, under the image's lock and through its record.

    Nothing depends on it: to `Layer.publish`, what it leaves is what an interrupted job leaves. So it gives up at any
    failure, and does not begin if another job is writing to the image or has drawn on it.
    """

    def __init__(self, image: Domain, annotations: ImageAnnotations, terms: Terms) -> None:
        self._image, self._annotations, self._terms = image, annotations, terms
        self._waiting: queue.SimpleQueue[MakePredictions | None] = queue.SimpleQueue()
        self._thread, self._is_closed = threading.Thread(target=self._work, daemon=True), False
        self.sent: list[Prediction] = []

    def add(self, make: MakePredictions) -> None:
        """Returns at once."""
        self._waiting.put(make)
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        """Waits for the upload that is under way, and drops the others, so that the scores need not wait."""
        self._is_closed = True
        self._waiting.put(None)
        if self._thread.ident is not None:
            self._thread.join()

    def _work(self) -> None:
        try:
            with ImageLock(self._image).if_free() as lock:
                if lock and not (record := Record.load(lock.image)).finished:
                    history = History(self._annotations, record, self._terms)
                    if not record.predictions:
                        self._upload(Layer(history, lock), lock, record)
        except CellularityError as error:
            log.debug("The other nuclei are drawn after the analysis. %s", error)

    def _upload(self, layer: Layer, lock: ImageLock, record: Record) -> None:
        """The ids are saved at each pause, so that a field that someone clears stays cleared even after a kill."""
        is_saved = True
        try:
            while not self._is_closed:
                try:
                    if make := self._waiting.get(timeout=_IDLE_S):
                        is_saved = False
                        layer.upload(make())
                except queue.Empty:
                    lock.keep()
                    if not is_saved:
                        layer.save()
                        is_saved = True
        finally:
            self.sent = record.predictions
            if not is_saved:
                layer.save()
