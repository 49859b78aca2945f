/* The processes that a run sets aside for a tool. They have the highest ranks of the launch. */
#pragma once

#include "process/probe.h"

struct reservation {
    int program_size, reserved_size; /* both are 0 in a run that reserves none */
    bool is_reserved;                /* this process is one of them, and is not watched */
    bool is_connected;
    MPI_Comm tool_comm; /* between the program's ranks and the reserved ones, while connected */
};

extern struct reservation reservation;

static inline MPI_Comm tool_comm_or_null(void) {
    return LOAD(reservation.is_connected) ? reservation.tool_comm : MPI_COMM_NULL;
}
