#include "recorder/lifecycle.h"

#include <stdio.h>
#include <stdlib.h>

#include "attach.h"
#include "loader/launcher.h"
#include "recorder/bridges.h"
#include "recorder/messages.h"
#include "recorder/spawns.h"

enum { WORLD_MODEL = -2, LONGEST_VERSION = 8192 };

struct session {
    struct session *next;
    MPI_Session handle;
    int number;
    uint64_t start;
    char thread_level[32];
    char *info;
};

static struct session *sessions;
static int sessions_made;
static bool joined, world_up, described;

void reset_lifecycle(void) {
    sessions = NULL;
    sessions_made = 0;
    joined = world_up = described = probe.may_query = false;
    tables_locked = false;
    reset_groups();
    reset_comms();
    reset_bridges();
    reset_spawns();
    reset_channels();
    reset_requests();
    reset_windows_and_files();
}

/* Only now does the relay take this process for a rank: merely loading MPI does not make one. The
 * launcher's word has to do until MPI is up, so that a rank that hangs on the way there shows. */
EXPORT void mpiscope_join(void) {
    if (!ensure_segment() || __atomic_exchange_n(&joined, true, __ATOMIC_ACQ_REL))
        return;
    probe.header->size = launched_size();
    probe.header->spawned = note_if_spawned();
    STORE(probe.header->rank, launched_rank());
}

bool open_job_group(MPI_Group *group) {
    if (world_up)
        return REAL(Comm_group)(MPI_COMM_WORLD, group) == MPI_SUCCESS;
    lock_tables();
    bool has_session = sessions != NULL;
    MPI_Session session = has_session ? sessions->handle : 0;
    unlock_tables();
    return has_session &&
           REAL(Group_from_session_pset)(session, "mpi://WORLD", group) == MPI_SUCCESS;
}

static struct session **find_session(MPI_Session handle) {
    struct session **place = &sessions;
    while (*place != NULL && (*place)->handle != handle)
        place = &(*place)->next;
    return place;
}

int session_number(MPI_Session handle) {
    lock_tables();
    const struct session *session = *find_session(handle);
    int number = session != NULL ? session->number : -1;
    unlock_tables();
    return number;
}

