#include "recorder/checks/uses.h"

#include <errno.h>
#include <inttypes.h>

#include "process/segment.h"
#include "recorder/lock.h"

enum { MAX_SIGNATURES = 1 << 15, MOST_SIZES_OF_A_SITE = 1024, FEW_USES_OF_A_SITE = 64 };
/* For the blocks of the v forms, over all ranks. */
enum { MOST_BLOCKS = 1 << 22 };
enum { NOTES_BYTES_FOR_SIGNATURES = SEGMENT_NOTES_BYTES / 8 * 3 };
enum { SOME_BYTES = -1 };

/* A collective as it was called. Without `sized`, it is only known whether its blocks are empty. */
struct collective {
    uint64_t key;
    int root;
    const MPI_Op *op;
    struct blocks out, in;
    bool sized;
};

/* By identity, by identity and channel, and by site. */
static struct map signatures, uses, sizes_of_site, uses_of_site;
static uint64_t noted_blocks;

void reset_uses(void) {
    signatures = uses = sizes_of_site = uses_of_site = (struct map){0};
    noted_blocks = 0;
}

static uint32_t gcd(uint32_t one, uint32_t other) {
    return other == 0 ? one : gcd(other, one % other);
}

NOINLINE void add_irregular_ordinal(struct channel *channel, struct use *use, uint32_t ordinal) {
    uint64_t count = use->span >> 32;
    uint32_t last = (uint32_t)use->span;
    /* Ordinals wrap around at twice this. */
    if (ordinal > INT32_MAX) {
        stop_uses(channel);
        return;
    }
    if (count > 0)
        use->stride = gcd(ordinal > last ? ordinal - last : last - ordinal, use->stride);
    if (count == 0 || ordinal < use->first)
        use->first = ordinal;
    STORE(use->span, (count + 1) << 32 | (ordinal > last ? ordinal : last));
}

static uintptr_t number_in(const struct map *map, uint64_t key) {
    return (uintptr_t)map_get(map, key);
}

static void count_in(struct map *map, uint64_t key) {
    map_put(map, key, (void *)(number_in(map, key) + 1));
}

static uint64_t place_of(const struct channel *channel, uint64_t identity) {
    const struct channel_counts *counts = channel->counts;
    uint64_t route = (uint64_t)(uint32_t)counts->peer << 32 | (uint32_t)counts->tag;
    return hash_with(hash_with(identity, counts->comm), route);
}

static bool may_define(void) {
    return signatures.count < MAX_SIGNATURES &&
           LOAD(probe.header->notes_head) - LOAD(probe.header->notes_tail) <
               NOTES_BYTES_FOR_SIGNATURES;
}

static struct note begin_signature(uint64_t key, int op) {
    struct note note = begin_note("signature");
    note_number(&note, "function", key & 0xffff);
    note_number(&note, "site", (int64_t)(key >> 32));
    note_number(&note, "op", op);
    note_raw(&note, ",\"ticks\":%" PRIu64, ticks());
    return note;
}

static void define(struct note *note, uint64_t identity) {
    int saved_errno = errno;
    note_number(note, "signature", (int64_t)signatures.count + 1);
    if (send_note(note, false))
        map_put(&signatures, identity, (void *)(signatures.count + 1));
    errno = saved_errno;
}

/* One line with a tag for each step must not use up the table. */
static RARE struct use *add_use(const struct channel *channel, uint64_t key, uint64_t identity) {
    uint32_t used = probe.header->uses_used, signature = (uint32_t)number_in(&signatures, identity);
    bool has_few = number_in(&uses_of_site, site_key(key)) < FEW_USES_OF_A_SITE;
    struct use *use = (struct use *)segment_at(SEGMENT_USES_OFFSET) + used;
    if (signature == 0 || used >= (has_few ? SEGMENT_MAX_USES : SEGMENT_MAX_USES / 4 * 3) ||
        !map_put(&uses, place_of(channel, identity), use)) {
        report_fault(PROBLEM_UNCOMPARED, key, 0, 0, 0);
        return NULL;
    }
    const struct channel_counts *counts = channel->counts;
    *use = (struct use){.identity = identity,
                        .successor = (uintptr_t)use,
                        .signature = signature,
                        .comm = counts->comm,
                        .peer = counts->peer,
                        .tag = counts->tag};
    count_in(&uses_of_site, site_key(key));
    STORE(probe.header->uses_used, used + 1);
    return use;
}

