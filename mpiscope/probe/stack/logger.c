/* The built-in tool that sends each call to a reserved rank, and waits for the acknowledgement. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "loader/launcher.h"
#include "mpit/constants.h"
#include "process/redirect.h"
#include "process/reservation.h"
#include "stack/tools.h"

/* The least MPI_TAG_UB that the standard allows. */
enum { TAG_COUNT = 32767 };

static MPI_Datatype int_type;

static void report_call(int function, MPI_Comm comm) {
    /* Each thread has a tag, so that it gets its own acknowledgement. */
    static __thread int tag;
    static unsigned threads;
    if (tag == 0)
        tag = 1 + (int)(__atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED) % TAG_COUNT);
    int server = probe.header->rank % reservation.reserved_size;
    REAL(Send)(&function, 1, int_type, server, tag, comm);
    REAL(Recv)(NULL, 0, int_type, server, tag, comm, MPI_STATUS_IGNORE);
}

static word run_logger(struct mpiscope_tool *tool UNUSED, unsigned function, word *arguments) {
    /* The library may hold its locks while it runs a callback, such as a reduction's operation. */
    static __thread bool is_in_call;
    MPI_Comm comm = tool_comm_or_null();
    bool is_nested = is_in_call;
    if (comm != MPI_COMM_NULL && !is_nested && current_thread->internal == INTERNAL_NO)
        report_call((int)function, comm);
    is_in_call = true;
    word result = functions[function].invoke(arguments);
    is_in_call = is_nested;
    return result;
}

static void serve_logger(struct mpiscope_tool *tool, MPI_Comm comm) {
    FILE *file = tool->storage;
    MPI_Status status;
    uint64_t calls = 0;
    int function, rank;
    while (REAL(Recv)(&function, 1, int_type, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &status) ==
           MPI_SUCCESS) {
        if ((unsigned)function >= FN_COUNT)
            continue;
        calls++;
        if (file != NULL) {
            fprintf(file, "%d %s\n", status.MPI_SOURCE, functions[functions[function].plain].name);
            fflush(file);
        }
        REAL(Send)(NULL, 0, int_type, status.MPI_SOURCE, status.MPI_TAG, comm);
    }
    REAL(Comm_rank)(comm, &rank);
    if (file == NULL || ferror(file))
        fprintf(stderr, "mpiscope: %s on reserved rank %d acknowledged %" PRIu64 " calls%s.\n",
                tool->name, rank, calls, file != NULL ? ", but could not write them all" : "");
}

int init_logger(struct mpiscope_tool *tool) {
    if (refuse_unknown_options(tool, (const char *[]){"file", NULL}, "it takes file") != 0)
        return -1;
    /* Spawned processes inherit the list of tools, but have no way to the reserved ranks. */
    if (reservation.reserved_size == 0 && !was_spawned())
        return refuse(tool, "it needs a reserved rank; give --reserve 1, or reserve=1");
    const char *path = mpiscope_option(tool, "file");
    if (reservation.is_reserved && path != NULL && (tool->storage = fopen(path, "ae")) == NULL)
        return refuse(tool, "it cannot write to %s: %s", path, strerror(errno));
    int_type = T_INT(find_library_object);
    tool->run = run_logger;
    tool->serve = serve_logger;
    tool->serves = true;
    /* The others may be called from a thread that may not send, or while nothing can be sent. */
    for (unsigned function = 0; function < FN_COUNT; function++)
        if (!(functions[function].exemptions & FROM_ANY_THREAD))
            wrap_function(tool, function);
    return 0;
}
