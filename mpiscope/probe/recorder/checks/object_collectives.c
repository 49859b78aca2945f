#include "recorder/checks/object_collectives.h"

#include <stdlib.h>

#include "recorder/checks/uses.h"
#include "recorder/lock.h"

struct counted {
    struct channel channel;
    struct channel_counts counts;
};

static struct map objects[KIND_REQUEST + 1];

void reset_object_collectives(void) {
    memset(objects, 0, sizeof objects);
}

void follow_collectives(struct call *call, int kind, uint64_t handle) {
    const struct operation *made_by = &call->record->operation;
    struct counted *object = made_by->ordinal != 0 ? malloc(sizeof *object) : NULL;
    if (object != NULL)
        *object = (struct counted){
            {&object->counts}, {made_by->comm, NO_PEER, (int32_t)(made_by->ordinal & INT32_MAX)}};
    lock_tables();
    free(map_take(&objects[kind], handle));
    if (object != NULL && !map_put(&objects[kind], handle, object))
        free(object);
    unlock_tables();
}

void begin_object_collective(struct call *call, int kind, uint64_t handle, bool is_end) {
    lock_tables();
    struct counted *object =
        is_end ? map_take(&objects[kind], handle) : map_get(&objects[kind], handle);
    unlock_tables();
    call->use = NULL;
    call->channel = object != NULL && !is_end ? &object->channel : NULL;
    if (object != NULL)
        count_collective(call, &object->channel, ++object->counts.sent, (struct blocks){0},
                         (struct blocks){0}, NULL);
    if (is_end)
        free(object);
}

/* A call that has failed may or may not have taken part, so nothing after it is compared. */
void end_object_collective(struct call *call) {
    if (succeeded(call))
        return;
    if (call->use != NULL)
        STORE(call->use->span, call->earlier_span);
    if (call->channel != NULL)
        stop_uses(call->channel);
}
