"""Has a launcher pass variables on to other nodes, beside those that the user has it pass.

A launcher is given their names and not their values, since anybody can read a command line. Ours
come first, so that a value which the user gives to the launcher wins.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from mpiscope._log import survive
from mpiscope._processes import capture
from mpiscope.launch.mpi.launcher import Launcher
from mpiscope.launch.mpi.library import find_programs, is_mpiexec

_EXPORTED = "SLURM_EXPORT_ENV"
_LIST = "mca_base_env_list"
# Where Open MPI 4 keeps the -x lines of a --tune file. It goes together with -x, unlike _LIST.
_TUNED_LIST = "mca_base_env_list_internal"
_DELIMITER = "mca_base_env_list_delimiter"
# The options that name files of parameters, and the parameters that they stand for.
_FILE_OPTIONS = {"tune": "mca_base_envar_file_prefix", "am": "mca_base_param_file_prefix"}


def forwarding(launcher: Launcher, names: Iterable[str]) -> Launcher:
    """A launcher that also passes on these variables. Hydra passes all of them unasked."""
    names = list(names)
    if launcher.mpi.vendor == "Open MPI" and launcher.mpi.version[0] < 5:
        launcher = _for_open_mpi_4(launcher, names)
    elif launcher.mpi.vendor == "Open MPI" and is_mpiexec(launcher.command[0]):
        launcher = _with_x_options(launcher, names)
    return _for_slurm(launcher, names)


def forwarding_to_engines(launcher: Launcher, names: Iterable[str]) -> Launcher:
    """Engines also need the notebook's HOME and modules, which `sbatch --export=NONE` withholds."""
    launcher = forwarding(launcher, names)
    if _EXPORTED in launcher.environment:
        return _with_variable(launcher, _EXPORTED, "ALL")
    return launcher


def _for_slurm(launcher: Launcher, names: Sequence[str]) -> Launcher:
    """srun passes on what its --export lists or, without that, what sbatch's did."""

    def extended(listed: str) -> str:
        given = [each for each in listed.split(",") if each.upper() not in ("NONE", "NIL", "")]
        return listed if "ALL" in map(str.upper, given) else ",".join([*names, *given])

    if inherited := os.environ.get(_EXPORTED):
        launcher = _with_variable(launcher, _EXPORTED, extended(inherited))
    if Path(launcher.command[0]).name != "srun":
        return launcher
    words = list(launcher.command)
    for index, word in enumerate(launcher.command):
        if word.startswith("--export="):
            words[index] = "--export=" + extended(word.removeprefix("--export="))
        elif launcher.command[index - 1] == "--export":
            words[index] = extended(word)
    return replace(launcher, command=tuple(words))


def _for_open_mpi_4(launcher: Launcher, names: Sequence[str]) -> Launcher:
    """It refuses to launch with both -x and _LIST, wherever that is set. So we use the user's."""
    words, places = list(launcher.command), _parameter_places(launcher.command)
    parameters = _parameters(launcher, {name: words[index] for name, index in places.items()})
    if _LIST in parameters:
        listed = parameters.get(_DELIMITER, ";").join(filter(None, [*names, parameters[_LIST]]))
        if _LIST not in places:
            return _with_variable(launcher, f"OMPI_MCA_{_LIST}", listed)
        words[places[_LIST]] = listed
        return replace(launcher, command=tuple(words))
    if is_mpiexec(words[0]):
        return _with_x_options(launcher, names)
    if _may_list_variables(words):
        return launcher
    listed = ";".join(filter(None, [*names, parameters.get(_TUNED_LIST)]))
    return _with_variable(launcher, f"OMPI_MCA_{_TUNED_LIST}", listed)


def _parameter_places(words: Sequence[str]) -> dict[str, int]:
    """For each MCA parameter that a command line sets, the index of its value."""
    places = {}
    for index, word in enumerate(words):
        option = word.lstrip("-") if word.startswith("-") else ""
        if option in ("mca", "gmca") and index + 2 < len(words):
            places[words[index + 1]] = index + 2
        elif option in _FILE_OPTIONS and index + 1 < len(words):
            places[_FILE_OPTIONS[option]] = index + 1
    return places


def _parameters(launcher: Launcher, on_command_line: dict[str, str]) -> dict[str, str]:
    """The parameters that are set: on the command line, in the environment or in any file."""
    environment = {**os.environ, **launcher.environment}
    environment |= {f"OMPI_MCA_{name}": value for name, value in on_command_line.items()}
    parameters = {}
    if ompi_info := next(find_programs(launcher.mpi, "ompi_info"), None):
        options = ("--parsable", "--internal", "--level", "9", "--param", "mca", "base")
        printed = capture([ompi_info, *options], environment, timeout_s=30).stdout
        # It quotes a value that has a colon in it.
        for name, value in re.findall(r"^mca:mca:base:param:(\w+):value:(.+)$", printed, re.M):
            parameters[name] = value[1:-1] if re.fullmatch(r'".*:.*"', value) else value
    for name in (_LIST, _TUNED_LIST, _DELIMITER):
        if f"OMPI_MCA_{name}" in environment:
            parameters[name] = environment[f"OMPI_MCA_{name}"]
    return parameters


def _may_list_variables(words: Sequence[str]) -> bool:
    """Whether a wrapper of mpiexec may give it a list that ours would clash with or replace."""
    text = os.fsencode(" ".join(words))
    with survive(f"reading {words[0]}", OSError):
        text += Path(words[0]).read_bytes()
    return re.search(rb"mca_base_env_list|\s--?tune\s", text) is not None


def _with_x_options(launcher: Launcher, names: Sequence[str]) -> Launcher:
    options = [word for name in names for word in ("-x", name)]
    first, *rest = launcher.command
    return replace(launcher, command=(first, *options, *rest), repeated=tuple(options))


def _with_variable(launcher: Launcher, name: str, value: str) -> Launcher:
    return replace(launcher, environment={**launcher.environment, name: value})
