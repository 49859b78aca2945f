"""The cvars, watches and subscriptions that a run starts with, checked before it does."""

import contextlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mpiscope._errors import Error
from mpiscope.launch.mpi.library import Mpi
from mpiscope.protocol.commands import Subscribe, Watch, to_environment

_ADDING_NOTHING = ("delay", "sync_sends", "expose_mpit")
_SURVEY_S = 60


class SurveyError(Error):
    """MPI would not run in a process of its own, as on some login nodes."""


def survey(mpi: Mpi, environment: Mapping[str, str], **request: Any) -> dict[str, Any]:
    # Open MPI would start a daemon for a lone process.
    alone = {"OMPI_MCA_ess_singleton_isolated": "1"} if mpi.version[0] < 5 else {}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "mpiscope.launch.mpi.survey"],
            input=json.dumps(request),
            env={**os.environ, **mpi.environment, **alone, **environment},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SURVEY_S,
        )
    except subprocess.TimeoutExpired:
        raise SurveyError(f"{mpi} did not start within {_SURVEY_S} s on this node.") from None
    answers = [line for line in child.stdout.splitlines() if line.startswith('{"')]
    if not answers:
        raise SurveyError(f"{mpi} does not start on this node. It said: {child.stderr.strip()}")
    answer: dict[str, Any] = json.loads(answers[-1])
    if "error" in answer:
        raise Error(answer["error"])
    return answer


def _may_add_names(tools: Sequence[object]) -> bool:
    own = all(str(tool).partition(":")[0] in _ADDING_NOTHING for tool in tools)
    return not own or any(os.environ.get(name) for name in ("MPISCOPE_TOOLS", "MPI_TOOL_INIT"))


def cvar_environment(
    mpi: Mpi, cvars: Mapping[str, object], tools: Sequence[object] = ()
) -> dict[str, str]:
    """The environment that sets `cvars`. Names that only a tool can know are left to the ranks."""
    if not isinstance(cvars, Mapping):
        raise Error(f"cvars must be a dict of names and values, not {cvars!r}.")
    for name, value in cvars.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w+", name, re.ASCII):
            raise Error(f"{name!r} is not the name of a cvar: use letters, digits and underscores.")
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise Error(f"The value of cvar {name} must be a number or text, not {value!r}.")
    if not cvars:
        return {}
    names = [("cvar", name) for name in cvars]
    answer = survey(
        mpi, {}, initialize=False, names=names, cvars=dict(cvars), lenient=_may_add_names(tools)
    )
    environment: dict[str, str] = answer["environment"]
    if unknown := answer["unknown"]:
        environment["MPISCOPE_UNCHECKED_CVARS"] = ",".join(unknown)
    for name in unknown:
        value = cvars[name]
        environment[f"MPISCOPE_CVAR_{name}"] = str(int(value) if isinstance(value, bool) else value)
    return environment


def follow_environment(
    mpi: Mpi,
    environment: Mapping[str, str],
    watch: Sequence[str],
    subscribe: Sequence[str],
    tools: Sequence[object],
) -> dict[str, str]:
    """What has the agents watch pvars, given as NAME or NAME:CLASS, and subscribe to events."""
    names = [*(("pvar", name) for name in watch), *(("event", name) for name in subscribe)]
    if not names:
        return {}
    # Where MPI does not start alone, the ranks check the names themselves.
    with contextlib.suppress(SurveyError):
        survey(mpi, environment, initialize=True, names=names, lenient=_may_add_names(tools))
    parts = (pvar.partition(":") for pvar in watch)
    watches = [Watch(name, var_class or None) for name, _, var_class in parts]
    return to_environment([*watches, *map(Subscribe, subscribe)])
