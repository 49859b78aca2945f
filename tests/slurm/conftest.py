"""A real Slurm with two nodes, in namespaces of its own."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

NAMESPACES = ["--net", "--mount", "--uts", "--pid"]
TRANSPORT = {
    # Ranks on two nodes would take their common kernel for shared memory.
    "UCX_TLS": "tcp,self",
    # MPICH pads its UCX address with what follows it in the heap, which Slurm may find too long.
    "MPIR_CVAR_CH4_NETMOD": "ofi",
}


class Site:
    """Runs commands on the login node."""

    def __init__(self, init_pid, folder):
        self.folder = folder
        self.transport = [f"{name}={value}" for name, value in TRANSPORT.items()]
        self._enter = ["nsenter", f"--target={init_pid}", *NAMESPACES, f"--wdns={folder}"]
        self.init_pid = init_pid

    def start(self, *command, **options):
        env = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
        # The default that is being tested, every interface, is safe in these namespaces.
        env.pop("MPISCOPE_HUB_ADDRESS", None)
        env |= {"SLURM_CONF": "/run/site/slurm.conf", "TMPDIR": "/run/local", **TRANSPORT}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        words = [*self._enter, *map(str, command)]
        return subprocess.Popen(words, env=env, text=True, **pipes | options)

    def run(self, *command):
        process = self.start(*command)
        out, err = process.communicate(timeout=180)
        assert process.returncode == 0, f"{out}\n{err}"
        return subprocess.CompletedProcess(command, 0, out, err)

    def queue(self):
        return self.run("squeue", "--noheader", "--format=%T").stdout.split()


@pytest.fixture(scope="session")
def site(tmp_path_factory, missing, wait_until):
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "srun", "ip"))):
        missing("no Slurm: `apt-get install slurmctld slurmd slurm-client munge iproute2`")
    if os.geteuid() != 0:
        missing("Slurm's daemons and their namespaces need root")
    folder = tmp_path_factory.mktemp("site")
    script = Path(__file__).with_name("site.sh")
    with (
        open(folder / "daemons.log", "wb") as log,
        subprocess.Popen(
            ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as holder,
    ):
        assert holder.stdout.readline() == b"started\n", (folder / "daemons.log").read_text()
        [init] = psutil.Process(holder.pid).children()
        site = Site(init.pid, folder)
        idle = ("sinfo", "--noheader", "--states=idle", "--responding", "--format=%D")
        wait_until(lambda: site.run(*idle).stdout == "2\n", 30, f"the nodes; see {log.name}")
        yield site
