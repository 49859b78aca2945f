"""Watches engines on several hosts: first its own, and then, attached, ones that run already.

The argument is their launcher.
"""

import json
import shlex
import sys
import warnings

import ipyparallel as ipp

import mpiscope

CELL = "from mpi4py import MPI\nMPI.COMM_WORLD.Barrier()"


def barriers(scope):
    scope.client[:].execute(CELL, block=True)
    calls = scope.profile().filter(function="MPI_Barrier").join(scope.ranks(), on="rank")
    return sorted(calls.select("host", "calls").rows())


seen = {}
warnings.simplefilter("error", mpiscope.IncompleteWarning)
with mpiscope.start(3, launcher=sys.argv[1], output="started") as scope:
    seen["started"] = barriers(scope)
    scope.add_tool("sync_sends")
    seen["tools"] = scope.stacks().filter(tool="sync_sends")["rank"].sort().to_list()
seen["ended"] = scope.ranks()["state"].to_list()

cluster = ipp.Cluster(engines="mpi", n=3, controller_ip="*", log_level=40)
cluster.config.MPILauncher.mpi_cmd = shlex.split(sys.argv[1])
cluster.config.MPIEngineSetLauncher.engine_args = ["--IPEngine.auto_create=True"]
with cluster as client:
    with mpiscope.attach(client, output="attached") as scope:
        seen["attached"] = barriers(scope)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mpiscope.attach(client, output="unreached", hub_address="lo").close()
    seen["warnings"] = [str(each.message) for each in caught]

with open("seen.json", "w") as file:
    json.dump(seen, file)
