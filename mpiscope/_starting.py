"""`start` and `attach`, which begin to watch new ipyparallel engines or running ones."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpiscope._errors import Error
from mpiscope._log import say
from mpiscope._wording import listing
from mpiscope.collect.client.collector import DEFAULT_SAMPLE_RATE
from mpiscope.control.tool_sources import AnyTool, check_tools
from mpiscope.dashboard.server.address import listening_address
from mpiscope.launch.ipyparallel import notebook
from mpiscope.launch.ipyparallel.cluster import Cluster
from mpiscope.launch.ipyparallel.engines import Engines, launch_watched
from mpiscope.launch.ipyparallel.launchers import LaunchError
from mpiscope.launch.mpi.launcher import find_launcher
from mpiscope.launch.mpi.library import check_platform
from mpiscope.launch.new_recording import DEFAULT_BUDGET, NewRecording, launch_info
from mpiscope.rank.tool import Tool, has_serve, without_reserved_ranks
from mpiscope.recording.directory import MANIFEST

if TYPE_CHECKING:
    from mpiscope._scope import Scope


def start(
    n: int,
    *,
    output: str | os.PathLike[str] | None = None,
    budget: int | str = DEFAULT_BUDGET,
    tools: Sequence[AnyTool] = (),
    cvars: Mapping[str, object] | None = None,
    mpi: str | os.PathLike[str] | None = None,
    launcher: str | Sequence[str] | None = None,
    hub_address: str | None = None,
    init: bool = True,
    thread_level: str | None = None,
    cluster: Mapping[str, Any] | None = None,
    audience_address: str | None = None,
    sample_rate: int = DEFAULT_SAMPLE_RATE,
    check: bool = False,
    reserve: int = 0,
) -> "Scope":
    """Start `n` watched engines as one MPI job, point `%%px` at them, and return their `Scope`.

    Running the same notebook cell again first closes the scope that it started before. Each run
    needs an `output` of its own. A bad setting or a failed launch raises `Error`, and leaves no
    process or recording behind.

    Args:
        output: The recording's directory, new or empty. By default a new one in this directory.
        budget: The most disk space for the recording: bytes, or text such as "500MB".
        tools: The stack below the recorder, from the top: built-ins such as "delay:seconds=0.1",
            the paths of C and PMPI libraries, and instances of `Tool`.
        cvars: Values that control variables have from the launch on.
        mpi: The prefix of the MPI to use, library and launcher together.
        launcher: A command to use instead of that MPI's mpiexec. It is given `-n` and `n`.
        hub_address: The address or interface, with or without a port, at which other nodes reach
            this one. By default all of them, and none where the engines stay on this node.
        init: False leaves MPI uninitialized, for programs that use sessions.
        thread_level: "single", "funneled", "serialized" or "multiple" (mpi4py's default).
        cluster: Keywords for `ipyparallel.Cluster`. With a batch launcher, such as
            `{"engines": "slurm"}`, this waits in the queue until it is interrupted.
        audience_address: Where `audience_url` listens instead of loopback, such as "0.0.0.0".
        sample_rate: How often a second each thread's stack is sampled, up to 1,000. 0 turns
            sampling off.
        check: True also checks buffers, requests and windows, which reads the program's buffers.
        reserve: How many more processes to start for a tool's `serve`. The engines do not see them.
    """
    if n is None:
        raise Error("start needs the number of engines, as in mpiscope.start(4).")
    specs = check_tools(tools)
    audience = listening_address(audience_address)
    found = find_launcher(n, mpi, launcher, cvars, specs, reserve=reserve)
    own = Cluster(found, init, thread_level, cluster, user_launcher=launcher is not None)
    info = launch_info(own.command, specs, cvars, reserve)
    info["mpi_library"] = str(found.mpi.library)
    for tool in tools:
        if isinstance(tool, Tool) and has_serve(tool) and not reserve:
            say(without_reserved_ranks(tool))
    _check_not_in_use(output)
    recording = NewRecording(
        output, budget, n, info, hub_address, own.spans_nodes, sample_rate, check
    )
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(recording.discard)
        on_failure.callback(own.close)
        # A bad tool must not cost the user the engines of the cell's last run.
        recording.collector.rank_environment(specs)
        own.launch_controller(recording.collector.listens_on)
        # Polars and the rest take as long to load as the controller takes to come up.
        from mpiscope._scope import Scope, open_scopes

        for earlier in list(open_scopes):
            if notebook.is_rerun(earlier._starting_cell, notebook.running_cell()):
                _replace(earlier)
        try:
            engines = launch_watched(own, recording.collector, specs, say)
        except LaunchError as error:
            if not cvars:
                raise
            given = listing([f"{name}={value}" for name, value in cvars.items()], "or")
            raise LaunchError(f"MPI may have refused {given}. {error}") from None
        scope = Scope(recording, engines, own, specs, audience)
        on_failure.callback(scope.close)
        scope._control.tools.add_listed(tools)
        on_failure.pop_all()
    return scope


def attach(
    client: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    budget: int | str = DEFAULT_BUDGET,
    tools: Sequence[AnyTool] = (),
    hub_address: str | None = None,
    audience_address: str | None = None,
    sample_rate: int = DEFAULT_SAMPLE_RATE,
    check: bool = False,
) -> "Scope":
    """Watch the engines of an `ipyparallel.Client` without restarting them.

    Returns their `Scope`, and closes that of an earlier `attach` to the same client. The engines
    must be the ranks of one MPI job, and between cells. The keywords are as for `start`.
    """
    from mpiscope._scope import Scope, open_scopes

    check_platform()
    check_tools(tools)
    audience = listening_address(audience_address)
    engines = Engines(client)
    engines.check(launched=False)
    size, info = len(engines.ids), {"attached": True}
    _check_not_in_use(output)
    recording = NewRecording(
        output, budget, size, info, hub_address, engines.span_nodes(), sample_rate, check
    )
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(recording.discard)
        for earlier in list(open_scopes):
            if earlier.client is client:
                _replace(earlier)
        on_failure.callback(engines.uninstall)
        engines.install(recording.collector.attach_settings())
        engines.warn_of_unreached_nodes(recording.collector)
        scope = Scope(recording, engines, None, audience_address=audience)
        on_failure.callback(scope.close)
        for tool in tools:
            scope.add_tool(tool)
        on_failure.pop_all()
    return scope


def _check_not_in_use(output: str | os.PathLike[str] | None) -> None:
    """Refuses the directory of an open scope, as when a cell with `output` is run again."""
    if output is None or not os.path.exists((path := Path(output).expanduser()) / MANIFEST):
        return
    from mpiscope._scope import open_scopes

    for scope in open_scopes:
        if scope.path.resolve() == path.resolve():
            attached = scope._lifecycle.cluster is None
            restart = "" if attached else " For new engines in the same recording, call restart()."
            raise Error(
                f"{scope.path} holds the recording of a scope that is still open, and goes on "
                f"running. For a new recording, give another output or leave it out.{restart}"
            )


def _replace(earlier: "Scope") -> None:
    earlier.close()
    say(f"Closed the earlier scope. Its recording stays in {earlier.path}.")
