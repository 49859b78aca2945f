/* The communicators between the program's ranks and the reserved ones, from MPI's initialization to
 * its end. A program that begins with a session gets them from a session of our own, which stays
 * until MPI_Finalize or the exit, since the program may open another at any time. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "loader/launcher.h"
#include "mpit/constants.h"
#include "process/redirect.h"
#include "recorder/sessions.h"
#include "reserve/reserve.h"

MPI_Comm control_comm;

static MPI_Datatype bytes_type;
static MPI_Session own_session;
static bool has_begun, has_own_session;
static int open_sessions, own_process;
/* A Python tool for the reserved ranks, which waits for the connection. */
static char *pickled_tool;
static int pickled_bytes;

static int first_of_other_side(void) {
    return reservation.is_reserved ? 0 : reservation.program_size;
}

static int size_of_other_side(void) {
    return reservation.is_reserved ? reservation.program_size : reservation.reserved_size;
}

static void send_to_other_side(const char *data, int bytes, int tag) {
    for (int i = 0; i < size_of_other_side(); i++)
        UNCHANGED(Send)(data, bytes, bytes_type, first_of_other_side() + i, tag, control_comm);
}

void tell_other_side(int tag) {
    send_to_other_side("", 0, tag);
}

char *receive_probed(MPI_Comm comm, const MPI_Status *status) {
    int bytes = (int)abi_status_bytes(status);
    char *data = malloc((size_t)bytes + 1);
    if (data == NULL)
        abort();
    UNCHANGED(Recv)
    (data, bytes, bytes_type, status->MPI_SOURCE, status->MPI_TAG, comm, MPI_STATUS_IGNORE);
    return data;
}

static void send_python_tool(void) {
    if (pickled_tool == NULL || !LOAD(reservation.is_connected))
        return;
    send_to_other_side(pickled_tool, pickled_bytes, TAG_PYTHON_TOOL);
    free(pickled_tool);
    pickled_tool = NULL;
}

/* Reserved ranks are no engines, so a tool from a notebook reaches them from one that is. */
EXPORT void mpiscope_send_python_tool(const char *pickled, int bytes) {
    if ((pickled_tool = malloc((size_t)bytes)) == NULL)
        abort();
    memcpy(pickled_tool, pickled, (size_t)(pickled_bytes = bytes));
    send_python_tool();
}

/* False if there is no tool_comm now. */
EXPORT int mpiscope_get_tool_comm(MPI_Fint *handle) {
    bool is_connected = LOAD(reservation.is_connected);
    if (is_connected)
        *handle = fortran_handle(reservation.tool_comm);
    return is_connected;
}

static void check_launch(void) {
    int rank, size, wanted = reservation.program_size + reservation.reserved_size;
    UNCHANGED(Comm_rank)(control_comm, &rank);
    UNCHANGED(Comm_size)(control_comm, &size);
    if (size != wanted)
        fprintf(stderr,
                "mpiscope: %d ranks and %d reserved need %d processes, but MPI has %d. Give the "
                "launcher no number of its own.\n",
                reservation.program_size, reservation.reserved_size, wanted, size);
    else if ((rank >= reservation.program_size) != reservation.is_reserved)
        fprintf(stderr,
                "mpiscope: ranks cannot be reserved, because the launcher has not told rank %d its "
                "number. Use the MPI's own mpiexec.\n",
                rank);
    else
        return;
    _exit(2);
}

static void open_own_session(MPI_Info info) {
    MPI_Errhandler fatal = ABI_ERRORS_ARE_FATAL(find_library_object);
    MPI_Group launch;
    UNCHANGED(Session_init)(info, fatal, &own_session);
    has_own_session = true;
    UNCHANGED(Group_from_session_pset)(own_session, "mpi://WORLD", &launch);
    UNCHANGED(Comm_create_from_group)
    (launch, "mpiscope.reserved", MPI_INFO_NULL, fatal, &control_comm);
    UNCHANGED(Group_free)(&launch);
}

static void open_own_session_at(int level) {
    MPI_Info info;
    UNCHANGED(Info_create)(&info);
    UNCHANGED(Info_set)(info, "thread_level", thread_level_names[level_from_mpi(level)]);
    open_own_session(info);
    UNCHANGED(Info_free)(&info);
}

