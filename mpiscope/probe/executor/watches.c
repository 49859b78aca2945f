/* The performance variables that are being sampled. */
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

#include "executor/executor.h"
#include "recorder/families.h"
#include "recorder/groups.h"
#include "recorder/sessions.h"
#include "vendor_rules.h"

/* Of a longer array, only the first element and those that have ever been nonzero are reported. */
enum { DENSE_ELEMENTS = 64 };
/* An unchanged value is repeated, ever more rarely, to show that it is still being read. */
static const uint64_t SOONEST_REPEAT_NS = 900000000, LATEST_REPEAT_NS = 60000000000;

struct watch {
    struct watch *next;
    int number, index, count;
    size_t element_bytes;
    bool is_added, is_text;
    char *label;
    /* MPICH keeps the address of the handle that a variable is bound to. */
    union {
        MPI_Comm comm;
        MPI_Win window;
    } object;
    uint64_t bound_to;
    MPI_T_pvar_handle handle;
    /* The last reading, and room for the next. */
    char *values, *fresh;
    bool *is_reported;
    uint64_t read_ticks, sent_ticks, changed_ns, sent_ns;
};

static struct watch *watches;
static int watches_made;
static MPI_T_pvar_session session;
static bool has_session;

static void note_sample(struct note *note, const struct watch *watch, uint64_t at) {
    note_item(note, "[%d,%" PRIu64 ",[", watch->number, at);
    for (int i = 0; i < watch->count; i++)
        if (watch->is_reported[i])
            note_item(note, "%d", i);
    note_raw(note, "],\"");
    for (int i = 0; i < watch->count; i++)
        if (watch->is_reported[i])
            note_hex(note, watch->values + (size_t)i * watch->element_bytes, watch->element_bytes);
    note_raw(note, "\"]");
}

static void keep_fresh_values(struct watch *watch) {
    memcpy(watch->values, watch->fresh, (size_t)watch->count * watch->element_bytes);
    for (size_t i = 0; i < (size_t)watch->count * watch->element_bytes; i++)
        watch->is_reported[i / watch->element_bytes] |=
            i == 0 || watch->count <= DENSE_ELEMENTS || watch->values[i] != 0;
}

static struct result sample(struct note *note, struct watch *watch, bool last) {
    uint64_t at = ticks(), now_ns = monotonic_ns(), repeat_ns = (now_ns - watch->changed_ns) / 8;
    struct result result =
        watch->is_text ? DONE : TRY(pvar_read, session, watch->handle, watch->fresh);
    if (watch->is_text || result.problem != NULL)
        return result;
    repeat_ns = repeat_ns < SOONEST_REPEAT_NS  ? SOONEST_REPEAT_NS
                : repeat_ns > LATEST_REPEAT_NS ? LATEST_REPEAT_NS
                                               : repeat_ns;
    bool changed = watch->read_ticks == 0 ||
                   memcmp(watch->values, watch->fresh, (size_t)watch->count * watch->element_bytes);
    if (changed) {
        /* Without this, a rate would be spread over all the time without a change. */
        if (watch->read_ticks != watch->sent_ticks)
            note_sample(note, watch, watch->read_ticks);
        keep_fresh_values(watch);
        watch->changed_ns = now_ns;
    }
    if (changed || last || now_ns - watch->sent_ns >= repeat_ns) {
        note_sample(note, watch, at);
        watch->sent_ticks = at;
        watch->sent_ns = now_ns;
    }
    watch->read_ticks = at;
    return DONE;
}

static struct note begin_samples(void) {
    struct note note = begin_note("pvar_values");
    begin_list(&note, "samples");
    return note;
}

static void send_samples(struct note *note, bool lossy) {
    if (note->failed || note->text[note->length - 1] == '[') {
        free(note->text);
        return;
    }
    note_raw(note, "]");
    send_note(note, lossy);
}

static void free_watch(struct watch *watch) {
    if (watch->handle != NULL)
        mpiscope_T_pvar_handle_free(session, &watch->handle);
    free(watch->label);
    free(watch->values);
    free(watch->fresh);
    free(watch->is_reported);
    free(watch);
}

static void end_watch(struct watch **place, struct result why) {
    struct watch *watch = *place;
    struct note samples = begin_samples();
    struct result last = sample(&samples, watch, true);
    send_samples(&samples, false);
    struct note note = begin_note("watch_end");
    note_number(&note, "watch", watch->number);
    note_number(&note, "ticks", (int64_t)ticks());
    note_result(&note, why.problem != NULL ? why : last);
    send_note(&note, false);
    *place = watch->next;
    free_watch(watch);
}

static struct result allocate(struct watch *watch, const struct entry *pvar) {
    struct result result = has_session ? DONE : TRY(pvar_session_create, &session);
    if (!(has_session = result.problem == NULL))
        return result;
    void *object = pvar->binding != T_BIND_NO_OBJECT ? &watch->object : NULL;
    MPI_T_pvar_handle handle;
    result = TRY(pvar_handle_alloc, session, watch->index, object, &handle, &watch->count);
    if (result.problem != NULL)
        return result;
    watch->handle = handle;
    watch->values = calloc((size_t)watch->count + 1, watch->element_bytes);
    watch->fresh = calloc((size_t)watch->count + 1, watch->element_bytes);
    watch->is_reported = calloc((size_t)watch->count + 1, sizeof *watch->is_reported);
    if (watch->values == NULL || watch->fresh == NULL || watch->is_reported == NULL)
        return result_of("pvar_handle_alloc", T_ERR_MEMORY);
    return pvar->is_continuous || pvar->is_text ? DONE : TRY(pvar_start, session, handle);
}

