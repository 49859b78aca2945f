"""Checking, submitting and following batch jobs. ipyparallel itself only submits them."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

from ipyparallel.cluster import launcher as launchers

from mpiscope._errors import Error
from mpiscope._processes import capture

_COMMAND_S = 30
# A site's scheduler serves everybody, so it is asked ever more rarely.
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0
_ENDINGS = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    "GONE",
)


def is_batch(launcher: Any) -> bool:
    return isinstance(launcher, launchers.BatchSystemLauncher)


def quoting_refusals(launcher_class: Any) -> Any:
    """A launcher class whose errors quote a batch system's refusal, which a notebook would hide."""
    if not issubclass(launcher_class, launchers.BatchSystemLauncher):
        return launcher_class
    run_command = launcher_class._run_command

    def _run_command(self: Any, command: list[str], **options: Any) -> Any:
        try:
            return run_command(self, command, stderr=subprocess.PIPE, **options)
        except subprocess.CalledProcessError as error:
            said = (error.stdout + error.stderr).decode(errors="replace").strip()
            raise Error(f"{command[0]} refused the job. It said:\n{said}") from None

    # It keeps the name, since the user's settings and the cluster's file refer to it by that.
    members = {"_run_command": _run_command, "__module__": launcher_class.__module__}
    return type(launcher_class.__name__, (launcher_class,), members)


def check(configured: Any, user_launcher: bool) -> None:
    """Refuses now what would fail only after the wait in the queue."""
    name = type(configured).__name__
    if shutil.which(configured.submit_command[0]) is None:
        raise Error(
            f"{name} submits with {configured.submit_command[0]!r}, which is not on PATH. "
            "Run this on a node that can submit jobs."
        )
    user_script = configured.batch_template or configured.batch_template_file
    if user_script and user_launcher:
        raise Error(
            f"{name}'s batch template says how the engines are launched. Leave out launcher."
        )
    if not user_script and not isinstance(configured, launchers.SlurmLauncher):
        raise Error(
            f"{name}'s own script does not start the engines as one MPI job. Give it a "
            "batch_template that ends in `mpiexec -n {n} {program_and_args}`, as "
            f"cluster={{'engines': ..., 'config': {{{name!r}: {{'batch_template': ...}}}}}}."
        )


def script_options(configured: Any, command: Sequence[str] | None = None) -> dict[str, str]:
    """Keywords for a launcher. `command` takes the place of `srun` in Slurm's usual script."""
    cluster, options = configured.parent, {}
    if configured.batch_file_name == configured.trait_defaults("batch_file_name"):
        # Else it would stay in the working directory, over any other cluster's.
        folder = os.path.join(cluster.profile_dir, "security")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        name = f"{cluster.cluster_id}-{configured.batch_file_name}"
        options["batch_file_name"] = os.path.join(folder, name)
    if command is not None:
        literal = shlex.join(command).replace("{", "{{").replace("}", "}}")
        options["default_template"] = configured.default_template.replace(
            "\nsrun ", f"\n{literal} -n {{n}} "
        )
    return options


def cancel_command(launcher: Any) -> list[str]:
    return [*launcher.delete_command, launcher.job_id]


class QueuedJob:
    """A submitted job's state, given to `say` when it changes. Only Slurm is asked for it."""

    def __init__(self, launcher: Any, say: Callable[[str], None], now: float) -> None:
        self._id: str = launcher.job_id
        self._say = say
        self._is_slurm = isinstance(launcher, launchers.SlurmLauncher)
        self._submitted = self._due = now
        self._last_said = ""
        self.state = "PENDING"

    @property
    def ended(self) -> bool:
        return self.state in _ENDINGS

    def refresh(self, now: float) -> None:
        """Asks the scheduler, if it is time to."""
        if not self._is_slurm or now < self._due:
            return
        self._due = now + min(
            max((now - self._submitted) / 10, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S
        )
        if (answer := self._ask()) is None:
            return
        self.state, reason, start = answer
        text = f"Job {self._id} is {self.state}"
        if self.state == "PENDING":
            text += "" if reason == "None" else f" ({reason})"
            text += "" if start == "N/A" else f", and expected to start at {start}"
        if text != self._last_said and not self.ended:
            self._last_said = text
            self._say(f"{text}.")

    def _ask(self) -> list[str] | None:
        """State, reason and expected start. None if the scheduler is too busy to say."""
        command = ["squeue", "--noheader", "--states=all", "--format=%T|%r|%S", "--jobs", self._id]
        # The user's own defaults could filter the job out.
        unset = {name: None for name in os.environ if name.startswith("SQUEUE_")}
        done = capture(command, unset, _COMMAND_S)
        if "Invalid job id" in done.stderr:
            return ["GONE", "", ""]
        fields = done.stdout.partition("\n")[0].split("|")
        return fields if len(fields) == 3 else None
