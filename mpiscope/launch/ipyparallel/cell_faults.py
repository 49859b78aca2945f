"""Puts a fault under the cell that caused it."""

import logging
from collections.abc import Callable
from typing import Any

from mpiscope._log import survive
from mpiscope.launch.ipyparallel import notebook


class AfterEngineCells:
    """Until closed, calls `look` at the end of each cell that has sent the engines some work.

    The thread that follows the recording would be too late: the next cell may have begun by then.
    """

    def __init__(self, labeler: notebook.CellLabeler, look: Callable[[], None]) -> None:
        self._labeler, self._look = labeler, look
        self._requests = labeler.requests
        self.close = notebook.after_each_cell(self._after_cell)

    def _after_cell(self, result: Any) -> None:
        before, self._requests = self._requests, self._labeler.requests
        if before != self._requests:
            with survive("looking for faults after a cell", Exception, level=logging.WARNING):
                self._look()
