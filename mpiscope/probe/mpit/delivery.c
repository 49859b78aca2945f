/* Registrations, and the standard's rules for delivering and dropping events. Raising an event
 * takes no lock and no memory. */
#include "mpit/events.h"

#include <stdio.h>
#include <stdlib.h>

enum { OPEN = 1 << 30 };

/* Never changed once it is in use, so that a function always meets its own user data. */
struct callback {
    mpiscope_event_callback *function;
    void *user_data;
    struct callback *older;
};

struct listener {
    struct listener *next;
    mpiscope_event_type *type;
    /* OPEN until it is freed, plus one for each thread that is delivering to it. */
    int users;
    bool taken, warns_itself;
    struct callback *callbacks[SAFETY_LEVELS], *newest;
    mpiscope_dropped_callback *on_dropped;
    uint64_t dropped[MAX_SOURCES]; /* one counter a source, whatever the level */
    mpiscope_free_callback *on_free;
    void *free_data;
};

int add_listener(mpiscope_event_type *type, void **registration) {
    pthread_mutex_lock(&registry_lock);
    struct listener *listener = type->listeners;
    while (listener != NULL && LOAD(listener->taken))
        listener = listener->next;
    if (listener == NULL && (listener = calloc(1, sizeof *listener)) != NULL) {
        listener->next = type->listeners;
        listener->type = type;
        STORE(type->listeners, listener);
    }
    if (listener != NULL) {
        for (struct callback *old; (old = listener->newest) != NULL; free(old))
            listener->newest = old->older;
        memset(listener->callbacks, 0, sizeof listener->callbacks);
        memset(listener->dropped, 0, sizeof listener->dropped);
        listener->on_dropped = NULL;
        listener->warns_itself = false;
        listener->taken = true;
        STORE(listener->users, OPEN);
        __atomic_fetch_add(type->counter, 1, __ATOMIC_RELEASE);
        *registration = as_handle(listener);
    }
    pthread_mutex_unlock(&registry_lock);
    return listener != NULL ? MPI_SUCCESS : T_ERR_MEMORY;
}

static bool enter(struct listener *listener) {
    int users = LOAD(listener->users);
    while (users & OPEN)
        if (__atomic_compare_exchange_n(&listener->users, &users, users + 1, true, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE))
            return true;
    return false;
}

/* The last thread to leave a freed registration runs its free callback, so no other follows it. */
static void leave(struct listener *listener, int share, mpiscope_safety context) {
    if (__atomic_sub_fetch(&listener->users, share, __ATOMIC_ACQ_REL) != 0)
        return;
    if (listener->on_free != NULL)
        listener->on_free(as_handle(listener), context, listener->free_data);
    STORE(listener->taken, false);
}

static void deliver(struct listener *listener, struct instance *instance, mpiscope_safety demands) {
    const struct callback *callback = NULL;
    int demanded = safety_index(demands);
    for (int level = demanded; callback == NULL && level < SAFETY_LEVELS; level++)
        callback = LOAD(listener->callbacks[level]);
    mpiscope_dropped_callback *on_dropped = LOAD(listener->on_dropped);
    uint64_t *dropped = &listener->dropped[instance->source];
    struct losses *losses = &listener->type->losses[instance->source];

    if (callback == NULL) {
        if (on_dropped != NULL)
            __atomic_fetch_add(dropped, 1, __ATOMIC_RELAXED);
        if (demanded > LOAD(losses->demanded))
            STORE(losses->demanded, demanded);
        __atomic_fetch_add(&losses->dropped, 1, __ATOMIC_RELEASE);
        return;
    }
    bool behind = on_dropped != NULL && LOAD(*dropped) > 0;
    uint64_t count = behind ? __atomic_exchange_n(dropped, 0, __ATOMIC_ACQ_REL) : 0;
    if (count > 0) {
        on_dropped((MPI_Count)count, as_handle(listener),
                   joint_index(KIND_SOURCE, true, instance->source), demands, callback->user_data);
        __atomic_fetch_add(&losses->reported, count, __ATOMIC_RELEASE);
    }
    callback->function(as_handle(instance), as_handle(listener), demands, callback->user_data);
}

