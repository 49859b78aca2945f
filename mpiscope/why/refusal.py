"""Says which setting makes the kernel refuse a look at a process."""

import os
import re
from pathlib import Path

from mpiscope._log import survive

_SETTING = "kernel.yama.ptrace_scope"
_LOWER_IT = f"have root run `sysctl {_SETTING}=0`"
_YAMA = {
    "1": f"{_SETTING} is 1, which lets only a process's ancestors trace it. Run this as root, or "
    f"{_LOWER_IT}.",
    "2": f"{_SETTING} is 2, which lets only root trace. Run this as root, or {_LOWER_IT}.",
    "3": f"{_SETTING} is 3, which forbids all tracing until a reboot. Start the job with "
    "`mpiscope run`, which needs none.",
}


def _text(path: Path) -> str:
    with survive(f"reading {path}", OSError):
        return path.read_text(errors="replace").strip()
    return ""


def why_refused(pid: int, proc: Path = Path("/proc")) -> str:
    """The cause and the fix."""
    status = dict(re.findall(r"(?m)^(\w+):\s*(\d+)", _text(proc / f"{pid}/status")))
    scope = _text(proc / "sys/kernel/yama/ptrace_scope")
    user = os.getuid()
    if (tracer := status.get("TracerPid", "0")) != "0":
        return f"Process {tracer} traces it already. Detach that debugger or tracer first."
    if scope != "3" and user != 0 and status.get("Uid", str(user)) != str(user):
        return f"It belongs to the user with id {status['Uid']}. Run this as that user."
    return _YAMA.get(scope) or (
        "The kernel forbids ptrace. A container needs the capability SYS_PTRACE and a seccomp "
        "profile that allows it, and SELinux needs deny_ptrace off. Only root may trace a program "
        "that is setuid, has capabilities or has cleared PR_SET_DUMPABLE."
    )
