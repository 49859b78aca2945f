#include "recorder/sessions.h"

#include <stdio.h>
#include <stdlib.h>

#include "process/segment.h"

struct session {
    struct session *next;
    MPI_Session handle;
    int number;
    uint64_t start;
    char thread_level[32];
    char *info;
};

/* Not the lock of the tables, which would cost every call more once the executor had taken it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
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
    pthread_mutex_lock(&lock);
    bool has_session = sessions != NULL;
    MPI_Session session = has_session ? sessions->handle : 0;
    pthread_mutex_unlock(&lock);
    return has_session &&
           REAL(Group_from_session_pset)(session, "mpi://WORLD", group) == MPI_SUCCESS;
}

int session_number(MPI_Session handle) {
    pthread_mutex_lock(&lock);
    const struct session *session = sessions;
    while (session != NULL && session->handle != handle)
        session = session->next;
    int number = session != NULL ? session->number : -1;
    pthread_mutex_unlock(&lock);
    return number;
}

bool next_session(int *number, MPI_Session *handle) {
    pthread_mutex_lock(&lock);
    const struct session *session = sessions;
    while (session != NULL && session->number <= *number)
        session = session->next;
    if (session != NULL) {
        *number = session->number;
        *handle = session->handle;
    }
    pthread_mutex_unlock(&lock);
    return session != NULL;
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

char *info_as_json(MPI_Info info) {
    struct note object = {0};
    int keys = 0;
    REAL(Info_get_nkeys)(info, &keys);
    note_raw(&object, "{");
    for (int i = 0; i < keys; i++) {
        char key[256] = "", value[1025] = "";
        REAL(Info_get_nthkey)(info, i, key);
        REAL(Info_get_string)(info, key, &(int){sizeof value}, value, &(int){0});
        note_raw(&object, "%s", i > 0 ? "," : "");
        note_string(&object, key);
        note_raw(&object, ":");
        note_string(&object, value);
    }
    note_raw(&object, "}");
    if (object.failed)
        free(object.text);
    return object.failed ? NULL : object.text;
}

static void read_session_info(struct session *session) {
    MPI_Info info;
    if (REAL(Session_get_info)(session->handle, &info) != MPI_SUCCESS)
        return;
    REAL(Info_get_string)(info, "thread_level", &(int){sizeof session->thread_level},
                          session->thread_level, &(int){0});
    session->info = info_as_json(info);
    REAL(Info_free)(&info);
}

const char *const thread_level_names[] = {"MPI_THREAD_SINGLE", "MPI_THREAD_FUNNELED",
                                          "MPI_THREAD_SERIALIZED", "MPI_THREAD_MULTIPLE"};

static int level_named(const char *name) {
    int level = LEVEL_MULTIPLE;
    while (level > 0 && strcmp(name, thread_level_names[level]) != 0)
        level--;
    return level;
}

int add_session(MPI_Session handle, uint64_t start) {
    struct session *session = calloc(1, sizeof *session);
    if (session == NULL)
        return 0;
    session->handle = handle;
    session->start = start;
    read_session_info(session);
    pthread_mutex_lock(&lock);
    session->number = sessions_made++;
    struct session **last = &sessions;
    while (*last != NULL)
        last = &(*last)->next;
    *last = session;
    pthread_mutex_unlock(&lock);
    note_session(session, 0);
    return level_named(session->thread_level);
}

bool is_last_session(int number) {
    return number == WORLD_MODEL ? world_is_up && sessions == NULL
                                 : number >= 0 && !world_is_up && sessions->next == NULL;
}

bool remove_session(int number, uint64_t end) {
    pthread_mutex_lock(&lock);
    struct session **place = &sessions;
    while (*place != NULL && (*place)->number != number)
        place = &(*place)->next;
    struct session *ended = *place;
    if (ended != NULL)
        *place = ended->next;
    world_is_up &= number != WORLD_MODEL;
    bool down = !world_is_up && sessions == NULL && (ended != NULL || number == WORLD_MODEL);
    pthread_mutex_unlock(&lock);
    if (ended != NULL) {
        note_session(ended, end);
        free(ended->info);
        free(ended);
    }
    return down;
}
