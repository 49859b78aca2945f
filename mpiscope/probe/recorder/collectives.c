/* A collective's bytes are those of this rank's own buffers. With MPI_IN_PLACE they are what they
 * would be with two buffers. Arguments are read only where the standard makes them significant. */
#include <stdlib.h>

#include "process/segment.h"
#include "recorder/checks/buffers.h"
#include "recorder/checks/uses.h"
#include "recorder/messages.h"

static void enter(struct call *call, MPI_Comm handle, const int *root) {
    use_comm(call, handle);
    call->use = NULL;
    call->handle = (uint64_t)handle;
    struct comm *comm = call->comm;
    struct operation *operation = &call->record->operation;
    operation->op = OP_COLLECTIVE;
    if (comm == NULL)
        return;
    if (root != NULL)
        operation->peer = comm->inter && *root == MPI_ROOT ? comm->members->ranks[comm->rank]
                                                           : job_rank(comm, *root);
    /* No lock: the standard lets only one thread at a time start a communicator's collectives. */
    if (comm->collectives != NULL) {
        operation->ordinal = ++comm->collectives->counts->sent;
        comm->collectives->counts->key = call->key;
    }
    if (UNLIKELY(LOAD(recorder_listeners[EVENT_COLLECTIVE_ENTERED]) != 0)) {
        raise_recorder_event(EVENT_COLLECTIVE_ENTERED, operation->ordinal, comm->size,
                             operation->peer);
        call->start = 0;
    }
}

void begin_collective(struct call *call, MPI_Comm handle, const int *root) {
    enter(call, handle, root);
    if (call->comm != NULL)
        count_collective(call, call->comm->collectives, call->record->operation.ordinal,
                         (struct blocks){0}, (struct blocks){0}, NULL);
}

static uint64_t block(const struct buffer *side, int index) {
    return bytes_of(count_at(side, index), type_at(side, index));
}

static uint64_t blocks(const struct buffer *side, int count) {
    if (side->counts == NULL)
        return bytes_of(side->count * count, side->type);
    uint64_t sum = 0;
    for (int i = 0; i < count; i++)
        sum += side->types != NULL ? block(side, i) : (uint64_t)count_at(side, i);
    return side->types != NULL ? sum : bytes_of((MPI_Count)sum, side->type);
}

/* The note lists the rank itself first, so that it is never empty. */
static RARE void learn_neighbors(struct comm *comm, MPI_Comm handle) {
    count_neighbors(handle, &comm->indegree, &comm->outdegree);
    int *ranks = list_neighbors(handle, comm->indegree, comm->outdegree);
    if (ranks == NULL)
        return;
    struct note note = begin_note("neighbors");
    note_number(&note, "comm", comm->number);
    note_raw(&note, ",\"ranks\":[%d", job_rank(comm, comm->rank));
    for (int i = 0; i < comm->indegree + comm->outdegree; i++)
        note_raw(&note, ",%d", job_rank(comm, ranks[i]));
    note_raw(&note, "]");
    send_note(&note, false);
    free(ranks);
}

static bool is_root_of(const struct comm *comm, const int *root) {
    return root != NULL && *root == (comm->inter ? MPI_ROOT : comm->rank);
}

static bool any_peer_sends_nothing(const struct comm *comm, const struct buffer *receive) {
    if (receive->counts == NULL)
        return block(receive, 0) == 0;
    for (int i = 0; i < comm->peer_count; i++)
        if ((comm->inter || i != comm->rank) && block(receive, i) == 0)
            return true;
    return false;
}

static bool has_empty_block(const struct comm *comm, enum shape shape, const struct buffer *receive,
                            const int *root) {
    switch (shape) {
    case SHAPE_BCAST:
    case SHAPE_SCATTER:
        return *root >= 0 && !is_root_of(comm, root) && block(receive, 0) == 0;
    case SHAPE_GATHER:
    case SHAPE_REDUCE:
        return is_root_of(comm, root) && any_peer_sends_nothing(comm, receive);
    case SHAPE_ALLGATHER:
    case SHAPE_ALLTOALL:
    case SHAPE_ALLREDUCE:
        return any_peer_sends_nothing(comm, receive);
    case SHAPE_REDUCE_SCATTER:
        return block(receive, comm->rank) == 0;
    default:
        return false;
    }
}