void mpiscope_T_raise_event(mpiscope_event_type *type, int source, mpiscope_safety demands,
                            const mpiscope_value *values) {
    if (LIKELY(type == NULL || LOAD(*type->counter) == 0) || LOAD(type->item.retired) ||
        source < 0 || source >= item_count(KIND_SOURCE) || safety_index(demands) == SAFETY_LEVELS)
        return;
    struct instance instance = {type, source, monotonic_ns(), values};
    demands = demands > type->demands ? demands : type->demands;
    for (struct listener *each = LOAD(type->listeners); each != NULL; each = each->next) {
        if (enter(each)) {
            deliver(each, &instance, demands);
            leave(each, 1, demands);
        }
    }
}

static int check(const struct listener *listener, mpiscope_safety safety) {
    if (!(LOAD(listener->users) & OPEN))
        return T_ERR_INVALID_HANDLE;
    return safety_index(safety) < SAFETY_LEVELS ? MPI_SUCCESS : T_ERR_INVALID;
}

/* The standard gives no error for callbacks that can never run, and calls no dropped handler. */
static void warn_if_never_called(struct listener *listener) {
    static const char *const names[] = {"NONE", "MPI_RESTRICTED", "THREAD_SAFE",
                                        "ASYNC_SIGNAL_SAFE"};
    const mpiscope_event_type *type = listener->type;
    for (int level = safety_index(type->demands); level < SAFETY_LEVELS; level++)
        if (listener->callbacks[level] != NULL)
            return;
    if (!listener->warns_itself)
        fprintf(stderr,
                "mpiscope: %s demands %s. Its events are dropped, and the dropped handler is not "
                "called, until a callback at that level or above is registered.\n",
                type->item.name, names[safety_index(type->demands)]);
    listener->warns_itself = true;
}

/* For a caller that has a better way to warn than standard error. */
EXPORT void mpiscope_T_event_warns_itself(void *registration) {
    struct listener *listener = from_handle(registration);
    if (listener != NULL)
        listener->warns_itself = true;
}

/* The library tells a dropped handler its own index of the source, which has to be translated.
 * Open MPI gives it no user data, so it gets that of the newest callback. */
static struct forwarding {
    struct forwarding *next;
    void *registration, *user_data;
    mpiscope_dropped_callback *handler;
} *forwardings;

static struct forwarding *forwarding_of(const void *registration) {
    struct forwarding *each = LOAD(forwardings);
    while (each != NULL && each->registration != registration)
        each = each->next;
    return each;
}

static struct forwarding *ensure_forwarding(void *registration) {
    pthread_mutex_lock(&registry_lock);
    struct forwarding *forwarding = forwarding_of(registration);
    if (forwarding == NULL && (forwarding = malloc(sizeof *forwarding)) != NULL) {
        *forwarding = (struct forwarding){forwardings, registration};
        STORE(forwardings, forwarding);
    }
    pthread_mutex_unlock(&registry_lock);
    return forwarding;
}

static void forward_drops(MPI_Count count, void *registration, int source, mpiscope_safety safety,
                          void *user_data) {
    const struct forwarding *forwarding = forwarding_of(registration);
    mpiscope_dropped_callback *handler = forwarding != NULL ? LOAD(forwarding->handler) : NULL;
    if (handler != NULL)
        handler(count, registration, joint_index(KIND_SOURCE, false, source), safety,
                probe.vendor == VENDOR_OPEN_MPI ? LOAD(forwarding->user_data) : user_data);
}

static int set_handler_in_library(void *registration, mpiscope_dropped_callback *handler) {
    struct forwarding *forwarding = ensure_forwarding(registration);
    if (forwarding == NULL)
        return T_ERR_MEMORY;
    STORE(forwarding->handler, handler);
    return LIBRARY(T_event_set_dropped_handler, registration,
                   handler != NULL ? (void *)forward_drops : NULL);
}

