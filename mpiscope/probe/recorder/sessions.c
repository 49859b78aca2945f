#include "recorder/sessions.h"

#include <stdio.h>
#include <stdlib.h>

#include "process/segment.h"
#include "recorder/lock.h"

struct session {
    struct session *next;
    MPI_Session handle;
    int number;
    uint64_t start;
    char thread_level[32];
    char *info;
};

bool world_is_up;
static struct session *sessions;
int sessions_made;

void reset_sessions(void) {
    world_is_up = false;
    sessions = NULL;
    sessions_made = 0;
}

bool open_job_group(MPI_Group *group) {
    if (world_is_up)
        return REAL(Comm_group)(MPI_COMM_WORLD, group) == MPI_SUCCESS;
    lock_tables();
    bool has_session = sessions != NULL;
    MPI_Session session = has_session ? sessions->handle : 0;
    unlock_tables();
    return has_session &&
           REAL(Group_from_session_pset)(session, "mpi://WORLD", group) == MPI_SUCCESS;
}

int session_number(MPI_Session handle) {
    lock_tables();
    const struct session *session = sessions;
    while (session != NULL && session->handle != handle)
        session = session->next;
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

int add_session(MPI_Session handle, uint64_t start) {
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

bool is_last_session(int number) {
    return number == WORLD_MODEL ? world_is_up && sessions == NULL
                                 : number >= 0 && !world_is_up && sessions->next == NULL;
}

bool remove_session(int number, uint64_t end) {
    lock_tables();
    struct session **place = &sessions;
    while (*place != NULL && (*place)->number != number)
        place = &(*place)->next;
    struct session *ended = *place;
    if (ended != NULL)
        *place = ended->next;
    world_is_up &= number != WORLD_MODEL;
    bool down = !world_is_up && sessions == NULL && (ended != NULL || number == WORLD_MODEL);
    unlock_tables();
    if (ended != NULL) {
        note_session(ended, end);
        free(ended->info);
        free(ended);
    }
    return down;
}
