"""mpiscope's own requests to a client's engines, which never show as the user's work."""

import os
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipyparallel as ipp

from mpiscope._errors import Error
from mpiscope._log import hint, survive
from mpiscope._wording import listing
from mpiscope.collect.client.collector import Collector
from mpiscope.launch.ipyparallel.cluster import Cluster, Say
from mpiscope.rank import cells

_ANSWER_TIMEOUT_S = 10
_INSTALL_TIMEOUT_S = 60


class Engines:
    """The engines that a client has at this moment."""

    def __init__(self, client: Any) -> None:
        if not isinstance(client, ipp.Client):
            raise Error(
                f"attach needs an ipyparallel.Client, not {type(client).__name__}. "
                "Pass view.client, or cluster.connect_client_sync()."
            )
        if client._closed or not client.ids:
            raise Error(
                "The client is closed or has no engines. Connect one, and call its "
                "wait_for_engines(n); or let mpiscope.start(n) start engines."
            )
        self.client = client
        self.ids: list[int] = list(client.ids)
        self._owner = secrets.token_hex(8)
        # By engine id, once `check` and `install` have asked.
        self.hosts: dict[int, str] = {}
        self.ranks: dict[int, int] = {}

    def apply(
        self, function: Callable[..., Any], *args: Any, timeout_s: float | None = None
    ) -> dict[int, Any]:
        """Runs one of mpiscope's functions between cells. Answers are by engine id, not rank."""
        timeout_s = timeout_s or _ANSWER_TIMEOUT_S
        ids = [engine for engine in self.ids if engine in self.client.ids]
        results = {engine: self._submit(engine, function, args) for engine in ids}
        self.client.wait(list(results.values()), timeout_s)
        if busy := [engine for engine, result in results.items() if not result.done()]:
            raise Error(
                f"Engines {busy} did not answer in {timeout_s} s, because they are running "
                "something. Wait for it to end, or interrupt it."
            )
        return {engine: _answer(engine, result) for engine, result in results.items()}

    def check(self, launched: bool) -> None:
        """Refuses engines that are not the ranks of one job, or that another scope started."""
        # New engines are not busy, but may be slow to answer on a loaded machine.
        timeout_s = _INSTALL_TIMEOUT_S if launched else None
        described = self.apply(cells.describe, timeout_s=timeout_s)
        self.hosts = {engine: fact["host"] for engine, fact in described.items()}
        facts = list(described.values())
        if not launched and any(fact["launched"] for fact in facts):
            raise Error("These engines are watched already. Use the scope that started them.")
        worlds = sorted(tuple(fact["world"]) for fact in facts if fact["world"] is not None)
        size = len(facts)
        if worlds and worlds != [(rank, size) for rank in range(size)]:
            sizes = " or ".join(map(str, sorted({size for _, size in worlds})))
            raise Error(
                f"The {size} engines are not the ranks of one MPI job: their COMM_WORLD has size "
                f"{sizes}. Start them together, with the launcher of the MPI that mpi4py loads, "
                "as Cluster(engines='mpi') does, and wait for all of them."
            )

    def install(self, settings: dict[str, str] | None = None, initialize: bool = True) -> None:
        """Records cells from now on. With `settings`, loads the probe into engines that lack it."""
        self.ranks = self.apply(
            cells.install, self._owner, settings, initialize, timeout_s=_INSTALL_TIMEOUT_S
        )

    def span_nodes(self) -> bool:
        return any(host != os.uname().nodename for host in self.hosts.values())

    def warn_of_unreached_nodes(self, collector: Collector) -> None:
        """Names the nodes whose relays have not reached the hub."""
        unseen = set(collector.unseen_ranks()) if self.span_nodes() else set()
        hosts = sorted({self.hosts[each] for each, rank in self.ranks.items() if rank in unseen})
        if hosts:
            nodes = f"{'Nodes' if hosts[1:] else 'Node'} {listing(hosts)}"
            warnings.warn(collector.ticket.no_contact(nodes), stacklevel=4)

    def uninstall(self) -> None:
        """Leaves the engines as they were before `install`."""
        if self.client._closed:
            warnings.warn(
                "The client was closed first, so the probe stays in its engines.", stacklevel=7
            )
            return
        try:
            self.apply(cells.remove, self._owner)
        except Error as error:
            warnings.warn(f"{error} The probe leaves them when they are free.", stacklevel=7)

    def _submit(self, engine: int, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        view = self.client.direct_view(engine)
        view.label = cells.OWN_LABEL
        result = view.apply_async(function, *args)
        # client.get_result(-1) must still be the user's last request.
        with survive("removing a request from the client's history", ValueError):
            self.client.history.remove(result.msg_ids[0])
        return result


def launch_watched(
    cluster: Cluster,
    collector: Collector,
    tools: Sequence[str],
    say: Say,
    cvars: Mapping[str, str] | None = None,
) -> Engines:
    """Starts a cluster's engines with the probe in them, and records their cells."""
    cluster.start_engines({**(cvars or {}), **collector.rank_environment(tools)}, say)
    engines = Engines(cluster.client)
    engines.check(launched=True)
    engines.install(initialize=cluster.init)
    engines.warn_of_unreached_nodes(collector)
    return engines


def _answer(engine: int, result: Any) -> Any:
    try:
        return result.get()
    except ipp.RemoteError as error:
        if error.ename == "ModuleNotFoundError" and "mpiscope" in error.evalue:
            raise Error(
                f"Engine {engine} cannot import mpiscope. Install it in the engines' environment."
            ) from None
        problem = f"Engine {engine} cannot be watched: {error.ename}: {error.evalue}"
        raise Error(f"{problem}\n{hint()}") from error
