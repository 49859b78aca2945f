#include "recorder/comms.h"

#include <inttypes.h>
#include <stdlib.h>

#include "mpit/recorder_items.h"
#include "recorder/channels.h"
#include "recorder/groups.h"
#include "recorder/lock.h"

enum { COMMS_IN_BLOCK = 128 };
enum { KEY_WORLD = 1, KEY_SELF, KEY_OF_PARENT, KEY_OF_GROUP, KEY_FOUND, KEY_SPAWNED };

struct map comms_by_handle;
static struct map times_seen;
static struct comm *world, *free_comms, *last_found;
static uint32_t last_number;

void reset_comms(void) {
    comms_by_handle = times_seen = (struct map){0};
    world = free_comms = last_found = NULL;
    last_number = 0;
}

/* How a communicator was made, for its note. */
struct creation {
    const char *made_by, *name;
    const struct comm *parent;
    const struct origin *origin;
    /* The key of another communicator of the same members, which ranks may mistake for this one. */
    uint64_t lookalike_key;
    /* What its key lacks if it spans worlds: "members", or "parent" for the parent's key too. */
    const char *key_lacks;
};

static bool read_group(MPI_Group group, struct comm *groups) {
    groups->members = groups->peers = members_of(group);
    if (groups->members == NULL)
        return false;
    REAL(Group_rank)(group, &groups->rank);
    groups->size = groups->peer_count = groups->members->count;
    return true;
}

static bool read_own_group(MPI_Comm handle, struct comm *groups) {
    MPI_Group group;
    if (REAL(Comm_group)(handle, &group) != MPI_SUCCESS)
        return false;
    bool read = read_group(group, groups);
    REAL(Group_free)(&group);
    return read;
}

static bool set_remote(struct comm *groups, const struct members *remote) {
    groups->inter = true;
    groups->remote = groups->peers = remote;
    groups->peer_count = remote != NULL ? remote->count : 0;
    return remote != NULL;
}

static bool read_groups(MPI_Comm handle, struct comm *groups) {
    MPI_Group group;
    int inter = 0;
    if (!read_own_group(handle, groups))
        return false;
    REAL(Comm_test_inter)(handle, &inter);
    if (!inter)
        return true;
    if (REAL(Comm_remote_group)(handle, &group) != MPI_SUCCESS)
        return false;
    const struct members *remote = members_of(group);
    REAL(Group_free)(&group);
    return set_remote(groups, remote);
}

static bool has_foreign_member(const struct members *members) {
    for (int i = 0; members != NULL && i < members->count; i++)
        if ((unsigned)members->ranks[i] >= (unsigned)probe.header->size)
            return true;
    return false;
}

/* The same from both sides of an inter-communicator. */
static uint64_t members_hash(const struct comm *comm) {
    return comm->members->hash + (comm->remote != NULL ? comm->remote->hash : 0);
}

/* Returns 0, 1, 2 and so on for each `kind`. */
static uint64_t next_occurrence(uint64_t kind) {
    lock_tables();
    uintptr_t before = (uintptr_t)map_get(&times_seen, kind);
    map_put(&times_seen, kind, (void *)(before + 1));
    unlock_tables();
    return before;
}

static void note_comm(const struct comm *comm, const struct creation *creation) {
    struct note note = begin_note("comm");
    note_number(&note, "comm", comm->number);
    note_raw(&note, ",\"key\":%" PRIu64 ",\"rival\":%" PRIu64, comm->key, creation->lookalike_key);
    note_number(&note, "parent", creation->parent != NULL ? creation->parent->number : 0);
    note_text(&note, "key_lacks", creation->key_lacks);
    note_text(&note, "made_by", creation->made_by);
    note_text(&note, "name", creation->name);
    if (creation->origin != NULL) {
        note_text(&note, "pset", creation->origin->pset);
        note_number(&note, "session", creation->origin->session);
    }
    note_members(&note, "members", comm->members);
    note_members(&note, "remote", comm->remote);
    send_note(&note, false);
}

/* A comm's memory is reused but never freed, so a call that races with MPI_Comm_free is safe. It
 * comes in blocks: among the library's own large objects, each would lie on a page of its own. */
static struct comm *allocate_comm(void) {
    struct comm *block = free_comms == NULL ? calloc(COMMS_IN_BLOCK, sizeof *block) : NULL;
    for (int i = COMMS_IN_BLOCK - 1; block != NULL && i >= 0; i--) {
        block[i].next_free = free_comms;
        free_comms = &block[i];
    }
    struct comm *comm = free_comms;
    if (comm != NULL)
        free_comms = comm->next_free;
    return comm;
}

/* The caller holds the lock. */
static void forget_handle(MPI_Comm handle) {
    struct comm *comm = map_take(&comms_by_handle, (uint64_t)handle);
    if (comm != NULL) {
        comm->has_handle = false;
        release_comm(comm);
    }
}

