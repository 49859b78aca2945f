"""Three hosts made of namespaces, which share nothing but what is installed."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import mpiscope
from mpiscope.probe import files

HERE = Path(__file__).parent
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--uts", "--pid", "--mount-proc"]


class Hosts:
    """`folder` is the working directory on the host `head`."""

    def __init__(self, mpi, folder, processes_beside):
        self.folder, self._mpi, self._beside = folder, mpi, processes_beside
        needed = [sys.prefix, sys.base_prefix, mpiscope.__file__, files.directory(), HERE]
        paths = [Path(each).resolve() for each in [*needed, mpi.library]]
        installed = {path.parts[2] for path in paths if path.parts[1] == "tmp"}
        self._keeper = subprocess.Popen(
            [*UNSHARE, "--kill-child", HERE / "hosts.sh", folder, *installed],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline() == b"ready\n"
        (self._head,) = psutil.Process(self._keeper.pid).children()

    @property
    def launcher(self):
        """Starts a rank on each host."""
        ssh, names = HERE / "ssh.sh", "head,left,right"
        if self._mpi.vendor == "Open MPI":
            options = ["--mca", "plm_rsh_agent", ssh, "--mca", "plm_rsh_no_tree_spawn", "1"]
            options += ["--mca", "btl", "tcp,self", "--bind-to", "none", "--host", names]
        else:
            options = ["-launcher", "ssh", "-launcher-exec", ssh, "-hosts", names]
        return shlex.join(map(str, [self._mpi.mpiexec, *options]))

    def start(self, *command, **environment):
        """On head. Its output goes to the files `stdout` and `stderr`."""
        enter = ["nsenter", f"--target={self._head.pid}", "--preserve-credentials", "--user"]
        enter += ["--net", "--mount", "--uts", "--pid", "env", "--chdir=/tmp/run"]
        own = dict.fromkeys(("HOME", "IPYTHONDIR"), "/tmp/run") | {"TMPDIR": "/tmp"}
        own |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "net1", "MPISCOPE_HUB_ADDRESS": ""}
        with open(self.folder / "stdout", "ab") as out, open(self.folder / "stderr", "ab") as err:
            return subprocess.Popen(
                [*enter, *map(str, command)],
                env=os.environ | own | environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def run_job(self, *arguments, **environment):
        """Starts `mpiscope run`, whose recording is `folder / "run"`."""
        run = [sys.executable, "-m", "mpiscope", "run", "--no-dashboard", "-o", "run", "-n", "3"]
        return self.start(*run, "--launcher", self.launcher, *arguments, **environment)

    def finish(self, process):
        """Its output and its errors."""
        status = process.wait(180)
        out, err = ((self.folder / name).read_text() for name in ("stdout", "stderr"))
        assert status == 0, out + err
        return out, err

    def install(self, program):
        for host in ("left", "right"):
            pid = (self.folder / f"{host}.pid").read_text().strip()
            Path(self.folder, program.name).write_bytes(program.read_bytes())
            Path(self.folder, program.name).chmod(0o700)
            self.finish(self.start("cp", program.name, f"/proc/{pid}/root/tmp/run"))

    def set_link(self, host, up):
        """The host's link to the hub's network. Cut, it swallows packets without a word."""
        bridge = ["master", "switch2"] if up else ["nomaster"]
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        self.finish(self.start("ip", "link", "set", f"{host}2", *bridge, PATH=path))

    def processes(self):
        """All that run on any of the hosts."""
        return self._beside(self._head.pid, "user")

    def relays(self):
        """Those that ranks have started."""
        return [process for process in self.processes() if "--in-job" in process.words]

    def close(self):
        self._keeper.communicate(timeout=60)


@pytest.fixture(scope="session")
def make_hosts(mpi, missing, processes_beside, tmp_path_factory):
    try:
        subprocess.run([*UNSHARE, "--time", "--fork", "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        missing(f"this machine cannot make user, network and time namespaces: {error}")
    return lambda: Hosts(mpi, tmp_path_factory.mktemp("head"), processes_beside)


@pytest.fixture
def hosts(make_hosts):
    made = make_hosts()
    yield made
    made.close()
