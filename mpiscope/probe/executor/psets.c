/* The process sets that sessions list, each reported once with its size, members and info.
 *
 * The program's sessions are only asked for names. Questions that can fail go to a session of our
 * own, because the program's may make errors fatal. Until the program has had a session, ours is
 * reported in its place. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "executor/executor.h"
#include "mpit/recorder_items.h"
#include "recorder/groups.h"
#include "recorder/sessions.h"

/* More than MPI_MAX_PSET_NAME_LEN and MPI_MAX_LIBRARY_VERSION_STRING in every ABI. */
enum { NAME_BYTES = 2048, VERSION_BYTES = 8192, OWN_SESSION = -1, ENDED = -1 };

struct description {
    int size; /* or -1 */
    struct note fields;
};

static enum { NOT_OPENED, OPEN, UNUSABLE } own_state;
static MPI_Session own_session;
/* By a session's number + 2: how many of its psets have been reported, or ENDED. */
static struct map listed;
static struct map descriptions;

/* A tool may list psets of its own, and answer for them. */
#define THROUGH_TOOLS(...)                                                                         \
    __extension__({                                                                                \
        int before_ = mpiscope_set_internal(INTERNAL_THROUGH_TOOLS);                               \
        int answer_ = LIBRARY(__VA_ARGS__);                                                        \
        mpiscope_set_internal(before_);                                                            \
        answer_;                                                                                   \
    })

/* Open MPI sets it for any session below MPI_THREAD_MULTIPLE. */
static bool *find_single_threaded_flag(void) {
    void *library = dlopen(probe.boot->libmpi.path, RTLD_LAZY | RTLD_NOLOAD);
    bool *flag = library != NULL ? dlsym(library, "opal_single_threaded") : NULL;
    dlerror();
    return flag;
}

static bool open_own_session(void) {
    if (own_state == NOT_OPENED && REAL(Session_init) != NULL) {
        MPI_Info info;
        REAL(Info_create)(&info);
        REAL(Info_set)(info, "thread_level", thread_level_names[probe.header->thread_level]);
        bool *single = find_single_threaded_flag(), before = single && *single;
        bool failed = REAL(Session_init)(info, MPI_ERRORS_RETURN, &own_session) != MPI_SUCCESS;
        if (single != NULL)
            *single = before;
        REAL(Info_free)(&info);
        own_state = failed ? UNUSABLE : OPEN;
    }
    return own_state == OPEN;
}

static int count_psets(MPI_Session session) {
    int count = 0;
    return LIBRARY(Session_get_num_psets, session, MPI_INFO_NULL, &count) == MPI_SUCCESS ? count
                                                                                         : 0;
}

static bool get_name(MPI_Session session, int index, char name[NAME_BYTES]) {
    return LIBRARY(Session_get_nth_pset, session, MPI_INFO_NULL, index, &(int){NAME_BYTES}, name) ==
           MPI_SUCCESS;
}

/* Intel MPI aborts on an unknown pset, whatever the session's handler. MPICH is trusted from the
 * version on which that is tested. Its descendants have numbers of their own, but Cray's also names
 * its base. */
static bool unknown_pset_is_only_an_error(void) {
    char version[VERSION_BYTES] = "";
    int major = 0;
    REAL(Get_library_version)(version, &(int){0});
    const char *base = strstr(version, "ANL base");
    sscanf(base != NULL ? base : version, base != NULL ? "ANL base %d" : "MPICH Version: %d",
           &major);
    return probe.vendor == VENDOR_OPEN_MPI || major >= 5;
}

/* A tool may list a name that the library does not know. */
static bool may_ask_about(const char *name) {
    char known[NAME_BYTES];
    if (!open_own_session())
        return false;
    for (int i = 0, count = count_psets(own_session); i < count; i++)
        if (get_name(own_session, i, known) && strcmp(known, name) == 0)
            return true;
    return unknown_pset_is_only_an_error();
}

static void describe_info(struct description *pset, const char *name) {
    MPI_Info info;
    if (THROUGH_TOOLS(Session_get_pset_info, own_session, name, &info) != MPI_SUCCESS ||
        info == MPI_INFO_NULL)
        return;
    char size[16] = "", *end, *text = info_as_json(info);
    REAL(Info_get_string)(info, "mpi_size", &(int){sizeof size}, size, &(int){0});
    REAL(Info_free)(&info);
    long number = strtol(size, &end, 10);
    pset->size = end != size && *end == '\0' && number >= 0 ? (int)number : -1;
    note_text(&pset->fields, "info", text);
    free(text);
}