static struct comm *add_comm(const MPI_Comm *handle, const struct comm *groups, uint64_t key,
                             const struct creation *creation) {
    lock_tables();
    struct comm *comm = allocate_comm();
    if (comm != NULL) {
        *comm = (struct comm){.successor = comm,
                              .number = ++last_number,
                              .key = key,
                              .key_is_sure = creation->made_by != NULL,
                              .spans_worlds = creation->key_lacks != NULL,
                              .inter = groups->inter,
                              .rank = groups->rank,
                              .size = groups->size,
                              .peer_count = groups->peer_count,
                              .members = groups->members,
                              .remote = groups->remote,
                              .peers = groups->peers,
                              .indegree = -1,
                              .references = 1};
        comm->collectives = add_channel(comm, NO_PEER, NO_TAG);
        if (handle != NULL) {
            /* It may still lead to one that was freed where we did not see it. */
            forget_handle(*handle);
            comm->handle = *handle;
            comm->has_handle = map_put(&comms_by_handle, (uint64_t)*handle, comm);
        }
    }
    unlock_tables();
    if (comm != NULL)
        note_comm(comm, creation);
    if (comm != NULL && creation->made_by != NULL)
        RAISE(EVENT_COMMUNICATOR_CREATED, comm->size, comm->rank, 0);
    return comm;
}

void release_comm(struct comm *comm) {
    if (--comm->references > 0)
        return;
    retire_channels(comm);
    comm->next_free = free_comms;
    free_comms = comm;
}

void add_world_comms(void) {
    struct comm groups = {0};
    if (read_groups(MPI_COMM_WORLD, &groups))
        STORE(world, add_comm(&(MPI_Comm){MPI_COMM_WORLD}, &groups, KEY_WORLD,
                              &(struct creation){.made_by = "MPI_Init", .name = "MPI_COMM_WORLD"}));
    if (read_groups(MPI_COMM_SELF, &groups))
        add_comm(&(MPI_Comm){MPI_COMM_SELF}, &groups, hash_with(KEY_SELF, members_hash(&groups)),
                 &(struct creation){.made_by = "MPI_Init", .name = "MPI_COMM_SELF"});
}

/* Adds a communicator that the probe did not see made. Only its members can identify it. */
static RARE struct comm *adopt_comm(MPI_Comm handle) {
    static bool adopting;
    struct comm groups = {0};
    char name[256] = "";
    int length;
    if (!read_groups(handle, &groups))
        return NULL;
    REAL(Comm_get_name)(handle, name, &length);

    /* Two threads may meet the same communicator at once. */
    while (__atomic_exchange_n(&adopting, true, __ATOMIC_ACQUIRE))
        sched_yield();
    lock_tables();
    struct comm *comm = map_get(&comms_by_handle, (uint64_t)handle);
    unlock_tables();
    if (comm == NULL) {
        uint64_t kind = hash_with(KEY_FOUND, members_hash(&groups)), before = next_occurrence(kind);
        comm = add_comm(&handle, &groups, hash_with(kind, before),
                        &(struct creation){.name = name[0] != '\0' ? name : NULL,
                                           .lookalike_key = before > 0 ? hash_with(kind, 0) : 0});
    }
    STORE(adopting, false);
    return comm;
}

/* Programs repeat themselves, so it is usually the one that followed the last one before. */
static inline struct comm *look_up(MPI_Comm handle) {
    struct comm *comm = last_found != NULL ? last_found->successor : NULL;
    if (UNLIKELY(comm == NULL || comm->handle != handle || !comm->has_handle)) {
        if ((comm = map_get(&comms_by_handle, (uint64_t)handle)) == NULL)
            return NULL;
        if (last_found != NULL)
            last_found->successor = comm;
    }
    return last_found = comm;
}

struct comm *find_comm(MPI_Comm handle) {
    if (LIKELY(handle == MPI_COMM_WORLD))
        return LOAD(world);
    lock_tables();
    struct comm *comm = look_up(handle);
    unlock_tables();
    if (LIKELY(comm != NULL))
        return comm;
    /* With sessions alone, Open MPI keeps attributes on MPI_COMM_SELF, but it has no group. */
    bool may_ask = probe.may_query && abi_is_comm(handle) && handle != MPI_COMM_SELF;
    return may_ask ? adopt_comm(handle) : NULL;
}

struct comm *comm_of_group(MPI_Group group) {
    struct comm groups = {0};
    if (!read_group(group, &groups))
        return NULL;
    uint64_t key = hash_with(KEY_FOUND, ~members_hash(&groups));
    return add_comm(NULL, &groups, key, &(struct creation){.lookalike_key = key});
}

static const char *name_of_call(const struct call *call) {
    return functions[call->key & 0xffff].name;
}