/* What goes to each other member, and what comes from each. */
static void find_blocks(const struct comm *comm, enum shape shape, const struct buffer *send,
                        const struct buffer *receive, const int *root, struct blocks *out,
                        struct blocks *in) {
    int me = comm->rank, peers = comm->peer_count;
    bool is_root = is_root_of(comm, root), has_block = root != NULL && *root >= 0;
    bool in_place = shape != SHAPE_BARRIER && send->buffer == MPI_IN_PLACE;
    struct blocks none = {0}, one_out = {send, 0, 1}, one_in = {receive, 0, 1};
    struct blocks all_out = {send, 0, peers}, all_in = {receive, 0, peers};
    *out = *in = none;
    switch (shape) {
    case SHAPE_BCAST:
        *out = is_root ? one_out : none;
        *in = has_block && !is_root ? one_in : none;
        break;
    case SHAPE_GATHER:
    case SHAPE_REDUCE:
        *out = has_block && !in_place ? one_out : none;
        *in = !is_root ? none : shape == SHAPE_GATHER ? all_in : one_in;
        break;
    case SHAPE_SCATTER:
        *out = is_root ? all_out : none;
        *in = has_block && receive->buffer != MPI_IN_PLACE ? one_in : none;
        break;
    case SHAPE_ALLGATHER:
        *out = in_place ? (struct blocks){receive, me, 1} : one_out;
        *in = all_in;
        break;
    case SHAPE_ALLTOALL:
        *out = in_place ? all_in : all_out;
        *in = all_in;
        break;
    case SHAPE_ALLREDUCE:
    case SHAPE_EXSCAN:
        *out = in_place ? one_in : one_out;
        *in = one_in;
        break;
    case SHAPE_REDUCE_SCATTER:
        *out = comm->inter ? none : in_place ? all_in : all_out;
        *in = comm->inter ? none : (struct blocks){receive, me, 1};
        break;
    default:
        break;
    }
}

/* The slow steps take the buffers by value, so that a wrapper need not put them in memory. */
static NOINLINE void describe_transfer(struct call *call, enum shape shape, struct buffer sent,
                                       struct buffer received, const int *root, const MPI_Op *op,
                                       uint64_t arguments) {
    const struct buffer *send = &sent, *receive = &received;
    struct operation *operation = &call->record->operation;
    if (has_empty_block(call->comm, shape, receive, root))
        operation->flags |= FLAG_EMPTY_BLOCK;
    struct blocks out, in;
    find_blocks(call->comm, shape, send, receive, root, &out, &in);
    bool is_whole =
        count_collective(call, call->comm->collectives, operation->ordinal, out, in, op);
    if (UNLIKELY(probe.checks_buffers)) {
        /* In place, the one buffer is checked as the one that receives. */
        out.of = out.of == send ? send : NULL;
        in.of = shape == SHAPE_EXSCAN && call->comm->rank == 0 ? NULL : in.of;
        check_blocks(call, out, in);
    } else if (is_whole) {
        call->use->arguments = arguments;
        call->use->flags = operation->flags;
        call->use->is_measured = false;
    }
}

/* Field by field, or the compiler would put it in memory on the quick way too. */
static inline struct buffer value_of(const struct buffer *side) {
    if (side == NULL)
        return (struct buffer){0};
    return (struct buffer){side->buffer, side->count,       side->type,
                           side->counts, side->count_bytes, side->types};
}

static inline uint64_t hash_blocks(const struct buffer *side, int count) {
    uint64_t hash = (uint64_t)side->count * UINT64_C(0xd6e8feb86659fd93) +
                    (uint64_t)side->type * UINT64_C(0xa0761d6478bd642f) +
                    (side->buffer == MPI_IN_PLACE);
    for (int i = 0; side->counts != NULL && i < count; i++)
        hash = spread(hash) + (uint64_t)count_at(side, i) +
               (side->types ? spread((uint64_t)side->types[i]) : 0);
    return hash;
}

/* Without a look at any datatype. Arrays are read only where they are significant. */
static inline uint64_t hash_arguments(const struct call *call, enum shape shape,
                                      const struct buffer *send, const struct buffer *receive,
                                      const int *root, const MPI_Op *op) {
    uint64_t hash = call->key * UINT64_C(0xe7037ed1a0b428db) +
                    (root != NULL ? (uint64_t)*root << 32 : 0) +
                    (op != NULL ? (uint64_t)*op * UINT64_C(0x8ebc6af09c88c6e3) : 0);
    if (shape == SHAPE_BARRIER || shape >= SHAPE_NEIGHBOR_ALLGATHER)
        return spread(hash + 1);
    const struct comm *comm = call->comm;
    int count = shape == SHAPE_REDUCE_SCATTER            ? comm->size
                : root == NULL || is_root_of(comm, root) ? comm->peer_count
                                                         : 0;
    uint64_t sent = hash_blocks(send, send->buffer != MPI_IN_PLACE ? count : 0);
    return hash + sent +
           (hash_blocks(receive, count) + (LOAD(type_epoch) << 40)) * UINT64_C(0x589965cc75374cc3);
}