static struct use *follow(struct use *last, struct use *use) {
    if (last != NULL && use != NULL)
        last->successor = (uintptr_t)use;
    return use;
}

static RARE void define_message(int op, uint64_t key, uint64_t signature, uint64_t identity) {
    if (number_in(&signatures, identity) != 0 || !may_define())
        return;
    struct note note = begin_signature(key, op);
    note_raw(&note, ",\"%s\":{\"types\":[\"%s\"],\"bytes\":[%" PRIu32 "]",
             op == OP_SEND ? "send" : "receive", sequence_text(sequence_in(signature)),
             (uint32_t)signature);
    note_text(&note, "layout", layout_text(layout_in(signature)));
    note_raw(&note, "}");
    define(&note, identity);
}

NOINLINE struct use *find_message_use(struct channel *channel, int op, uint64_t key,
                                      uint64_t signature, uint64_t identity) {
    if (channel->stops_uses)
        return NULL;
    /* MPI_Sendrecv has both on one line, and maybe on one channel. */
    uint64_t directed = identity + (op == OP_RECEIVE ? UINT64_C(1) << 31 : 0);
    struct use *use = map_get(&uses, place_of(channel, directed));
    if (use == NULL) {
        define_message(op, key, signature, directed);
        if ((use = add_use(channel, key, directed)) != NULL)
            use->identity = identity;
    }
    return follow(channel->last_uses[op == OP_RECEIVE], use);
}

void count_truncated_receive(const struct thread *thread) {
    lock_tables();
    const struct request *receive = awaited_receive(thread);
    struct channel *channel = receive != NULL ? receive->channel : NULL;
    if (channel != NULL && channel->receives.first == receive && !receive->cancelling &&
        receive->comm->wildcards.first == NULL && !receive->comm->receives_uncertain &&
        !(receive->pending->operation.flags & FLAG_UNCERTAIN))
        count_message(channel, OP_RECEIVE, receive->signature_key, receive->signature,
                      channel->numbered + 1);
    unlock_tables();
}

static inline int block_count(struct blocks side) {
    return side.of == NULL ? 0 : side.of->counts != NULL ? side.count : 1;
}

static inline struct payload block_at(struct blocks side, int index) {
    return elements_of(count_at(side.of, side.first + index), type_at(side.of, side.first + index));
}

static inline unsigned layout_of(struct blocks side) {
    if (LIKELY(!probe.checks_buffers) || side.of == NULL || side.of->counts != NULL ||
        !is_predefined((uint64_t)side.of->type))
        return 0;
    return layout_at(side.of->buffer, block_at(side, 0).bytes * (uint64_t)side.count);
}

static inline uint64_t hash_side(uint64_t hash, struct blocks side, bool sized) {
    int count = sized || block_count(side) == 1 ? block_count(side) : 0;
    hash = spread(hash + (uint64_t)count + ((uint64_t)layout_of(side) << 32));
    for (int i = 0; i < count; i++) {
        struct payload block = block_at(side, i);
        hash = spread(hash + (block.signature >> 48 << 48) + (sized ? block.bytes : !block.bytes));
    }
    return hash;
}

static inline uint64_t identity_of(const struct collective *it) {
    uint64_t hash = spread(site_key(it->key) + ((uint64_t)it->sized << 16)) + (uint64_t)it->root;
    hash = spread(hash) + (it->op != NULL ? (uint64_t)*it->op : 0);
    return hash_side(hash_side(hash, it->out, it->sized), it->in, it->sized);
}

/* Arguments that the library is going to refuse say nothing about the other members. */
static bool is_valid(struct blocks side) {
    for (int i = 0; i < block_count(side); i++) {
        MPI_Count count = count_at(side.of, side.first + i);
        if (count < 0 || (count > 0 && !abi_is_datatype(type_at(side.of, side.first + i))))
            return false;
    }
    /* The array of counts is NULL. */
    return side.of != NULL && (side.of->counts != NULL || side.of->count_bytes == 0);
}