static uint64_t key_of_group(const struct comm *groups, uint64_t tag, struct creation *creation) {
    uint64_t way = hash_with(KEY_OF_GROUP, tag), kind = hash_with(way, members_hash(groups));
    if (has_foreign_member(groups->members) || has_foreign_member(groups->remote))
        creation->key_lacks = "members";
    return hash_with(creation->key_lacks != NULL ? way : kind, next_occurrence(kind));
}

uint64_t key_of_collective(const struct call *call) {
    uint64_t key = hash_with(call->comm->key, call->record->operation.ordinal);
    /* A key that the relay has yet to complete may be that of another communicator too. */
    return hash_with(key, next_occurrence(hash_with(key, members_hash(call->comm))));
}

/* Every member of the parent makes its collectives in the same order, so the parent, the ordinal
 * and the members name the new communicator on all of them. */
void end_comm_of_parent(struct call *call, const MPI_Comm *made, const MPI_Request *request) {
    const struct comm *parent = call->comm;
    uint32_t ordinal = call->record->operation.ordinal;
    if (!succeeded(call) || parent == NULL || !abi_is_comm(*made))
        return;
    /* MPI_Comm_idup's result may not be used yet, but it has its parent's groups. */
    struct comm groups = request != NULL ? *parent : (struct comm){0};
    if (request == NULL && !read_groups(*made, &groups))
        return;
    bool connects = groups.inter && !parent->inter;
    struct creation creation = {.made_by = name_of_call(call), .parent = parent};
    uint64_t key = ordinal;
    if (!parent->key_is_sure || ordinal == 0 || connects)
        key = key_of_group(&groups, KEY_OF_PARENT, &creation);
    else if (parent->spans_worlds)
        creation.key_lacks = "parent";
    else
        key = hash_with(hash_with(parent->key, ordinal), members_hash(&groups));
    keep_foreign_groups(*made, request != NULL ? (MPI_Comm)call->handle : *made,
                        add_comm(made, &groups, key, &creation));
}

void end_comm_of_group(struct call *call, const MPI_Comm *made, const MPI_Group *group,
                       uint64_t tag) {
    struct comm groups = {0};
    if (!succeeded(call) || !abi_is_comm(*made) || !read_groups(*made, &groups))
        return;
    struct creation creation = {.made_by = name_of_call(call),
                                .parent = call->comm,
                                .origin = group != NULL ? origin_of(*group) : NULL};
    uint64_t key = key_of_group(&groups, tag, &creation);
    keep_foreign_groups(*made, *made, add_comm(made, &groups, key, &creation));
}

void add_spawned_comm(const struct call *call, MPI_Comm handle, const struct members *remote) {
    struct comm groups = {0};
    if (remote == NULL || !read_own_group(handle, &groups))
        return;
    set_remote(&groups, remote);
    struct creation creation = {.made_by = call != NULL ? name_of_call(call) : "MPI_Comm_spawn",
                                .parent = call != NULL ? call->comm : NULL,
                                .key_lacks = "members"};
    keep_foreign_groups(handle, handle, add_comm(&handle, &groups, KEY_SPAWNED, &creation));
}

void end_rename(struct call *call, const char *name) {
    if (!succeeded(call) || call->comm == NULL)
        return;
    struct note note = begin_note("comm_name");
    note_number(&note, "comm", call->comm->number);
    note_text(&note, "name", name);
    send_note(&note, false);
}

MPI_Comm comm_with_key(const uint64_t *keys, int count) {
    MPI_Comm found = MPI_COMM_NULL;
    lock_tables();
    for (size_t i = 0; i < comms_by_handle.capacity; i++) {
        const struct comm *comm = comms_by_handle.entries[i].value;
        for (int k = 0; comm != NULL && k < count; k++)
            if (comm->key == keys[k])
                found = (MPI_Comm)comms_by_handle.entries[i].key;
    }
    unlock_tables();
    return found;
}

void begin_free_comm(struct call *call, const MPI_Comm *handle) {
    if (handle == NULL)
        return;
    call->handle = (uint64_t)*handle;
    lock_tables();
    struct comm *comm = map_get(&comms_by_handle, call->handle);
    if (comm != NULL)
        comm->references++;
    unlock_tables();
    set_comm(call, comm);
    if (comm != NULL && comm->spans_worlds)
        drop_foreign_groups(handle);
    if (comm != NULL && LOAD(comm->guarded))
        probe.executor->on_free(call->handle);
}

static void note_freed(const struct comm *comm) {
    struct note note = begin_note("comm_freed");
    note_number(&note, "comm", comm->number);
    send_note(&note, false);
}

void end_free_comm(struct call *call) {
    if (call->comm == NULL)
        return;
    if (succeeded(call))
        note_freed(call->comm);
    lock_tables();
    /* Another thread may have been given the same handle already. */
    if (succeeded(call) && map_get(&comms_by_handle, call->handle) == call->comm)
        forget_handle((MPI_Comm)call->handle);
    release_comm(call->comm);
    unlock_tables();
}
