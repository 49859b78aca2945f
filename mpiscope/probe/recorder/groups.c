#include "recorder/groups.h"

#include <stdlib.h>

#include "base/regular_ranks.h"
#include "recorder/lock.h"
#include "recorder/sessions.h"

/* Members and origins are few and are shared, so they are never freed. */
static struct map all_members, all_origins, origin_by_group;

void reset_groups(void) {
    map_clear(&origin_by_group);
}

static void *share(struct map *all, uint64_t hash, void *made) {
    lock_tables();
    void *known = map_get(all, hash);
    if (known == NULL)
        map_put(all, hash, made);
    unlock_tables();
    if (known == NULL)
        return made;
    free(made);
    return known;
}

static const struct members *share_members(struct members *members) {
    members->hash = 0;
    for (int i = 0; i < members->count; i++)
        members->hash = hash_with(members->hash, (uint64_t)members->ranks[i]);
    return share(&all_members, members->hash, members);
}

const struct members *consecutive_members(int first, int count) {
    struct members *members = malloc(sizeof *members + (size_t)count * sizeof(int));
    if (members == NULL)
        return NULL;
    members->count = count;
    for (int i = 0; i < count; i++)
        members->ranks[i] = first + i;
    return share_members(members);
}

struct translation {
    MPI_Group group, job;
    const int *own_ranks;
};

static void search_members(void *context, int first, int count, const int *candidates, int *found) {
    const struct translation *groups = context;
    MPI_Group among = groups->job;
    for (int i = 0; i < count; i++)
        found[i] = NO_PEER;
    if (candidates != NULL && REAL(Group_incl)(groups->job, count, candidates, &among))
        return;
    REAL(Group_translate_ranks)(groups->group, count, groups->own_ranks + first, among, found);
    if (candidates != NULL)
        REAL(Group_free)(&among);
}

struct members *translate_group(MPI_Group group, const MPI_Group *job) {
    int count = 0, job_size = 0;
    if (REAL(Group_size)(group, &count) != MPI_SUCCESS)
        return NULL;
    struct members *members = malloc(sizeof *members + (size_t)count * sizeof(int));
    int *ranks = malloc(((size_t)count + 1) * sizeof *ranks);
    if (members == NULL || ranks == NULL) {
        free(members);
        free(ranks);
        return NULL;
    }
    members->count = count;
    for (int i = 0; i < count; i++) {
        ranks[i] = i;
        members->ranks[i] = NO_PEER;
    }
    if (job != NULL && REAL(Group_size)(*job, &job_size) == MPI_SUCCESS) {
        struct translation groups = {group, *job, ranks};
        /* Elsewhere one search is linear, and so is making a group of a few guesses. */
        if (probe.vendor == VENDOR_OPEN_MPI)
            find_regular_ranks(members->ranks, count, job_size, search_members, &groups);
        else
            search_members(&groups, 0, count, NULL, members->ranks);
    }
    for (int i = 0; i < count; i++)
        if (members->ranks[i] < 0)
            members->ranks[i] = NO_PEER;
    free(ranks);
    return members;
}

const struct members *members_of(MPI_Group group) {
    MPI_Group job;
    bool has_job = open_job_group(&job);
    struct members *members = translate_group(group, has_job ? &job : NULL);
    if (has_job)
        REAL(Group_free)(&job);
    if (members == NULL)
        return NULL;
    look_up_foreign_members(group, members);
    return share_members(members);
}

/* As runs of [first, count, step], since most groups of a large job are regular. */
void note_members(struct note *note, const char *name, const struct members *members) {
    if (members == NULL)
        return;
    note_raw(note, ",\"%s\":[", name);
    const int *ranks = members->ranks;
    for (int first = 0, end; first < members->count; first = end) {
        int step = first + 1 < members->count ? ranks[first + 1] - ranks[first] : 0;
        for (end = first + 1; end < members->count && ranks[end] - ranks[end - 1] == step;)
            end++;
        note_raw(note, "%s[%d,%d,%d]", first > 0 ? "," : "", ranks[first], end - first, step);
    }
    note_raw(note, "]");
}

const struct origin *origin_of(MPI_Group group) {
    lock_tables();
    const struct origin *origin = map_get(&origin_by_group, (uint64_t)group);
    unlock_tables();
    return origin;
}

static void set_origin(MPI_Group group, const struct origin *origin) {
    lock_tables();
    if (origin != NULL)
        map_put(&origin_by_group, (uint64_t)group, (void *)origin);
    else
        map_take(&origin_by_group, (uint64_t)group);
    unlock_tables();
}

void end_group_of_pset(struct call *call, MPI_Session session, const char *pset,
                       const MPI_Group *made) {
    struct origin *origin = succeeded(call) ? malloc(sizeof *origin + strlen(pset) + 1) : NULL;
    if (origin == NULL)
        return;
    origin->session = session_number(session);
    strcpy(origin->pset, pset);
    uint64_t hash = hash_with(hash_text(pset), (uint64_t)origin->session);
    set_origin(*made, share(&all_origins, hash, origin));
}

void end_subgroup(struct call *call, MPI_Group parent, const MPI_Group *made) {
    if (succeeded(call))
        set_origin(*made, origin_of(parent));
}

void forget_group(const MPI_Group *group) {
    if (group != NULL)
        set_origin(*group, NULL);
}
