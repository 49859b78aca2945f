#include "recorder/comms.h"

#include <inttypes.h>
#include <stdlib.h>

#include "attach.h"
#include "mpit/own.h"
#include "recorder/bridges.h"
#include "recorder/channels.h"
#include "recorder/families.h"
#include "recorder/groups.h"
#include "recorder/lock.h"

enum { COMMS_IN_BLOCK = 128 };
enum { KEY_WORLD = 1, KEY_SELF, KEY_OF_PARENT, KEY_OF_GROUP, KEY_FOUND, KEY_SPAWNED };

bool tables_locked;
static struct map by_handle, times_seen;
static struct comm *world, *free_comms;
static uint32_t last_number;

void reset_comms(void) {
    by_handle = times_seen = (struct map){0};
    world = free_comms = NULL;
    last_number = 0;
}

/* How a communicator came to be. */
struct making {
    const char *made_by, *name;
    const struct comm *parent;
    const struct origin *origin;
    /* Another communicator of the same members that the ranks may be confusing this one with. */
    uint64_t rival_key;
    /* What its key lacks, if it crosses: "members", or "parent" for the parent's key too. */
    const char *key_lacks;
};

static bool read_group(MPI_Group group, struct comm *shape) {
    shape->members = shape->peers = members_of(group);
    if (shape->members == NULL)
        return false;
    REAL(Group_rank)(group, &shape->rank);
    shape->size = shape->peer_count = shape->members->count;
    return true;
}

static bool read_own_group(MPI_Comm handle, struct comm *shape) {
    MPI_Group group;
    if (REAL(Comm_group)(handle, &group) != MPI_SUCCESS)
        return false;
    bool read = read_group(group, shape);
    REAL(Group_free)(&group);
    return read;
}

static bool set_remote(struct comm *shape, const struct members *remote) {
    shape->inter = true;
    shape->remote = shape->peers = remote;
    shape->peer_count = remote != NULL ? remote->count : 0;
    return remote != NULL;
}

static bool read_shape(MPI_Comm handle, struct comm *shape) {
    MPI_Group group;
    int inter = 0;
    if (!read_own_group(handle, shape))
        return false;
    REAL(Comm_test_inter)(handle, &inter);
    if (!inter)
        return true;
    if (REAL(Comm_remote_group)(handle, &group) != MPI_SUCCESS)
        return false;
    const struct members *remote = members_of(group);
    REAL(Group_free)(&group);
    return set_remote(shape, remote);
}

static bool has_stranger(const struct members *members) {
    for (int i = 0; members != NULL && i < members->count; i++)
        if ((unsigned)members->ranks[i] >= (unsigned)probe.header->size)
            return true;
    return false;
}

/* The same from both sides of an inter-communicator. */
static uint64_t members_hash(const struct comm *comm) {
    return comm->members->hash + (comm->remote != NULL ? comm->remote->hash : 0);
}

/* How many times this was asked before with the same `kind`. */
static uint64_t count_up(uint64_t kind) {
    lock_tables();
    uintptr_t before = (uintptr_t)map_get(&times_seen, kind);
    map_put(&times_seen, kind, (void *)(before + 1));
    unlock_tables();
    return before;
}

