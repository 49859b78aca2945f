#include "recorder/checks/objects.h"

#include <stdlib.h>

#include "process/segment.h"
#include "recorder/checks/handles.h"
#include "recorder/lock.h"

/* A library reuses its handles, which bounds the datatypes that are remembered as freed. */
static struct map objects[KIND_REQUEST + 1], sites;
static bool has_unseen_types;

void reset_objects(void) {
    memset(objects, 0, sizeof objects);
    sites = (struct map){0};
    has_unseen_types = false;
}

static struct object_site *site_for(uint64_t key, int kind) {
    struct object_site *site = map_get(&sites, key);
    uint32_t used = probe.header->object_sites_used;
    if (site == NULL && used < SEGMENT_MAX_OBJECT_SITES) {
        site = (struct object_site *)segment_at(SEGMENT_OBJECT_SITES_OFFSET) + used;
        *site = (struct object_site){.key = key, .kind = (uint64_t)kind, .ticks = ticks()};
        map_put(&sites, key, site);
        STORE(probe.header->object_sites_used, used + 1);
    }
    return site;
}

static void count_as_freed(struct live_object *object) {
    if (object->site != NULL)
        object->site->live--;
    free(object->ranges);
    object->site = NULL;
    object->ranges = NULL;
}

void add_object(struct call *call, int kind, uint64_t handle, unsigned sequence) {
    if (is_null_handle(handle) || (kind != KIND_FILE && is_predefined(handle)))
        return;
    lock_tables();
    struct live_object *object = map_get(&objects[kind], handle);
    if (object == NULL && (object = calloc(1, sizeof *object)) != NULL &&
        !map_put(&objects[kind], handle, object)) {
        free(object);
        object = NULL;
    }
    if (object != NULL && kind == KIND_GROUP && object->references > 0) {
        object->references++;
    } else if (object != NULL) {
        count_as_freed(object);
        /* A duplicate is committed if its original was. */
        *object = (struct live_object){site_for(site_key(call->key), kind), call->key, 1,
                                       .sequence = sequence,
                                       .is_committed = (call->key & 0xffff) == FN_Type_dup};
        if (object->site != NULL) {
            object->site->made++;
            object->site->live++;
        }
    }
    unlock_tables();
}

void remove_object(struct call *call, int kind, uint64_t handle) {
    if (kind == KIND_DATATYPE)
        __atomic_fetch_add(&type_epoch, 1, __ATOMIC_RELAXED);
    lock_tables();
    struct live_object *object = map_get(&objects[kind], handle);
    if (object != NULL && object->references > 0 && --object->references == 0) {
        count_as_freed(object);
        object->freed_key = call->key;
        if (kind != KIND_DATATYPE || !probe.checks_buffers)
            free(map_take(&objects[kind], handle));
    }
    unlock_tables();
}

struct live_object *find_type(MPI_Datatype type) {
    struct live_object *object = map_get(&objects[KIND_DATATYPE], (uint64_t)type);
    return object != NULL && (object->references > 0 || !LOAD(has_unseen_types)) ? object : NULL;
}

void expect_unseen_types(void) {
    STORE(has_unseen_types, true);
}

void commit_type(struct call *call, const MPI_Datatype *type) {
    lock_tables();
    struct live_object *object = succeeded(call) ? find_type(*type) : NULL;
    if (object != NULL)
        object->is_committed = true;
    unlock_tables();
}
