"""Says why a cell did not run to its end. Of a lost engine, %%px says only "2 errors"."""

import re
from typing import Any

import ipyparallel as ipp

from mpiscope.launch.ipyparallel import notebook
from mpiscope.launch.ipyparallel.cluster import Cluster, Say

_CAUSES = "as when a rank crashes, calls MPI_Abort or is killed for lack of memory"


class EndingReporter:
    """Until closed, explains each cell that fails because engines have gone.

    `cluster` is None if the engines were attached.
    """

    def __init__(self, client: Any, cluster: Cluster | None, say: Say) -> None:
        self._client, self._cluster, self._say = client, cluster, say
        self._size = len(client.ids)
        self.close = notebook.after_each_cell(self._after_cell)

    def _after_cell(self, result: Any) -> None:
        if text := self.explain(getattr(result, "error_in_exec", None)):
            self._say(text)

    def explain(self, error: BaseException | None) -> str | None:
        """None unless the error comes of engines that have gone."""
        cluster, lost = self._cluster, _lost_requests(error)
        if lost and cluster is not None and lost <= cluster.stopped_requests:
            return "A restart ended this cell, by stopping the engines that ran it."
        # A result can be asked for long after its engines were replaced.
        if len(self._client.ids) >= self._size:
            return None
        if cluster is None:
            return f"An engine ended during this cell, {_CAUSES}." if lost else None
        advice = "The scope's restart() starts new engines."
        if lost:
            said = cluster.output_tail()
            quote = f" The launcher's output ends with:\n{said}\n" if said else " "
            return f"The engines ended during this cell, {_CAUSES}.{quote}{advice}"
        if isinstance(error, ipp.error.NoEnginesRegistered):
            return f"The engines have ended, or a restart has failed. {advice}"
        return None


def _lost_requests(error: BaseException | None) -> set[str]:
    """The ids of the requests that failed because their engine went."""
    error = getattr(error, "original_error", error)
    if not isinstance(error, ipp.RemoteError):
        return set()
    errors = error.elist if isinstance(error, ipp.CompositeError) else [error.args]
    texts = [str(text) for name, text, *_ in errors if name == "EngineError"]
    return {request for text in texts for request in re.findall(r"task '(.+)'", text)}
