/* What each message and each collective was declared to be, for comparing the sides later.
 *
 * A signature is a line with its types, sizes, root and operation, and is defined once, in a note.
 * A use says which ordinals of a channel had one signature: the first, the last, how many, and a
 * stride that divides the distance between any two. So the checks need none of the stream.
 *
 * Unless it says otherwise, the caller of each function here holds the lock. */
#pragma once

#include "recorder/channels.h"
#include "recorder/datatypes.h"
#include "recorder/requests.h"

void reset_uses(void);

/* Programs repeat themselves, so it is usually the one that followed the last one before. */
static inline struct use *expected_use(struct use *last, uint64_t identity) {
    struct use *use = last != NULL ? (struct use *)last->successor : NULL;
    return use != NULL && use->identity == identity ? use : NULL;
}

static inline void stop_uses(struct channel *channel) {
    channel->stops_uses = true;
    channel->last_uses[0] = channel->last_uses[1] = NULL;
}

void add_irregular_ordinal(struct channel *channel, struct use *use, uint32_t ordinal);

static inline void add_ordinal(struct channel *channel, struct use *use, uint32_t ordinal) {
    uint64_t span = use->span;
    int64_t step = (int64_t)(int32_t)ordinal - (uint32_t)span;
    if (LIKELY(step == use->stride || (use->stride == 1 && step > 0)))
        STORE(use->span, span + (UINT64_C(1) << 32) + (uint64_t)step);
    else
        add_irregular_ordinal(channel, use, ordinal);
}

/* NULL if there is no room. */
struct use *find_message_use(struct channel *channel, int op, uint64_t key, uint64_t signature,
                             uint64_t identity);

static inline void count_message(struct channel *channel, int op, uint64_t key, uint64_t signature,
                                 uint32_t ordinal) {
    uint64_t identity = spread(site_key(key)) + signature;
    struct use **last = &channel->last_uses[op == OP_RECEIVE];
    struct use *use = expected_use(*last, identity);
    if (LIKELY(use != NULL) || (use = find_message_use(channel, op, key, signature, identity)))
        add_ordinal(channel, *last = use, ordinal);
}

/* Once it has completed and has its ordinal. */
static inline void count_receive(const struct request *receive) {
    const struct operation *operation = &receive->pending->operation;
    if (LIKELY(receive->signature_key != 0 && receive->channel != NULL && operation->ordinal != 0 &&
               !(operation->flags & FLAG_UNCERTAIN)))
        count_message(receive->channel, OP_RECEIVE, receive->signature_key, receive->signature,
                      operation->ordinal);
}

/* None of the rest needs the lock. */

/* For a receive that the library ends the job for. */
void count_truncated_receive(const struct thread *thread);
/* False unless all of its signature was kept. */
bool count_collective(struct call *call, struct channel *channel, uint32_t ordinal,
                      struct blocks out, struct blocks in, const MPI_Op *op);
/* For a collective that has failed. */
void take_back_use(struct call *call);

/* Counts it at once if it is the one that was expected, with the same `arguments` as before. */
static inline bool count_repeated_collective(struct call *call, struct channel *channel,
                                             uint64_t arguments) {
    struct use *last = channel != NULL ? channel->last_uses[0] : NULL;
    struct use *use = last != NULL ? (struct use *)last->successor : NULL;
    if (UNLIKELY(use == NULL || use->arguments != arguments))
        return false;
    call->use = channel->last_uses[0] = use;
    call->earlier_span = use->span;
    add_ordinal(channel, use, call->record->operation.ordinal);
    return true;
}