/* Fills in pairs of number and handle, and returns how many sessions there are. */
EXPORT int mpiscope_sessions(uint64_t *pairs, int capacity) {
    int count = 0;
    lock_tables();
    for (const struct session *each = sessions; each != NULL; each = each->next, count++) {
        if (count < capacity) {
            pairs[2 * count] = (uint64_t)each->number;
            pairs[2 * count + 1] = (uint64_t)each->handle;
        }
    }
    unlock_tables();
    return count;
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

static void note_session(const struct session *session, uint64_t end) {
    struct note note = begin_note("session");
    note_number(&note, "session", session->number);
    note_text(&note, "thread_level", session->thread_level);
    note_number(&note, "start_ticks", (int64_t)session->start);
    if (end != 0)
        note_number(&note, "end_ticks", (int64_t)end);
    note_text(&note, "info", session->info);
    send_note(&note, false);
}

static void read_session_info(struct session *session) {
    MPI_Info info;
    int keys = 0;
    if (REAL(Session_get_info)(session->handle, &info) != MPI_SUCCESS)
        return;
    REAL(Info_get_nkeys)(info, &keys);
    /* Built as a JSON object, whose text then travels as a string. */
    struct note object = {0};
    for (int i = 0; i < keys; i++) {
        char key[256] = "", value[1025] = "";
        int length = sizeof value, found;
        REAL(Info_get_nthkey)(info, i, key);
        REAL(Info_get_string)(info, key, &length, value, &found);
        if (strcmp(key, "thread_level") == 0)
            snprintf(session->thread_level, sizeof session->thread_level, "%.31s", value);
        if (strpbrk(key, "\"\\\n") == NULL)
            note_text(&object, key, value);
    }
    REAL(Info_free)(&info);
    note_raw(&object, "%s}", object.length == 0 ? "," : "");
    if (!object.failed) {
        object.text[0] = '{';
        session->info = object.text;
    }
}

static int level_named(const char *name) {
    static const char *const levels[] = {"SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE"};
    for (int level = 3; level > 0; level--)
        if (strstr(name, levels[level]) != NULL)
            return level;
    return 0;
}

static int add_session(MPI_Session handle, uint64_t start) {
    struct session *session = calloc(1, sizeof *session);
    if (session == NULL)
        return 0;
    session->handle = handle;
    session->start = start;
    read_session_info(session);
    lock_tables();
    session->number = sessions_made++;
    struct session **last = &sessions;
    while (*last != NULL)
        last = &(*last)->next;
    *last = session;
    unlock_tables();
    note_session(session, 0);
    return level_named(session->thread_level);
}

static int add_world(void) {
    int level = 0;
    REAL(Query_thread)(&level);
    world_up = true;
    describe_job();
    add_world_comms();
    add_parent_comm();
    return level;
}

/* Returns whether MPI was down until now. */
static bool come_up(int level) {
    describe_job();
    bool first = probe.header->phase != PHASE_UP;
    /* The first initialization fixes the level, whatever later ones report. */
    if (first || level < probe.header->thread_level)
        probe.header->thread_level = level;
    STORE(probe.header->phase, PHASE_UP);
    return first;
}

void join_late(void) {
    int initialized = 0, finalized = 0;
    REAL(Initialized)(&initialized);
    REAL(Finalized)(&finalized);
    /* There may be sessions that we know nothing of. */
    probe.may_query = !finalized;
    probe.header->late = true;
    if (initialized && !finalized)
        come_up(add_world());
    if (described)
        joined = true;
    mpiscope_join();
}

void begin_init(void) {
    mpiscope_join();
    if (probe.header->phase != PHASE_UP)
        STORE(probe.header->phase, PHASE_INITIALIZING);
}

void end_init(struct call *call, const MPI_Session *session) {
    int initialized = 1;
    call->came_up = false;
    /* A tool may have skipped the call. */
    if (session == NULL)
        REAL(Initialized)(&initialized);
    if (!succeeded(call) || !initialized)
        return;
    probe.may_query = true;
    int level = session != NULL ? add_session(*session, call->record->end) : add_world();
    call->came_up = come_up(level);
}

void after_init(const struct call *call) {
    if (call->came_up)
        tell_agent("mpi_up", 0, NULL);
}

void begin_finalize(struct call *call, const MPI_Session *session) {
    int number = session != NULL ? session_number(*session) : WORLD_MODEL;
    call->handle = (uint64_t)number;
    if (number >= 0)
        tell_agent("session_end", number, NULL);
    bool last = number == WORLD_MODEL ? world_up && sessions == NULL
                                      : number >= 0 && !world_up && sessions->next == NULL;
    if (last || number == WORLD_MODEL)
        drop_bridges();
    if (last)
        tell_agent("mpi_down", 0, NULL);
    else if (number == WORLD_MODEL && world_up)
        tell_agent("free", (int64_t)MPI_COMM_WORLD, NULL);
}

void end_finalize(struct call *call) {
    int number = (int)call->handle;
    if (!succeeded(call))
        return;
    lock_tables();
    struct session **place = &sessions;
    while (*place != NULL && (*place)->number != number)
        place = &(*place)->next;
    struct session *ended = *place;
    if (ended != NULL)
        *place = ended->next;
    world_up &= number != WORLD_MODEL;
    bool down = !world_up && sessions == NULL && (ended != NULL || number == WORLD_MODEL);
    unlock_tables();
    if (ended != NULL) {
        note_session(ended, call->record->end);
        free(ended->info);
        free(ended);
    }
    if (down) {
        probe.may_query = false;
        STORE(probe.header->phase, PHASE_FINALIZED);
    }
}
