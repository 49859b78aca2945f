/* Makes the process's first MPI call from a constructor. */
#include <mpi.h>

#include "trace.h"

__attribute__((constructor)) static void open_session(void) {
    static MPI_Session session;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    trace("constructor", "returned");
#ifdef THEN
    void THEN(void);
    THEN();
#endif
}
