/* The executor reports what MPI_T and sessions show, and carries out the relay's instructions. It
 * deals in indices and raw bytes. What they mean, and what may be asked, is the relay's to decide:
 * see collect/relay/mpit/. The notes and instructions are those of protocol/executor.py.
 *
 * Its parts are called with its lock held, while MPI is up, and as internal calls. */
#pragma once

#include "mpit/registry.h"
#include "process/segment.h"

/* `problem` is NULL, a word that the relay knows, or the MPI_T function that returned `number`. */
struct result {
    const char *problem;
    int number;
};

#define DONE ((struct result){NULL, 0})
#define TRY(name, ...) result_of(#name, mpiscope_T_##name(__VA_ARGS__))

static inline struct result result_of(const char *function, int result) {
    return (struct result){result != MPI_SUCCESS ? function : NULL, result};
}

static inline void note_result(struct note *note, struct result result) {
    note_text(note, "problem", result.problem);
    note_number(note, "number", result.number);
}

/* catalog.c */

/* A variable, an event or a source. */
struct entry {
    char *name; /* NULL while its index is not in use */
    bool is_added, is_text, is_continuous;
    int binding;
    /* The size of a variable's element, which is 0 for an unknown datatype. */
    int element_bytes;
    int fields;
    /* A pvar has had its one chance to be watched unasked. */
    bool was_offered;
    /* A cvar's value, as last reported. */
    char *value;
    size_t value_bytes;
};

/* Reports what is new or gone. False if nothing is. */
bool update_catalog(void);
void forget_catalog(void);
int entry_count(enum kind kind);
/* NULL unless the index is in use. Valid until the next update. */
struct entry *entry_at(enum kind kind, int index);

/* cvar_values.c */

/* Gives a copy of a cvar's value, for the caller to free, and how many elements it has room for. */
struct result read_cvar(int index, const struct entry *cvar, char **value, size_t *bytes,
                        int *count);
/* Reports the values that have changed. */
void report_cvars(void);
struct result write_cvar(int index, const char *value);

/* watches.c */

/* The communicator of a watch: none, a predefined one, or the one that has any of `keys`. */
struct target {
    const char *label;
    const uint64_t *keys;
    int key_count;
};

/* Watches each pvar that is known to be safe and needs no object but MPI_COMM_WORLD, once. */
void watch_safe_pvars(void);
struct result watch_pvar(int index, struct target target, bool check_only);
void unwatch_pvar(int watch);
/* Ends the watches on a communicator or a window that is about to be freed. */
void end_watches_on(uint64_t handle);
void end_watches(void);
bool watches_library(void);
/* Reads either the pvars that tools have added, which takes no MPI call, or the library's. */
void sample_pvars(bool added);

/* events.c */

struct result subscribe(int event, int safety);
void unsubscribe(int event);
/* Those that MPISCOPE_SUBSCRIBE names. */
void subscribe_at_launch(void);
/* Ends all subscriptions, or those whose event is gone. */
void end_subscriptions(bool only_removed);
/* Reports the events that have been kept, and those that any listener missed. Makes no MPI call. */
void report_events(void);

/* psets.c */

/* Reports the psets that have appeared in any session's list. */
void report_psets(void);
/* Reads a session of the program for the last time. */
void end_psets_of(int session);
void end_psets(void);