/* All of it comes before the call, so that it shows while the rank waits, and if it dies there. */
void begin_transfer(struct call *call, MPI_Comm handle, enum shape shape, const struct buffer *send,
                    const struct buffer *receive, const int *root, const MPI_Op *op) {
    enter(call, handle, root);
    call->buffers = NULL;
    if (call->comm == NULL)
        return;
    uint64_t arguments = hash_arguments(call, shape, send, receive, root, op);
    call->is_repeated = count_repeated_collective(call, call->comm->collectives, arguments);
    if (LIKELY(call->is_repeated))
        call->record->operation.flags = (uint16_t)call->use->flags;
    else
        describe_transfer(call, shape, value_of(send), value_of(receive), root, op, arguments);
}

static NOINLINE void measure(struct call *call, enum shape shape, struct buffer out,
                             struct buffer in, const int *root) {
    const struct buffer *send = &out, *receive = &in;
    struct comm *comm = call->comm;
    uint64_t *sent = &call->record->sent_bytes, *received = &call->record->received_bytes;
    int me = comm->rank, peers = comm->peer_count;
    /* On an inter-communicator, no process in the root's group has a block of its own. */
    bool is_root = is_root_of(comm, root);
    bool has_block = root != NULL && *root >= 0;
    bool in_place = send->buffer == MPI_IN_PLACE;
    if (shape >= SHAPE_NEIGHBOR_ALLGATHER && comm->indegree < 0)
        learn_neighbors(comm, (MPI_Comm)call->handle);

    switch (shape) {
    case SHAPE_BARRIER:
        break;
    case SHAPE_BCAST:
        *(is_root ? sent : received) = is_root || has_block ? block(send, 0) : 0;
        break;
    case SHAPE_GATHER:
        *sent = !has_block ? 0 : is_root && in_place ? block(receive, me) : block(send, 0);
        *received = is_root ? blocks(receive, peers) : 0;
        break;
    case SHAPE_SCATTER:
        in_place = is_root && receive->buffer == MPI_IN_PLACE;
        *sent = is_root ? blocks(send, peers) : 0;
        *received = !has_block ? 0 : in_place ? block(send, me) : block(receive, 0);
        break;
    case SHAPE_ALLGATHER:
        *sent = in_place ? block(receive, me) : block(send, 0);
        *received = blocks(receive, peers);
        break;
    case SHAPE_ALLTOALL:
        *received = blocks(receive, peers);
        *sent = in_place ? *received : blocks(send, peers);
        break;
    case SHAPE_REDUCE:
        *sent = has_block ? block(send, 0) : 0;
        *received = is_root ? block(receive, 0) : 0;
        break;
    case SHAPE_ALLREDUCE:
    case SHAPE_EXSCAN:
        *sent = block(send, 0);
        *received = shape == SHAPE_EXSCAN && me == 0 ? 0 : *sent;
        break;
    case SHAPE_REDUCE_SCATTER:
        *sent = blocks(receive, comm->size);
        *received = block(receive, me);
        break;
    case SHAPE_NEIGHBOR_ALLGATHER:
        *sent = block(send, 0);
        *received = blocks(receive, comm->indegree);
        break;
    case SHAPE_NEIGHBOR_ALLTOALL:
        *sent = blocks(send, comm->outdegree);
        *received = blocks(receive, comm->indegree);
        break;
    }
}

static void keep_measures(struct use *use, const struct record *record) {
    if (use == NULL)
        return;
    use->sent_bytes = record->sent_bytes;
    use->received_bytes = record->received_bytes;
    use->is_measured = true;
}

void end_collective(struct call *call, enum shape shape, const struct buffer *send,
                    const struct buffer *receive, const int *root, const MPI_Request *request) {
    struct operation *operation = &call->record->operation;
    if (call->comm == NULL || (!succeeded(call) && call->record->error != MPI_ERR_TRUNCATE)) {
        /* Refused for its arguments, so it never took part. */
        if (operation->ordinal != 0) {
            take_back_ordinal(call->comm->collectives);
            take_back_use(call);
        }
        operation->op = OP_NONE;
        operation->ordinal = 0;
        return;
    }
    if (shape != SHAPE_BARRIER && succeeded(call)) {
        struct use *use = call->is_repeated && shape < SHAPE_NEIGHBOR_ALLGATHER ? call->use : NULL;
        if (LIKELY(use != NULL && use->is_measured)) {
            call->record->sent_bytes = use->sent_bytes;
            call->record->received_bytes = use->received_bytes;
        } else {
            measure(call, shape, value_of(send), value_of(receive), root);
            keep_measures(use, call->record);
        }
    }
    operation->flags |= request != NULL ? FLAG_POSTS : FLAG_POSTS | FLAG_COMPLETES;
    if (request != NULL && succeeded(call))
        track_request(call, request, false);
}
