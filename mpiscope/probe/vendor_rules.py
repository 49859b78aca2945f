"""What is known to be safe in each vendor's MPI_T, stated once: the build turns this into C.

The executor needs it when MPI comes up, and must not wait for the relay then.
"""

from typing import NamedTuple


class SafePvars(NamedTuple):
    vendor: str
    # As for fnmatch.
    pattern: str
    may_be_bound: bool = True


# Other pvars of Open MPI can crash (psm2's, where it is not in use), reset counters
# (pml_monitoring_flush) or read the wrong memory (osc_rdma's, on a window of another component).
SAFE_PVARS = (
    SafePvars("Open MPI", "pml_ob1_unexpected_msgq_length"),
    SafePvars("Open MPI", "pml_ob1_posted_recvq_length"),
    SafePvars("Open MPI", "mpool_hugepage_bytes_allocated"),
    *(
        SafePvars("Open MPI", f"{framework}_monitoring_*_{unit}")
        for framework in ("pml", "osc", "coll")
        for unit in ("count", "size")
    ),
    SafePvars("Intel MPI", "idle"),
    SafePvars("MPICH", "*", may_be_bound=False),
)

# Open MPI 5 keeps these in a stack frame that has ended. A read gives noise, and a write would
# damage whatever lies there now. They can still be set at launch.
DANGLING_IN_OPEN_MPI = ("mpi_ft_verbose", "pml_ucx_multi_send_nb")

# Open MPI 4 stores these cvars in libraries that several components share, and unloads those in
# MPI_Init if it does not use them. If MPI_T was initialized before, it still lists the cvars, and a
# read crashes or gives noise. Each pattern has a symbol of its library.
UNLOADABLE_IN_OPEN_MPI = {
    "*_ofi_verbose": "opal_common_ofi_is_in_list",
    "*_ucx_verbose": "opal_common_ucx",
    "*_ucx_progress_iterations": "opal_common_ucx",
    "*_ucx_opal_mem_hooks": "opal_common_ucx",
}
