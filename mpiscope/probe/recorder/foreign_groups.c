/* A foreign process is one of another MPI_COMM_WORLD. MPI can say who it is only by its rank in
 * some group, so the groups of the live communicators that have such members are kept. */
#include <stdlib.h>

#include "recorder/groups.h"
#include "recorder/lock.h"

/* One group of a communicator. A thread that looks in it holds a reference, but not the lock. */
struct kept_group {
    struct kept_group *next;
    uint64_t number; /* the list has the highest first */
    MPI_Comm handle;
    MPI_Group group;
    const struct members *members;
    int references;
};

static struct kept_group *all_kept;
static uint64_t last_number;

void reset_foreign_groups(void) {
    all_kept = NULL;
}

static bool has_numbered_foreign_member(const struct members *members) {
    for (int i = 0; members != NULL && i < members->count; i++)
        if (members->ranks[i] >= probe.header->size)
            return true;
    return false;
}

static void keep_group(MPI_Comm handle, MPI_Comm usable, const struct members *members,
                       type_Comm_group *get_group) {
    struct kept_group *kept = has_numbered_foreign_member(members) ? malloc(sizeof *kept) : NULL;
    MPI_Group group;
    if (kept == NULL || get_group(usable, &group) != MPI_SUCCESS) {
        free(kept);
        return;
    }
    lock_tables();
    *kept = (struct kept_group){all_kept, ++last_number, handle, group, members, 1};
    all_kept = kept;
    unlock_tables();
}

void keep_foreign_groups(MPI_Comm handle, MPI_Comm usable, const struct comm *comm) {
    if (comm == NULL || !comm->spans_worlds)
        return;
    keep_group(handle, usable, comm->members, REAL(Comm_group));
    keep_group(handle, usable, comm->remote, REAL(Comm_remote_group));
}

static void release(struct kept_group *kept) {
    if (__atomic_sub_fetch(&kept->references, 1, __ATOMIC_ACQ_REL) > 0)
        return;
    REAL(Group_free)(&kept->group);
    free(kept);
}

void drop_foreign_groups(const MPI_Comm *handle) {
    for (;;) {
        lock_tables();
        struct kept_group **place = &all_kept;
        while (*place != NULL && handle != NULL && (*place)->handle != *handle)
            place = &(*place)->next;
        struct kept_group *taken = *place;
        if (taken != NULL)
            *place = taken->next;
        unlock_tables();
        if (taken == NULL)
            return;
        release(taken);
    }
}

static struct kept_group *hold_older_than(uint64_t number) {
    lock_tables();
    struct kept_group *kept = all_kept;
    while (kept != NULL && kept->number >= number)
        kept = kept->next;
    if (kept != NULL)
        __atomic_add_fetch(&kept->references, 1, __ATOMIC_ACQ_REL);
    unlock_tables();
    return kept;
}

void look_up_foreign_members(MPI_Group group, struct members *members) {
    int unknown = 0;
    for (int i = 0; i < members->count; i++)
        unknown += members->ranks[i] == NO_PEER;
    int *there = unknown > 0 ? malloc(2 * (size_t)members->count * sizeof *there) : NULL;
    int *ranks = there != NULL ? there + members->count : NULL;
    for (int i = 0; ranks != NULL && i < members->count; i++)
        ranks[i] = i;
    struct kept_group *kept;
    uint64_t number = UINT64_MAX;
    while (there != NULL && unknown > 0 && (kept = hold_older_than(number)) != NULL) {
        int result = REAL(Group_translate_ranks)(group, members->count, ranks, kept->group, there);
        for (int i = 0; result == MPI_SUCCESS && i < members->count; i++) {
            if (members->ranks[i] == NO_PEER && there[i] >= 0) {
                members->ranks[i] = kept->members->ranks[there[i]];
                unknown -= members->ranks[i] != NO_PEER;
            }
        }
        number = kept->number;
        release(kept);
    }
    free(there);
}