static void note_comm(const struct comm *comm, const struct making *making) {
    struct note note = begin_note("comm");
    note_number(&note, "comm", comm->number);
    note_raw(&note, ",\"key\":%" PRIu64 ",\"rival\":%" PRIu64, comm->key, making->rival_key);
    note_number(&note, "parent", making->parent != NULL ? making->parent->number : 0);
    note_text(&note, "key_lacks", making->key_lacks);
    note_text(&note, "made_by", making->made_by);
    note_text(&note, "name", making->name);
    if (making->origin != NULL) {
        note_text(&note, "pset", making->origin->pset);
        note_number(&note, "session", making->origin->session);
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

static struct comm *add_comm(const MPI_Comm *handle, const struct comm *shape, uint64_t key,
                             const struct making *making) {
    lock_tables();
    struct comm *comm = allocate_comm();
    if (comm != NULL) {
        *comm = (struct comm){.number = ++last_number,
                              .key = key,
                              .key_is_sure = making->made_by != NULL,
                              .crosses = making->key_lacks != NULL,
                              .inter = shape->inter,
                              .rank = shape->rank,
                              .size = shape->size,
                              .peer_count = shape->peer_count,
                              .members = shape->members,
                              .remote = shape->remote,
                              .peers = shape->peers,
                              .indegree = -1,
                              .references = 1};
        comm->collectives = add_channel(comm, NO_PEER, NO_TAG);
        struct comm *stale = handle != NULL ? map_take(&by_handle, (uint64_t)*handle) : NULL;
        if (stale != NULL)
            release_comm(stale);
        if (handle != NULL)
            map_put(&by_handle, (uint64_t)*handle, comm);
    }
    unlock_tables();
    if (comm != NULL)
        note_comm(comm, making);
    if (comm != NULL && making->made_by != NULL)
        RAISE(EVENT_COMMUNICATOR_CREATED, comm->size, comm->rank, 0);
    return comm;
}

void each_comm(void (*visit)(uint64_t handle, const struct comm *, void *), void *context) {
    lock_tables();
    for (size_t i = 0; i < by_handle.capacity; i++)
        if (by_handle.entries[i].value != NULL)
            visit(by_handle.entries[i].key, by_handle.entries[i].value, context);
    unlock_tables();
}

void release_comm(struct comm *comm) {
    if (--comm->references > 0)
        return;
    free_channels(comm);
    comm->next_free = free_comms;
    free_comms = comm;
}

void add_world_comms(void) {
    struct comm shape = {0};
    if (read_shape(MPI_COMM_WORLD, &shape))
        STORE(world, add_comm(&(MPI_Comm){MPI_COMM_WORLD}, &shape, KEY_WORLD,
                              &(struct making){.made_by = "MPI_Init", .name = "MPI_COMM_WORLD"}));
    if (read_shape(MPI_COMM_SELF, &shape))
        add_comm(&(MPI_Comm){MPI_COMM_SELF}, &shape, hash_with(KEY_SELF, members_hash(&shape)),
                 &(struct making){.made_by = "MPI_Init", .name = "MPI_COMM_SELF"});
}

/* Nobody saw this one made, so its members are all that tells it from others. */
static RARE struct comm *adopt_comm(MPI_Comm handle) {
    static bool adopting;
    struct comm shape = {0};
    char name[256] = "";
    int length;
    if (!read_shape(handle, &shape))
        return NULL;
    REAL(Comm_get_name)(handle, name, &length);

    /* Two threads may meet the same communicator at once. */
    while (__atomic_exchange_n(&adopting, true, __ATOMIC_ACQUIRE))
        sched_yield();
    lock_tables();
    struct comm *comm = map_get(&by_handle, (uint64_t)handle);
    unlock_tables();
    if (comm == NULL) {
        uint64_t kind = hash_with(KEY_FOUND, members_hash(&shape)), before = count_up(kind);
        comm = add_comm(&handle, &shape, hash_with(kind, before),
                        &(struct making){.name = name[0] != '\0' ? name : NULL,
                                         .rival_key = before > 0 ? hash_with(kind, 0) : 0});
    }
    STORE(adopting, false);
    return comm;
}

struct comm *find_comm(MPI_Comm handle) {
    if (handle == MPI_COMM_WORLD)
        return LOAD(world);
    lock_tables();
    struct comm *comm = map_get(&by_handle, (uint64_t)handle);
    unlock_tables();
    if (LIKELY(comm != NULL))
        return comm;
    /* With sessions alone, Open MPI keeps attributes on MPI_COMM_SELF, but it has no group. */
    bool may_ask = probe.may_query && abi_is_comm(handle) && handle != MPI_COMM_SELF;
    return may_ask ? adopt_comm(handle) : NULL;
}

struct comm *comm_of_group(MPI_Group group) {
    struct comm shape = {0};
    if (!read_group(group, &shape))
        return NULL;
    uint64_t key = hash_with(KEY_FOUND, ~members_hash(&shape));
    return add_comm(NULL, &shape, key, &(struct making){.rival_key = key});
}

static const char *name_of_call(const struct call *call) {
    return functions[call->key & 0xffff].name;
}

static uint64_t key_of_group(const struct comm *shape, uint64_t tag, struct making *making) {
    uint64_t way = hash_with(KEY_OF_GROUP, tag), kind = hash_with(way, members_hash(shape));
    if (has_stranger(shape->members) || has_stranger(shape->remote))
        making->key_lacks = "members";
    return hash_with(making->key_lacks != NULL ? way : kind, count_up(kind));
}

uint64_t key_of_collective(const struct call *call) {
    uint64_t key = hash_with(call->comm->key, call->record->operation.ordinal);
    /* A key that the relay has yet to complete may be that of another communicator too. */
    return hash_with(key, count_up(hash_with(key, members_hash(call->comm))));
}

/* Every member of the parent makes its collectives in the same order, so the parent, the ordinal
 * and the members name the new communicator on all of them. */
void end_comm_of_parent(struct call *call, const MPI_Comm *made, const MPI_Request *request) {
    const struct comm *parent = call->comm;
    uint32_t ordinal = call->record->operation.ordinal;
    end_collective(call, SHAPE_BARRIER, NULL, NULL, NULL, request);
    if (!succeeded(call) || parent == NULL || !abi_is_comm(*made))
        return;
    /* MPI_Comm_idup's result may not be used yet, but it is shaped like its parent. */
    struct comm shape = request != NULL ? *parent : (struct comm){0};
    if (request == NULL && !read_shape(*made, &shape))
        return;
    bool connects = shape.inter && !parent->inter;
    struct making making = {.made_by = name_of_call(call), .parent = parent};
    uint64_t key = ordinal;
    if (!parent->key_is_sure || ordinal == 0 || connects)
        key = key_of_group(&shape, KEY_OF_PARENT, &making);
    else if (parent->crosses)
        making.key_lacks = "parent";
    else
        key = hash_with(hash_with(parent->key, ordinal), members_hash(&shape));
    add_bridge(*made, request != NULL ? (MPI_Comm)call->handle : *made,
               add_comm(made, &shape, key, &making));
}

void end_comm_of_group(struct call *call, const MPI_Comm *made, const MPI_Group *group,
                       uint64_t tag) {
    if (call->record->operation.op == OP_COLLECTIVE)
        end_collective(call, SHAPE_BARRIER, NULL, NULL, NULL, NULL);
    struct comm shape = {0};
    if (!succeeded(call) || !abi_is_comm(*made) || !read_shape(*made, &shape))
        return;
    struct making making = {.made_by = name_of_call(call),
                            .parent = call->comm,
                            .origin = group != NULL ? origin_of(*group) : NULL};
    uint64_t key = key_of_group(&shape, tag, &making);
    add_bridge(*made, *made, add_comm(made, &shape, key, &making));
}

void add_spawned_comm(const struct call *call, MPI_Comm handle, const struct members *remote) {
    struct comm shape = {0};
    if (remote == NULL || !read_own_group(handle, &shape))
        return;
    set_remote(&shape, remote);
    struct making making = {.made_by = call != NULL ? name_of_call(call) : "MPI_Comm_spawn",
                            .parent = call != NULL ? call->comm : NULL,
                            .key_lacks = "members"};
    add_bridge(handle, handle, add_comm(&handle, &shape, KEY_SPAWNED, &making));
}

void end_rename(struct call *call, const char *name) {
    if (!succeeded(call) || call->comm == NULL)
        return;
    struct note note = begin_note("comm_name");
    note_number(&note, "comm", call->comm->number);
    note_text(&note, "name", name);
    send_note(&note, false);
}

EXPORT void mpiscope_guard_comm(uint64_t handle) {
    struct comm *comm = find_comm((MPI_Comm)handle);
    if (comm != NULL)
        STORE(comm->guarded, true);
}

void begin_free_comm(struct call *call, const MPI_Comm *handle) {
    if (handle == NULL)
        return;
    call->handle = (uint64_t)*handle;
    lock_tables();
    struct comm *comm = map_get(&by_handle, call->handle);
    if (comm != NULL)
        comm->references++;
    unlock_tables();
    set_comm(call, comm);
    if (comm != NULL && comm->crosses)
        drop_bridge(*handle);
    if (comm != NULL && LOAD(comm->guarded))
        tell_agent("free", (int64_t)call->handle, NULL);
}

void end_free_comm(struct call *call) {
    if (call->comm == NULL)
        return;
    lock_tables();
    /* Another thread may have been given the same handle already. */
    if (succeeded(call) && map_get(&by_handle, call->handle) == call->comm)
        release_comm(map_take(&by_handle, call->handle));
    release_comm(call->comm);
    unlock_tables();
}

RARE void count_neighbors(MPI_Comm handle, int *indegree, int *outdegree) {
    int topology = MPI_UNDEFINED, rank, weighted;
    *indegree = *outdegree = 0;
    REAL(Topo_test)(handle, &topology);
    if (topology == MPI_CART) {
        REAL(Cartdim_get)(handle, indegree);
        *outdegree = *indegree *= 2;
    } else if (topology == MPI_GRAPH) {
        REAL(Comm_rank)(handle, &rank);
        REAL(Graph_neighbors_count)(handle, rank, indegree);
        *outdegree = *indegree;
    } else if (topology == MPI_DIST_GRAPH) {
        REAL(Dist_graph_neighbors_count)(handle, indegree, outdegree, &weighted);
    }
}