void disconnect_ranks(void) {
    if (!__atomic_exchange_n(&reservation.is_connected, false, __ATOMIC_ACQ_REL))
        return;
    if (!reservation.is_reserved) {
        tell_other_side(TAG_END);
        for (int i = 0; i < reservation.reserved_size; i++)
            UNCHANGED(Recv)
        (NULL, 0, bytes_type, MPI_ANY_SOURCE, TAG_END, control_comm, MPI_STATUS_IGNORE);
    }
    UNCHANGED(Comm_free)(&(MPI_Comm){reservation.tool_comm});
    UNCHANGED(Comm_free)(&control_comm);
    if (has_own_session)
        UNCHANGED(Session_finalize)(&own_session);
}

/* A rank that leaves with a session open has failed, and must not wait for the others. */
static void on_program_exit(void) {
    if (getpid() == own_process && LOAD(open_sessions) == 0 && substitute_world == MPI_COMM_WORLD)
        disconnect_ranks();
}

static void make_tool_comm(void) {
    MPI_Comm side;
    check_launch();
    bytes_type = T_CHAR(find_library_object);
    UNCHANGED(Comm_split)(control_comm, reservation.is_reserved, 0, &side);
    UNCHANGED(Intercomm_create)
    (side, 0, control_comm, first_of_other_side(), TAG_LEADERS, &reservation.tool_comm);
    UNCHANGED(Comm_set_name)(reservation.tool_comm, "tool_comm");
    UNCHANGED(Comm_free)(&side);
    STORE(reservation.is_connected, true);
    send_python_tool();
    own_process = getpid();
    if (has_own_session && !reservation.is_reserved)
        atexit(on_program_exit);
}

void connect_ranks(bool through_session, int thread_level) {
    if (through_session)
        open_own_session_at(thread_level);
    else
        UNCHANGED(Comm_dup)(MPI_COMM_WORLD, &control_comm);
    make_tool_comm();
}

/* Engines that initialize MPI in a cell may do so either way. Their reserved ranks cannot know
 * which, and begin with a session. */
EXPORT int mpiscope_begins_with_session(void) {
    return number_from("MPISCOPE_RESERVE_BY_SESSION", 0) != 0 && UNCHANGED(Session_init) != NULL;
}

static void before_init(int level) {
    if (reservation.is_reserved)
        become_server(mpiscope_begins_with_session(), level);
    if (!__atomic_exchange_n(&has_begun, true, __ATOMIC_ACQ_REL) && mpiscope_begins_with_session())
        connect_ranks(true, level);
    /* MPI_Init is collective over the launch, so the reserved ranks must call it too. */
    if (LOAD(reservation.is_connected) && substitute_world == MPI_COMM_WORLD)
        tell_other_side(TAG_INIT);
}

static int after_init(int result) {
    if (result != MPI_SUCCESS)
        return result;
    if (!has_own_session)
        connect_ranks(false, MPI_THREAD_SINGLE);
    make_substitute_world(has_own_session ? NULL : disconnect_ranks);
    return result;
}

static int init(int *argc, char ***argv) {
    before_init(MPI_THREAD_SINGLE);
    return after_init(UNCHANGED(Init)(argc, argv));
}

static int init_thread(int *argc, char ***argv, int required, int *provided) {
    before_init(required);
    return after_init(UNCHANGED(Init_thread)(argc, argv, required, provided));
}

static int finalize(void) {
    if (has_own_session)
        disconnect_ranks();
    return UNCHANGED(Finalize)();
}

static int init_session(MPI_Info info, MPI_Errhandler handler, MPI_Session *session) {
    if (reservation.is_reserved && !LOAD(reservation.is_connected))
        become_server(true, MPI_THREAD_SINGLE);
    int result = SUBSTITUTE(Session_init)(info, handler, session);
    if (result != MPI_SUCCESS || reservation.is_reserved)
        return result;
    __atomic_fetch_add(&open_sessions, 1, __ATOMIC_ACQ_REL);
    if (!__atomic_exchange_n(&has_begun, true, __ATOMIC_ACQ_REL)) {
        open_own_session(info);
        make_tool_comm();
    }
    return result;
}

static int finalize_session(MPI_Session *session) {
    int result = SUBSTITUTE(Session_finalize)(session);
    if (result == MPI_SUCCESS)
        __atomic_fetch_sub(&open_sessions, 1, __ATOMIC_ACQ_REL);
    return result;
}

void override_initializations(void) {
    OVERRIDE(Init, init);
    OVERRIDE(Init_thread, init_thread);
    OVERRIDE(Finalize, finalize);
    OVERRIDE(Session_init, init_session);
    OVERRIDE(Session_finalize, finalize_session);
}