/* Finds the communicator, or its only window. Freeing either will call end_watches_on first. */
static struct result bind(struct watch *watch, int binding, struct target target,
                          struct comm **comm) {
    MPI_Comm handle = strcmp(target.label, "MPI_COMM_SELF") == 0 ? MPI_COMM_SELF : MPI_COMM_WORLD;
    bool is_predefined = handle == MPI_COMM_SELF || strcmp(target.label, "MPI_COMM_WORLD") == 0;
    if (is_predefined && !world_is_up)
        return (struct result){"no_world"};
    if (!is_predefined)
        handle = comm_with_key(target.keys, target.key_count);
    if ((*comm = find_comm(handle)) == NULL)
        return (struct result){"no_comm"};
    STORE((*comm)->guarded, true);
    watch->bound_to = (uint64_t)(watch->object.comm = handle);
    if (binding != T_BIND_MPI_WIN)
        return DONE;
    int windows = windows_on(*comm, &watch->bound_to);
    watch->object.window = (MPI_Win)watch->bound_to;
    return windows == 1 ? DONE : (struct result){"windows", windows};
}

static bool is_watched_already(int index, const char *label) {
    for (const struct watch *each = watches; each != NULL; each = each->next)
        if (each->index == index && strcmp(each->label, label) == 0)
            return true;
    return false;
}

static struct result start(struct watch *watch, const struct entry *pvar, const struct comm *comm) {
    uint64_t began = ticks();
    struct note samples = begin_samples();
    struct result result = allocate(watch, pvar);
    if (result.problem != NULL || (result = sample(&samples, watch, false)).problem != NULL) {
        free(samples.text);
        return result;
    }
    struct note note = begin_note("watch");
    note_number(&note, "watch", watch->number);
    note_number(&note, "index", watch->index);
    note_number(&note, "ticks", (int64_t)began);
    note_text(&note, "label", comm != NULL ? watch->label : NULL);
    note_members(&note, "peers", comm != NULL ? comm->peers : NULL);
    send_note(&note, false);
    send_samples(&samples, false);
    return DONE;
}

struct result watch_pvar(int index, struct target target, bool check_only) {
    const struct entry *pvar = entry_at(KIND_PVAR, index);
    if (pvar == NULL || pvar->element_bytes == 0)
        return result_of("pvar_handle_alloc", T_ERR_INVALID_INDEX);
    struct watch *watch = calloc(1, sizeof *watch);
    if (watch == NULL || (watch->label = strdup(target.label)) == NULL) {
        free(watch);
        return result_of("pvar_handle_alloc", T_ERR_MEMORY);
    }
    watch->number = ++watches_made;
    watch->index = index;
    watch->element_bytes = (size_t)pvar->element_bytes;
    watch->is_added = pvar->is_added;
    watch->is_text = pvar->is_text;
    struct comm *comm = NULL;
    struct result result =
        pvar->binding != T_BIND_NO_OBJECT ? bind(watch, pvar->binding, target, &comm) : DONE;
    if (result.problem != NULL || check_only || is_watched_already(index, target.label) ||
        (result = start(watch, pvar, comm)).problem != NULL) {
        free_watch(watch);
        return result;
    }
    struct watch **last = &watches;
    while (*last != NULL)
        last = &(*last)->next;
    *last = watch;
    return DONE;
}

static bool is_safe(const struct entry *pvar) {
    for (const struct safe_pvars *each = safe_pvars; each->pattern != NULL; each++)
        if (each->vendor == probe.vendor && fnmatch(each->pattern, pvar->name, 0) == 0 &&
            (each->may_be_bound || pvar->binding == T_BIND_NO_OBJECT))
            return true;
    return pvar->is_added;
}

void watch_safe_pvars(void) {
    for (int index = 0; index < entry_count(KIND_PVAR); index++) {
        struct entry *pvar = entry_at(KIND_PVAR, index);
        bool on_world = pvar != NULL && pvar->binding == T_BIND_MPI_COMM;
        /* A program that uses sessions may yet call MPI_Init. */
        if (pvar == NULL || pvar->was_offered || (on_world && !world_is_up))
            continue;
        pvar->was_offered = true;
        if (!pvar->is_text && (on_world || pvar->binding == T_BIND_NO_OBJECT) && is_safe(pvar))
            watch_pvar(index, (struct target){on_world ? "MPI_COMM_WORLD" : ""}, false);
    }
}

void unwatch_pvar(int number) {
    struct watch **place = &watches;
    while (*place != NULL && (*place)->number != number)
        place = &(*place)->next;
    if (*place != NULL)
        end_watch(place, DONE);
}

void end_watches_on(uint64_t handle) {
    for (struct watch **place = &watches; *place != NULL;) {
        if ((*place)->label[0] != '\0' && (*place)->bound_to == handle)
            end_watch(place, (struct result){"freed"});
        else
            place = &(*place)->next;
    }
}

void end_watches(void) {
    while (watches != NULL)
        end_watch(&watches, DONE);
    if (has_session)
        mpiscope_T_pvar_session_free(&session);
    has_session = false;
}

bool watches_library(void) {
    const struct watch *watch = watches;
    while (watch != NULL && watch->is_added)
        watch = watch->next;
    return watch != NULL;
}

void sample_pvars(bool added) {
    struct note note = begin_samples();
    for (struct watch **place = &watches; *place != NULL;) {
        struct result result = (*place)->is_added == added ? sample(&note, *place, false) : DONE;
        if (result.problem != NULL)
            end_watch(place, result);
        else
            place = &(*place)->next;
    }
    send_samples(&note, true);
}
