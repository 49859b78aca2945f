/* Keeps events for the agent. Its callbacks are C, so that a subscription never has the program's
 * thread wait for the GIL, or run Python's signal handlers inside an MPI call. */
#include "mpit/registry.h"

#include <sched.h>
#include <stdlib.h>

enum loss { TOO_DEMANDING, REPORTED, OVERFLOWED, LOSS_KINDS };
enum { SOURCE_INDICES = 2 * MAX_SOURCES };

struct subscription {
    /* The library does not report events that demand too much, so a second registration counts. */
    void *registration, *drop_counter;
    int references, fields, capacity;
    int safety, demanded; /* the indices of levels */
    bool locked;
    uint64_t losses[SOURCE_INDICES][LOSS_KINDS];
    /* An entry is its ticks, its source and its fields, 8 bytes each. */
    int waiting;
    uint64_t entries[];
};

static void lock(struct subscription *subscription) {
    while (__atomic_exchange_n(&subscription->locked, true, __ATOMIC_ACQUIRE))
        sched_yield();
}

static void count(struct subscription *subscription, int source, enum loss loss, uint64_t events) {
    if ((unsigned)source < SOURCE_INDICES)
        __atomic_fetch_add(&subscription->losses[source][loss], events, __ATOMIC_RELAXED);
}

static void keep_event(void *instance, void *registration UNUSED, mpiscope_safety safety UNUSED,
                       void *user_data) {
    struct subscription *subscription = user_data;
    int source = 0, words = 2 + subscription->fields,
        internal = mpiscope_set_internal(INTERNAL_DIRECT);
    uint64_t entry[2 + MAX_FIELDS] = {ticks()};
    mpiscope_T_event_get_source(instance, &source);
    entry[1] = (uint64_t)source;
    for (int i = 0; i < subscription->fields; i++)
        mpiscope_T_event_read(instance, i, &entry[2 + i]);
    mpiscope_set_internal(internal);

    lock(subscription);
    if (subscription->waiting < subscription->capacity)
        memcpy(&subscription->entries[subscription->waiting++ * words], entry, 8 * (size_t)words);
    else
        count(subscription, source, OVERFLOWED, 1);
    STORE(subscription->locked, false);
}

static void drop_counter(void *instance, void *registration UNUSED, mpiscope_safety safety,
                         void *user_data) {
    struct subscription *subscription = user_data;
    if (safety_index(safety) <= LOAD(subscription->safety))
        return;
    int source = 0, internal = mpiscope_set_internal(INTERNAL_DIRECT);
    mpiscope_T_event_get_source(instance, &source);
    mpiscope_set_internal(internal);
    STORE(subscription->demanded, safety_index(safety));
    count(subscription, source, TOO_DEMANDING, 1);
}

/* The registry counts the drops of added events itself. */
static void on_dropped(MPI_Count events, void *registration, int source,
                       mpiscope_safety safety UNUSED, void *user_data) {
    if (from_handle(registration) == NULL && user_data != NULL)
        count(user_data, source, REPORTED, (uint64_t)events);
}

static void release(void *registration UNUSED, mpiscope_safety safety UNUSED, void *user_data) {
    struct subscription *subscription = user_data;
    if (__atomic_sub_fetch(&subscription->references, 1, __ATOMIC_ACQ_REL) == 0)
        free(subscription);
}

/* Ends the callbacks. What they have kept can be taken until mpiscope_free_subscription. */
EXPORT void mpiscope_unsubscribe(struct subscription *subscription) {
    void *registrations[] = {subscription->registration, subscription->drop_counter};
    subscription->registration = subscription->drop_counter = NULL;
    for (int i = 0; i < 2; i++) {
        if (registrations[i] != NULL) {
            __atomic_fetch_add(&subscription->references, 1, __ATOMIC_ACQ_REL);
            mpiscope_T_event_handle_free(registrations[i], subscription, release);
        }
    }
}

EXPORT void mpiscope_free_subscription(struct subscription *subscription) {
    mpiscope_unsubscribe(subscription);
    release(NULL, MPISCOPE_NONE, subscription);
}

/* Has the callback serve `safety` from now on, in place of its level so far. */
EXPORT int mpiscope_set_subscription_level(struct subscription *subscription, int safety) {
    int before = subscription->safety;
    int result =
        mpiscope_T_event_register_callback(subscription->registration, mpiscope_safety_at(safety),
                                           constants.no_info, subscription, keep_event);
    if (result != MPI_SUCCESS || before == safety)
        return result;
    STORE(subscription->safety, safety);
    return mpiscope_T_event_register_callback(
        subscription->registration, mpiscope_safety_at(before), constants.no_info, NULL, NULL);
}

void mpiscope_T_event_warns_itself(void *registration);

/* NULL if the library refuses or there is no memory. */
EXPORT struct subscription *mpiscope_subscribe(int event, int safety, int fields, int capacity) {
    size_t bytes = sizeof(struct subscription) + 8 * (size_t)capacity * (2 + (size_t)fields);
    struct subscription *made = fields <= MAX_FIELDS ? calloc(1, bytes) : NULL;
    if (made == NULL)
        return NULL;
    made->references = 1;
    made->fields = fields;
    made->capacity = capacity;
    made->safety = safety;
    MPI_Info no_info = constants.no_info;
    bool failed = mpiscope_T_event_handle_alloc(event, NULL, no_info, &made->registration);
    if (!failed) {
        mpiscope_T_event_warns_itself(made->registration);
        failed = mpiscope_T_event_set_dropped_handler(made->registration, on_dropped) ||
                 mpiscope_set_subscription_level(made, safety);
    }
    if (!failed && from_handle(made->registration) == NULL)
        failed = mpiscope_T_event_handle_alloc(event, NULL, no_info, &made->drop_counter) ||
                 mpiscope_T_event_register_callback(made->drop_counter, MPISCOPE_THREAD_SAFE,
                                                    no_info, made, drop_counter);
    if (failed)
        mpiscope_free_subscription(made);
    return failed ? NULL : made;
}

/* Moves the waiting entries out, and returns how many there were. */
EXPORT int mpiscope_take_events(struct subscription *subscription, uint64_t *entries) {
    lock(subscription);
    int taken = subscription->waiting;
    memcpy(entries, subscription->entries, 8 * (size_t)taken * (2 + (size_t)subscription->fields));
    subscription->waiting = 0;
    STORE(subscription->locked, false);
    return taken;
}

/* Moves out a source's counts of each `enum loss`, and returns the level that was demanded. */
EXPORT int mpiscope_take_losses(struct subscription *subscription, int source, uint64_t *losses) {
    for (int i = 0; i < LOSS_KINDS; i++)
        losses[i] = (unsigned)source < SOURCE_INDICES
                        ? __atomic_exchange_n(&subscription->losses[source][i], 0, __ATOMIC_ACQ_REL)
                        : 0;
    return LOAD(subscription->demanded);
}