/* Gives ranks in `world`, or NULL unless all members are in it. The caller frees them. */
static struct members *members_in(MPI_Group group, MPI_Group world) {
    struct members *members = translate_group(group, &world);
    for (int i = 0; members != NULL && i < members->count; i++) {
        if (members->ranks[i] == NO_PEER) {
            free(members);
            return NULL;
        }
    }
    return members;
}

static void describe_members(struct description *pset, const char *name) {
    /* On Open MPI, using a group that was made from any other pset can crash. */
    if (probe.vendor == VENDOR_OPEN_MPI && strcmp(name, "mpi://WORLD") != 0 &&
        strcmp(name, "mpi://SELF") != 0 && strcmp(name, "mpix://SHARED") != 0)
        return;
    MPI_Group world, group;
    if (LIBRARY(Group_from_session_pset, own_session, "mpi://WORLD", &world) != MPI_SUCCESS)
        return;
    if (THROUGH_TOOLS(Group_from_session_pset, own_session, name, &group) == MPI_SUCCESS) {
        struct members *members = members_in(group, world);
        note_members(&pset->fields, "members", members);
        pset->size = pset->size < 0 && members != NULL ? members->count : pset->size;
        free(members);
        REAL(Group_free)(&group);
    }
    REAL(Group_free)(&world);
}

static const struct description *describe(const char *name) {
    struct description *pset = map_get(&descriptions, hash_text(name));
    if (pset != NULL || (pset = calloc(1, sizeof *pset)) == NULL)
        return pset;
    pset->size = -1;
    if (may_ask_about(name)) {
        describe_info(pset, name);
        describe_members(pset, name);
    }
    if (pset->size >= 0)
        note_number(&pset->fields, "size", pset->size);
    note_text(&pset->fields, "name", name);
    note_raw(&pset->fields, "%s", "");
    map_put(&descriptions, hash_text(name), pset);
    return pset;
}

/* A session's list only grows, and a name keeps its index. */
static void report_new_psets(int number, MPI_Session session) {
    uint64_t key = (uint64_t)(number + 2);
    int index = (int)(intptr_t)map_get(&listed, key);
    if (index == ENDED)
        return;
    int before = mpiscope_set_internal(INTERNAL_THROUGH_TOOLS), count = count_psets(session);
    uint64_t seen = ticks();
    for (char name[NAME_BYTES]; index < count && get_name(session, index, name); index++) {
        mpiscope_set_internal(before);
        const struct description *pset = describe(name);
        if (pset == NULL || pset->fields.failed)
            break;
        struct note note = begin_note("pset");
        if (number != OWN_SESSION)
            note_number(&note, "session", number);
        note_number(&note, "first_seen_ticks", (int64_t)seen);
        note_raw(&note, "%s", pset->fields.text);
        send_note(&note, false);
        map_put(&listed, key, (void *)(intptr_t)(index + 1));
        RAISE(EVENT_PSET_APPEARED, number, index, pset->size);
        mpiscope_set_internal(INTERNAL_THROUGH_TOOLS);
    }
    mpiscope_set_internal(before);
}

void report_psets(void) {
    MPI_Session session;
    for (int number = -1; next_session(&number, &session);)
        report_new_psets(number, session);
    if (LOAD(sessions_made) == 0 && open_own_session())
        report_new_psets(OWN_SESSION, own_session);
}

void end_psets_of(int ended) {
    MPI_Session session;
    int number = ended - 1;
    if (next_session(&number, &session) && number == ended)
        report_new_psets(number, session);
    map_put(&listed, (uint64_t)(ended + 2), (void *)(intptr_t)ENDED);
}

/* A session that is left open fails the job. */
void end_psets(void) {
    if (own_state == OPEN)
        REAL(Session_finalize)(&own_session);
    own_state = NOT_OPENED;
    for (size_t i = 0; i < descriptions.capacity; i++) {
        struct description *pset = descriptions.entries[i].value;
        free(pset != NULL ? pset->fields.text : NULL);
        free(pset);
    }
    map_clear(&descriptions);
    map_clear(&listed);
}
