/* Moves the rank through its life as MPI comes up and goes down, and finds out who it is. */
#include "loader/launcher.h"
#include "process/reservation.h"
#include "recorder/checks/allocations.h"
#include "recorder/checks/checks.h"
#include "recorder/checks/permissions.h"
#include "recorder/checks/uses.h"
#include "recorder/messages.h"
#include "recorder/prepare.h"
#include "recorder/sessions.h"

enum { LONGEST_VERSION = 8192 };

static bool described;

void reset_lifecycle(void) {
    described = probe.may_query = tables_locked = false;
    reset_sessions();
    reset_groups();
    reset_comms();
    reset_foreign_groups();
    reset_spawns();
    reset_channels();
    reset_requests();
    reset_windows_and_files();
    reset_faults();
    reset_datatypes();
    reset_objects();
    reset_object_collectives();
    reset_uses();
    reset_buffers();
    reset_windows();
}

/* Makes this process a rank for the relay. It goes by the launcher's variables until MPI is up, so
 * that a rank that hangs in MPI_Init shows. */
EXPORT void mpiscope_join(void) {
    if (!ensure_segment() || !move_to(LIFE_JOINED))
        return;
    /* A call may fail or crash before the library can be described. */
    struct note note = begin_note("abi");
    note_text(&note, "abi", ABI_NAME);
    send_note(&note, false);
    probe.header->size =
        reservation.program_size > 0 ? reservation.program_size : launched_size(probe.vendor);
    probe.header->spawned = note_if_spawned();
    STORE(probe.header->rank, launched_rank(probe.vendor));
}

static void describe_job(void) {
    MPI_Group job;
    int rank, size, length;
    if (described || !open_job_group(&job))
        return;
    described = true;
    REAL(Group_rank)(job, &rank);
    REAL(Group_size)(job, &size);
    REAL(Group_free)(&job);
    probe.header->size = size;
    STORE(probe.header->rank, rank);

    char version[LONGEST_VERSION] = "";
    REAL(Get_library_version)(version, &length);
    struct note note = begin_note("library");
    note_text(&note, "version", version);
    note_text(&note, "abi", ABI_NAME);
    note_number(&note, "size", size);
    send_note(&note, false);
}

static int add_world(void) {
    int level = 0;
    REAL(Query_thread)(&level);
    level = level_from_mpi(level);
    world_is_up = true;
    set_main_thread(level);
    describe_job();
    add_world_comms();
    add_parent_comm();
    return level;
}

/* Returns whether MPI was down until now. */
static bool enter_mpi_up(int level) {
    describe_job();
    bool first = LOAD(probe.life) != LIFE_MPI_UP;
    /* The first initialization fixes the level, whatever later ones report. */
    if (first || level < probe.header->thread_level)
        probe.header->thread_level = level;
    watch_endings();
    follow_arrays();
    return move_to(LIFE_MPI_UP);
}

void join_late(void) {
    int initialized = 0, finalized = 0;
    REAL(Initialized)(&initialized);
    REAL(Finalized)(&finalized);
    /* There may be sessions that we know nothing of. */
    probe.may_query = !finalized;
    probe.header->late = true;
    if (initialized && !finalized)
        enter_mpi_up(add_world());
    mpiscope_join();
}

static int copy_nothing(MPI_Comm comm UNUSED, int key UNUSED, void *state UNUSED,
                        void *value UNUSED, void *copy UNUSED, int *copied) {
    *copied = 0;
    return MPI_SUCCESS;
}

static int flag_past_callbacks(MPI_Comm comm UNUSED, int key UNUSED, void *value UNUSED,
                               void *state UNUSED) {
    const struct thread *thread = current_thread;
    if (is_watched() && thread != NULL && thread->attachment == LOAD(probe.attachment) &&
        thread->depth > 0)
        thread->area->current.operation.flags |= FLAG_PAST_CALLBACKS;
    return MPI_SUCCESS;
}

/* MPI_Finalize runs the delete callbacks of attributes, and those may communicate. It takes the
 * newest first, so one that is set before any of the program's shows when they are over. */
static void set_first_attribute(void) {
    int key;
    if (REAL(Comm_create_keyval)((void *)copy_nothing, (void *)flag_past_callbacks, &key, NULL) !=
        MPI_SUCCESS)
        return;
    MPI_Comm last = deletes_world_attributes_early(probe.vendor) ? MPI_COMM_WORLD : MPI_COMM_SELF;
    REAL(Comm_set_attr)(last, key, NULL);
    REAL(Comm_free_keyval)(&key);
}

void begin_init(void) {
    list_older_threads();
    mpiscope_join();
    move_to(LIFE_INITIALIZING);
}

void end_init(struct call *call, const MPI_Session *session) {
    int initialized = 1;
    call->brought_mpi_up = false;
    /* A tool may have skipped the call. */
    if (session == NULL)
        REAL(Initialized)(&initialized);
    if (!succeeded(call) || !initialized)
        return;
    probe.may_query = true;
    /* What was attached must leave nothing behind when it is detached. */
    if (session == NULL && !probe.header->late)
        set_first_attribute();
    int level = session != NULL ? add_session(*session, call->record->end) : add_world();
    call->brought_mpi_up = enter_mpi_up(level);
}

void after_init(const struct call *call) {
    if (!call->brought_mpi_up)
        return;
    call_agent("mpi_up", 0, NULL);
    probe.executor->on_mpi_up();
    struct note note = begin_note("ready");
    note_number(&note, "ticks", (int64_t)ticks());
    send_note(&note, false);
}

/* Sessions keep MPI up without them. */
static void end_world_watches(void) {
    probe.executor->on_free((uint64_t)MPI_COMM_WORLD);
    probe.executor->on_free((uint64_t)MPI_COMM_SELF);
}

void begin_finalize(struct call *call, const MPI_Session *session) {
    int number = session != NULL ? session_number(*session) : WORLD_MODEL;
    call->handle = (uint64_t)number;
    if (number >= 0)
        probe.executor->on_session_end(number);
    bool last = is_last_session(number);
    if (last || number == WORLD_MODEL)
        drop_foreign_groups(NULL);
    if (last)
        probe.executor->on_mpi_down();
    else if (number == WORLD_MODEL && world_is_up)
        end_world_watches();
}

void end_finalize(struct call *call) {
    if (succeeded(call) && remove_session((int)call->handle, call->record->end)) {
        probe.may_query = false;
        move_to(LIFE_FINALIZED);
        force_slow_path();
        save_coverage();
    }
}
