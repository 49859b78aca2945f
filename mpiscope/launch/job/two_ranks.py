"""Run as a script on two ranks by `mpiscope doctor`: exchange one message each way."""

import sys

PAYLOAD = b"mpiscope"


def main() -> None:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    if comm.size != 2:
        sys.exit(f"MPI_COMM_WORLD has size {comm.size}, so the launcher does not suit this MPI.")
    received = bytearray(len(PAYLOAD))
    comm.Sendrecv(PAYLOAD, 1 - comm.rank, recvbuf=received, source=1 - comm.rank)
    if received != PAYLOAD:
        sys.exit("The message arrived changed.")


if __name__ == "__main__":
    main()
