/* Keeps the events that a rank is subscribed to, and counts those that any listener missed. */
#include <sched.h>
#include <stdlib.h>

#include "executor/executor.h"
#include "mpit/events.h"

enum loss { TOO_DEMANDING, REPORTED, OVERFLOWED, LOSS_KINDS };
enum { SOURCE_INDICES = 2 * MAX_SOURCES };
/* How many events of one type are kept between two reports, which are half a second apart. */
enum { CAPACITY = 5000 };

struct subscription {
    struct subscription *next;
    int event;
    char *name;
    /* The library does not report events that demand too much, so a second registration counts. */
    void *registration, *drop_counter;
    int references, fields;
    int safety, demanded; /* the indices of levels */
    bool locked;
    uint64_t losses[SOURCE_INDICES][LOSS_KINDS];
    /* An entry is its ticks, its source and its fields, 8 bytes each. */
    int waiting;
    uint64_t entries[];
};

static struct subscription *subscriptions;
static uint64_t reported_ticks;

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
    if (subscription->waiting < CAPACITY)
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

/* Ends the callbacks. What they have kept can be taken until free_subscription. */
static void end_callbacks(struct subscription *subscription) {
    void *registrations[] = {subscription->registration, subscription->drop_counter};
    subscription->registration = subscription->drop_counter = NULL;
    for (int i = 0; i < 2; i++) {
        if (registrations[i] != NULL) {
            __atomic_fetch_add(&subscription->references, 1, __ATOMIC_ACQ_REL);
            mpiscope_T_event_handle_free(registrations[i], subscription, release);
        }
    }
}

static void free_subscription(struct subscription *subscription) {
    end_callbacks(subscription);
    free(subscription->name);
    release(NULL, MPISCOPE_NONE, subscription);
}