static void note_side(struct note *note, const char *name, struct blocks side, bool sized) {
    int count = block_count(side);
    if (!is_valid(side) || count == 0 || (count > 1 && !sized))
        return;
    note_raw(note, ",\"%s\":{\"types\":[", name);
    if (side.of->types == NULL) {
        bool is_used = false;
        for (int i = 0; i < count; i++)
            is_used |= block_at(side, i).bytes != 0;
        note_raw(note, "\"%s\"", sequence_text(is_used ? sequence_of(side.of->type) : 0));
    }
    for (int i = 0; side.of->types != NULL && i < count; i++)
        note_raw(note, "%s\"%s\"", i > 0 ? "," : "",
                 sequence_text(sequence_in(block_at(side, i).signature)));
    for (int i = 0; i < count; i++) {
        int64_t bytes = (int64_t)block_at(side, i).bytes;
        note_raw(note, "%s%" PRId64, i > 0 ? "," : "],\"bytes\":[",
                 sized || bytes == 0 ? bytes : SOME_BYTES);
    }
    note_raw(note, "]");
    note_text(note, "layout", layout_text(layout_of(side)));
    note_raw(note, "}");
}

/* False if there is no room. This asks MPI about datatypes, so it takes the lock only in between.
 */
static RARE bool define_collective(const struct collective *it, uint64_t identity) {
    uint64_t blocks = (uint64_t)block_count(it->out) + (uint64_t)block_count(it->in);
    blocks = it->sized && blocks > 2 ? blocks : 0;
    lock_tables();
    bool is_defined = number_in(&signatures, identity) != 0;
    bool fits =
        may_define() &&
        (!it->sized || number_in(&sizes_of_site, site_key(it->key)) < MOST_SIZES_OF_A_SITE) &&
        (noted_blocks + blocks) * (uint64_t)probe.header->size <= MOST_BLOCKS;
    unlock_tables();
    if (is_defined || !fits)
        return is_defined;
    struct note note = begin_signature(it->key, OP_COLLECTIVE);
    note_number(&note, "root", it->root);
    note_text(&note, "reduction", it->op != NULL ? name_of_op(*it->op) : NULL);
    note_side(&note, "send", it->out, it->sized);
    note_side(&note, "receive", it->in, it->sized);
    lock_tables();
    define(&note, identity);
    count_in(&sizes_of_site, site_key(it->key));
    noted_blocks += blocks;
    unlock_tables();
    return true;
}

static NOINLINE struct use *find_collective_use(struct channel *channel, struct collective it,
                                                uint64_t identity) {
    if (channel->stops_uses)
        return NULL;
    lock_tables();
    struct use *use = map_get(&uses, place_of(channel, identity));
    unlock_tables();
    if (use == NULL && !define_collective(&it, identity) && it.sized) {
        it.sized = false;
        if ((use = find_collective_use(channel, it, identity_of(&it))) != NULL)
            report_fault(PROBLEM_UNCOMPARED, it.key, 0, 0, 0);
    } else if (use == NULL) {
        lock_tables();
        use = add_use(channel, it.key, identity);
        unlock_tables();
    }
    return follow(channel->last_uses[0], use);
}

bool count_collective(struct call *call, struct channel *channel, uint32_t ordinal,
                      struct blocks out, struct blocks in, const MPI_Op *op) {
    if (UNLIKELY(channel == NULL))
        return false;
    struct collective it = {call->key, call->record->operation.peer, op, out, in, true};
    uint64_t identity = identity_of(&it);
    struct use *use = expected_use(channel->last_uses[0], identity);
    if (UNLIKELY(use == NULL) && (use = find_collective_use(channel, it, identity)) == NULL)
        return false;
    call->use = channel->last_uses[0] = use;
    call->earlier_span = use->span;
    add_ordinal(channel, use, ordinal);
    return use->identity == identity;
}

RARE void take_back_use(struct call *call) {
    struct channel *channel = call->comm->collectives;
    if (call->record->error > MPI_ERR_ARG) {
        /* It may have taken part after all, and its later ordinals be one too low. */
        stop_uses(channel);
    } else if (call->use != NULL) {
        STORE(call->use->span, call->earlier_span);
        call->use->stride = call->earlier_span != 0 ? call->use->stride : 0;
    }
}
