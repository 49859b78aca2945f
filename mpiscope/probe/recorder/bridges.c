#include "recorder/bridges.h"

#include <stdlib.h>

#include "recorder/lock.h"

/* One group of a communicator. A thread that looks in it holds a reference, but not the lock. */
struct bridge {
    struct bridge *next;
    uint64_t number; /* falls along the list */
    MPI_Comm handle;
    MPI_Group group;
    const struct members *members;
    int references;
};

static struct bridge *bridges;
static uint64_t last_number;

void reset_bridges(void) {
    bridges = NULL;
}

static bool has_known_stranger(const struct members *members) {
    for (int i = 0; members != NULL && i < members->count; i++)
        if (members->ranks[i] >= probe.header->size)
            return true;
    return false;
}

static void keep_group(MPI_Comm handle, MPI_Comm twin, const struct members *members,
                       type_Comm_group *get_group) {
    struct bridge *bridge = has_known_stranger(members) ? malloc(sizeof *bridge) : NULL;
    MPI_Group group;
    if (bridge == NULL || get_group(twin, &group) != MPI_SUCCESS) {
        free(bridge);
        return;
    }
    lock_tables();
    *bridge = (struct bridge){bridges, ++last_number, handle, group, members, 1};
    bridges = bridge;
    unlock_tables();
}

void add_bridge(MPI_Comm handle, MPI_Comm twin, const struct comm *comm) {
    if (comm == NULL || !comm->crosses)
        return;
    keep_group(handle, twin, comm->members, REAL(Comm_group));
    keep_group(handle, twin, comm->remote, REAL(Comm_remote_group));
}

static void release(struct bridge *bridge) {
    if (__atomic_sub_fetch(&bridge->references, 1, __ATOMIC_ACQ_REL) > 0)
        return;
    REAL(Group_free)(&bridge->group);
    free(bridge);
}

/* Takes out a bridge of `handle`, or any with NULL. */
static struct bridge *take(const MPI_Comm *handle) {
    lock_tables();
    struct bridge **place = &bridges;
    while (*place != NULL && handle != NULL && (*place)->handle != *handle)
        place = &(*place)->next;
    struct bridge *taken = *place;
    if (taken != NULL)
        *place = taken->next;
    unlock_tables();
    return taken;
}

void drop_bridge(MPI_Comm handle) {
    for (struct bridge *taken; (taken = take(&handle)) != NULL;)
        release(taken);
}

void drop_bridges(void) {
    for (struct bridge *taken; (taken = take(NULL)) != NULL;)
        release(taken);
}

static struct bridge *hold_older_than(uint64_t number) {
    lock_tables();
    struct bridge *bridge = bridges;
    while (bridge != NULL && bridge->number >= number)
        bridge = bridge->next;
    if (bridge != NULL)
        __atomic_add_fetch(&bridge->references, 1, __ATOMIC_ACQ_REL);
    unlock_tables();
    return bridge;
}

void look_across_bridges(MPI_Group group, const int *ranks, struct members *members) {
    int unknown = 0;
    for (int i = 0; i < members->count; i++)
        unknown += members->ranks[i] == NO_PEER;
    int *there = unknown > 0 ? malloc((size_t)members->count * sizeof *there) : NULL;
    struct bridge *bridge;
    uint64_t number = UINT64_MAX;
    while (there != NULL && unknown > 0 && (bridge = hold_older_than(number)) != NULL) {
        int result =
            REAL(Group_translate_ranks)(group, members->count, ranks, bridge->group, there);
        for (int i = 0; result == MPI_SUCCESS && i < members->count; i++) {
            if (members->ranks[i] == NO_PEER && there[i] >= 0) {
                members->ranks[i] = bridge->members->ranks[there[i]];
                unknown -= members->ranks[i] != NO_PEER;
            }
        }
        number = bridge->number;
        release(bridge);
    }
    free(there);
}
