"""Debian's Open MPI 4 passes our variables to another host, however the user passes their own."""

import os
from pathlib import Path

import pytest

from mpiscope.launch.mpi.forwarding import forwarding
from mpiscope.launch.mpi.launcher import Launcher
from mpiscope.launch.mpi.library import Mpi

pytestmark = pytest.mark.any_mpi

MPIEXEC = "/usr/bin/mpiexec.openmpi"
OPEN_MPI_4 = Mpi(Path("/usr/lib/libmpi.so.40"), "openmpi", "Open MPI", (4, 1), {})
REMOTE = ("--allow-run-as-root", "--host", "left", "--bind-to", "none")
REMOTE += ("--mca", "plm_rsh_agent", str(Path(__file__).with_name("ssh.sh")))
LIST = "mca_base_env_list"


@pytest.fixture(scope="module")
def hosts(make_hosts, missing):
    if not os.path.exists(MPIEXEC):
        missing("needs Debian's openmpi-bin")
    made = make_hosts()
    (made.folder / ".openmpi").mkdir()
    yield made
    made.close()


@pytest.mark.parametrize(
    ("options", "way", "ours"),
    [
        ("-x THEIRS=a:b", {}, "1"),
        (f"--mca {LIST} THEIRS=a:b", {}, "1"),
        (f"-mca {LIST} THEIRS=a:b,MORE=1 -mca {LIST}_delimiter ,", {}, "1"),
        ("", {"environment": {f"OMPI_MCA_{LIST}": "THEIRS=a:b"}}, "1"),
        ("", {"file": f"{LIST} = THEIRS=a:b"}, "1"),
        ("-x THEIRS=a:b", {"script": True}, "1"),
        ("", {"script": True, "file": f"{LIST} = THEIRS=a:b"}, "1"),
        # Nothing can be added to a list inside a script. The job must still run.
        (f"--mca {LIST} THEIRS=a:b", {"script": True}, ""),
    ],
    ids=str,
)
def test_both_arrive(hosts, monkeypatch, options, way, ours):
    environment = {"OURS": "1", **way.get("environment", {})}
    monkeypatch.setenv("HOME", str(hosts.folder))
    (hosts.folder / ".openmpi" / "mca-params.conf").write_text(way.get("file", "") + "\n")
    (hosts.folder / "stdout").write_text("")
    command = (MPIEXEC, *REMOTE, *options.split())
    if way.get("script"):
        script = hosts.folder / "launch"
        script.write_text(f'exec {" ".join(command)} "$@"\n')
        command = (str(script),)
    launcher = forwarding(Launcher(OPEN_MPI_4, command, environment, 1), ["OURS"])
    words = launcher.command_for(["sh", "-c", 'echo "$(hostname) $THEIRS $OURS"'])
    # The hosts see their folder under another path.
    words[:1] = ["sh", "launch"] if way.get("script") else words[:1]
    out, _ = hosts.finish(hosts.start(*words, **launcher.environment))
    assert out == f"left a:b {ours}\n"
