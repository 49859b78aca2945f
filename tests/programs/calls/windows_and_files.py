"""One-sided and file calls on 2 ranks whose communicator is in reverse order, a region each."""

import numpy as np
from mpi4py import MPI

from mpiscope import region

comm = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
other = 1 - comm.rank


def ints(count):
    return np.zeros(count, np.int32)


window = MPI.Win.Allocate(400, 4, comm=comm)
window.Lock_all()
for name, arguments in {
    "Put": (ints(3), other),
    "Get": (ints(4), other),
    "Accumulate": (ints(5), other),
    "Get_accumulate": (ints(6), ints(6), other),
    "Get_accumulate no_op": (ints(6), ints(6), other, None, MPI.NO_OP),
    "Fetch_and_op": (ints(1), ints(1), other),
    "Compare_and_swap": (ints(1), ints(1), ints(1), other),
    "Rput": (ints(7), other),
    "Rget": (ints(8), other),
    "Put nowhere": (ints(3), MPI.PROC_NULL),
}.items():
    with region(name):
        if request := getattr(window, name.split()[0])(*arguments):
            request.Wait()
    window.Flush(other)
window.Unlock_all()
window.Free()

file = MPI.File.Open(comm, "data", MPI.MODE_CREATE | MPI.MODE_RDWR)
# The MPI-IO of MPICH 4.0 aborts on a type that was made with large counts, as mpi4py's are.
vendor, version = MPI.get_vendor()
has_types = vendor != "MPICH" or version >= (4, 1)
pairs = MPI.INT.Create_vector(2, 1, 2).Commit() if has_types else MPI.TWOINT
offset = 40 * comm.rank
with region("Write_at_all"):
    file.Write_at_all(offset, ints(10))
with region("Write_at derived"):
    file.Write_at(offset, [ints(12), 3, pairs])
with region("Iwrite_at"):
    file.Iwrite_at(offset, buffer := ints(2)).Wait()
file.Sync()
comm.Barrier()
file.Sync()
with region("Read_at past the end"):
    file.Read_at(60, ints(100))
with region("Iread_at"):
    file.Iread_at(offset, buffer := ints(3)).Wait()
with region("Read_at_all split"):
    file.Read_at_all_begin(offset, buffer := ints(4))
    file.Read_at_all_end(buffer)
with region("Write_at_all split"):
    file.Write_at_all_begin(offset, buffer := ints(5))
    file.Write_at_all_end(buffer)
file.Close()