/* Has the callback serve `safety` from now on, in place of its level so far. */
static int set_level(struct subscription *subscription, int safety) {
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

/* NULL if the library refuses or there is no memory. */
static struct subscription *new_subscription(int index, const struct entry *event, int safety) {
    size_t bytes = sizeof(struct subscription) + 8 * CAPACITY * (2 + (size_t)event->fields);
    struct subscription *made = event->fields <= MAX_FIELDS ? calloc(1, bytes) : NULL;
    if (made == NULL)
        return NULL;
    made->event = index;
    made->references = 1;
    made->fields = event->fields;
    made->safety = safety;
    MPI_Info no_info = constants.no_info;
    bool failed = (made->name = strdup(event->name)) == NULL ||
                  mpiscope_T_event_handle_alloc(index, NULL, no_info, &made->registration);
    if (!failed) {
        mpiscope_T_event_warns_itself(made->registration);
        failed = mpiscope_T_event_set_dropped_handler(made->registration, on_dropped) ||
                 set_level(made, safety);
    }
    if (!failed && from_handle(made->registration) == NULL)
        failed = mpiscope_T_event_handle_alloc(index, NULL, no_info, &made->drop_counter) ||
                 mpiscope_T_event_register_callback(made->drop_counter, MPISCOPE_THREAD_SAFE,
                                                    no_info, made, drop_counter);
    if (failed)
        free_subscription(made);
    return failed ? NULL : made;
}

static struct subscription **place_of(int event) {
    struct subscription **place = &subscriptions;
    while (*place != NULL && (*place)->event != event)
        place = &(*place)->next;
    return place;
}

static struct note begin_subscription_note(const struct subscription *subscription) {
    struct note note = begin_note("subscription");
    note_text(&note, "name", subscription->name);
    note_number(&note, "ticks", (int64_t)ticks());
    return note;
}

struct result subscribe(int index, int safety) {
    const struct entry *event = entry_at(KIND_EVENT, index);
    struct subscription **place = place_of(index);
    if (event == NULL || (*place != NULL ? set_level(*place, safety) != MPI_SUCCESS
                                         : !(*place = new_subscription(index, event, safety))))
        return (struct result){"refused"};
    struct note note = begin_subscription_note(*place);
    note_number(&note, "safety", safety);
    send_note(&note, false);
    return DONE;
}

void subscribe_at_launch(void) {
    const char *names = probe.boot->late ? NULL : getenv("MPISCOPE_SUBSCRIBE");
    char *list = names != NULL ? strdupa(names) : NULL;
    reported_ticks = ticks();
    for (const char *name; (name = strsep(&list, ",")) != NULL;) {
        for (int index = 0; index < entry_count(KIND_EVENT); index++) {
            const struct entry *event = entry_at(KIND_EVENT, index);
            if (event != NULL && event->binding == T_BIND_NO_OBJECT && !strcmp(event->name, name))
                subscribe(index, safety_index(MPISCOPE_THREAD_SAFE));
        }
    }
}

static void report_kept(struct subscription *subscription) {
    size_t entry_bytes = 8 * (2 + (size_t)subscription->fields);
    char *taken = LOAD(subscription->waiting) > 0 ? malloc(CAPACITY * entry_bytes) : NULL;
    if (taken == NULL)
        return;
    lock(subscription);
    size_t bytes = (size_t)subscription->waiting * entry_bytes;
    memcpy(taken, subscription->entries, bytes);
    subscription->waiting = 0;
    STORE(subscription->locked, false);
    struct note note = begin_note("occurrences");
    note_number(&note, "event", subscription->event);
    note_raw(&note, ",\"entries\":\"");
    note_hex(&note, taken, bytes);
    note_raw(&note, "\"");
    send_note(&note, true);
    free(taken);
}

/* `demanded` is -1 for events that found the buffer full. */
static void report_loss(const struct event_drops *drops, uint64_t now) {
    if (drops->dropped == 0 && drops->reported == 0)
        return;
    struct note note = begin_note("event_loss");
    note_text(&note, "name", drops->event);
    note_text(&note, "origin", drops->source);
    note_number(&note, "start_ticks", (int64_t)reported_ticks);
    note_number(&note, "end_ticks", (int64_t)now);
    note_number(&note, "dropped", (int64_t)drops->dropped);
    note_number(&note, "reported", (int64_t)drops->reported);
    note_number(&note, "demanded", drops->demanded);
    send_note(&note, false);
}

static void report_losses(struct subscription *subscription, uint64_t now) {
    for (int index = 0; index < entry_count(KIND_SOURCE) && index < SOURCE_INDICES; index++) {
        const struct entry *source = entry_at(KIND_SOURCE, index);
        const char *name = subscription->name, *origin = source != NULL ? source->name : NULL;
        uint64_t counts[LOSS_KINDS];
        for (int i = 0; i < LOSS_KINDS; i++)
            counts[i] = __atomic_exchange_n(&subscription->losses[index][i], 0, __ATOMIC_ACQ_REL);
        report_loss(&(struct event_drops){name, origin, counts[TOO_DEMANDING], counts[REPORTED],
                                          LOAD(subscription->demanded)},
                    now);
        report_loss(&(struct event_drops){name, origin, counts[OVERFLOWED], 0, -1}, now);
    }
}

void report_events(void) {
    uint64_t now = ticks();
    /* These count over all registrations in the process, the program's own included. */
    struct event_drops drops;
    for (int cursor = 0; take_drops(&cursor, &drops);)
        report_loss(&drops, now);
    for (struct subscription *each = subscriptions; each != NULL; each = each->next) {
        report_kept(each);
        report_losses(each, now);
    }
    reported_ticks = now;
}

static void end_subscription(struct subscription **place) {
    struct subscription *ended = *place;
    end_callbacks(ended);
    report_events();
    struct note note = begin_subscription_note(ended);
    if (entry_at(KIND_EVENT, ended->event) == NULL)
        note_raw(&note, ",\"is_gone\":true");
    send_note(&note, false);
    *place = ended->next;
    free_subscription(ended);
}

void unsubscribe(int event) {
    struct subscription **place = place_of(event);
    if (*place != NULL)
        end_subscription(place);
}

void end_subscriptions(bool only_removed) {
    for (struct subscription **place = &subscriptions; *place != NULL;) {
        if (only_removed && entry_at(KIND_EVENT, (*place)->event) != NULL)
            place = &(*place)->next;
        else
            end_subscription(place);
    }
}
