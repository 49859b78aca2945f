/* How far this rank is in its collectives, for cvars that all ranks must write at one point. */
#include "process/segment.h"
#include "recorder/channels.h"
#include "recorder/lock.h"

/* Those that are posted and not complete, and those that a thread is in. */
EXPORT int mpiscope_open_collectives(void) {
    int count = 0;
    const struct pending *pending = segment_at(SEGMENT_PENDING_OFFSET);
    for (uint32_t i = 0; i < LOAD(probe.header->pending_used); i++)
        count += LOAD(pending[i].operation.op) == OP_COLLECTIVE;
    const struct thread_area *area;
    for (uint32_t i = 0; (area = area_at(i)) != NULL; i++)
        count += LOAD(area->depth) > 0 && LOAD(area->current.operation.op) == OP_COLLECTIVE;
    return count;
}

struct comm_state {
    uint64_t key, collectives;
    int ranks_in_job, key_is_sure;
};

static int in_job(const struct members *members) {
    int count = 0;
    for (int i = 0; members != NULL && i < members->count; i++)
        count += members->ranks[i] != NO_PEER;
    return count;
}

/* Describes the live communicators, and returns how many there are. */
EXPORT int mpiscope_comm_states(struct comm_state *states, int capacity) {
    int count = 0;
    lock_tables();
    for (size_t i = 0; i < comms_by_handle.capacity; i++) {
        const struct comm *comm = comms_by_handle.entries[i].value;
        if (comm == NULL || count++ >= capacity)
            continue;
        states[count - 1] = (struct comm_state){
            .key = comm->key,
            .collectives = comm->collectives != NULL ? comm->collectives->counts->sent : UINT64_MAX,
            .ranks_in_job = in_job(comm->members) + in_job(comm->remote),
            .key_is_sure = comm->key_is_sure};
    }
    unlock_tables();
    return count;
}