static int register_in_library(void *registration, mpiscope_safety safety, MPI_Info info,
                               void *user_data, mpiscope_event_callback *function) {
    struct forwarding *forwarding = ensure_forwarding(registration);
    if (forwarding == NULL)
        return T_ERR_MEMORY;
    if (function != NULL)
        STORE(forwarding->user_data, user_data);
    return LIBRARY(T_event_register_callback, registration, (int)safety, info, user_data,
                   (void *)function);
}

static int free_in_library(void *registration, void *user_data, mpiscope_free_callback *callback) {
    int result = LIBRARY(T_event_handle_free, registration, user_data, (void *)callback);
    /* Another registration may get its address. */
    struct forwarding *forwarding = forwarding_of(registration);
    if (forwarding != NULL)
        STORE(forwarding->user_data, NULL);
    return result;
}

int mpiscope_T_event_register_callback(void *registration, mpiscope_safety safety, MPI_Info info,
                                       void *user_data, mpiscope_event_callback *function) {
    struct listener *listener = from_handle(registration);
    if (listener == NULL)
        return register_in_library(registration, safety, info, user_data, function);
    pthread_mutex_lock(&registry_lock);
    int result = check(listener, safety);
    struct callback *callback = NULL;
    if (result == MPI_SUCCESS && function != NULL && (callback = malloc(sizeof *callback)) == NULL)
        result = T_ERR_MEMORY;
    if (callback != NULL) {
        *callback = (struct callback){function, user_data, listener->newest};
        listener->newest = callback;
    }
    if (result == MPI_SUCCESS)
        STORE(listener->callbacks[safety_index(safety)], callback);
    if (callback != NULL)
        warn_if_never_called(listener);
    pthread_mutex_unlock(&registry_lock);
    return result;
}

int mpiscope_T_event_set_dropped_handler(void *registration, mpiscope_dropped_callback *handler) {
    struct listener *listener = from_handle(registration);
    if (listener == NULL)
        return set_handler_in_library(registration, handler);
    int result = check(listener, MPISCOPE_NONE);
    if (result == MPI_SUCCESS)
        STORE(listener->on_dropped, handler);
    return result;
}

int mpiscope_T_event_handle_free(void *registration, void *user_data,
                                 mpiscope_free_callback *callback) {
    struct listener *listener = from_handle(registration);
    if (listener == NULL)
        return free_in_library(registration, user_data, callback);
    int result = check(listener, MPISCOPE_NONE);
    if (result != MPI_SUCCESS)
        return result;
    listener->on_free = callback;
    listener->free_data = user_data;
    __atomic_fetch_sub(listener->type->counter, 1, __ATOMIC_RELEASE);
    leave(listener, OPEN, MPISCOPE_NONE);
    return MPI_SUCCESS;
}

/* Added events take no hints. */

int mpiscope_T_event_handle_set_info(void *registration, MPI_Info info) {
    const struct listener *listener = from_handle(registration);
    return listener != NULL ? check(listener, MPISCOPE_NONE)
                            : LIBRARY(T_event_handle_set_info, registration, info);
}

int mpiscope_T_event_handle_get_info(void *registration, MPI_Info *info) {
    const struct listener *listener = from_handle(registration);
    if (listener == NULL)
        return LIBRARY(T_event_handle_get_info, registration, info);
    int result = check(listener, MPISCOPE_NONE);
    return result != MPI_SUCCESS ? result : output_info(info);
}

int mpiscope_T_event_callback_set_info(void *registration, mpiscope_safety safety, MPI_Info info) {
    const struct listener *listener = from_handle(registration);
    return listener != NULL ? check(listener, safety)
                            : LIBRARY(T_event_callback_set_info, registration, (int)safety, info);
}

int mpiscope_T_event_callback_get_info(void *registration, mpiscope_safety safety, MPI_Info *info) {
    const struct listener *listener = from_handle(registration);
    if (listener == NULL)
        return LIBRARY(T_event_callback_get_info, registration, (int)safety, info);
    int result = check(listener, safety);
    return result != MPI_SUCCESS ? result : output_info(info);
}
