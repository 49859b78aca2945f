/* The shared memory that the relay reads, and the notes that travel through it. */
#pragma once

#include <pthread.h>

#include "process/probe.h"
#include "process/relay.h"

/* Held while the segment is opened or closed, and while an area changes threads. */
extern pthread_mutex_t segment_lock;

/* Makes the segment and hands it to the relay. Returns NULL, or why it cannot. */
const char *open_segment(void);
void close_segment(void);
/* In a forked child, which must neither write to its parent's segment nor keep it alive. */
void abandon_segment(void);

/* Gives the thread a new area, with its ring and tables. False if there is none to be had. */
bool add_area(struct thread *thread);
/* NULL past the last one. */
struct thread_area *area_at(uint32_t number);

static inline void *segment_at(uint64_t offset) {
    return (char *)probe.header + offset;
}

/* A note is one line of JSON: a definition, or an event too rare to need a table of its own. */
struct note {
    char *text;
    size_t length, capacity;
    bool failed;
};

struct note begin_note(const char *kind);
void note_raw(struct note *note, const char *format, ...) __attribute__((format(printf, 2, 3)));
void note_number(struct note *note, const char *name, int64_t value);
void note_text(struct note *note, const char *name, const char *text);
void note_string(struct note *note, const char *text);
void note_hex(struct note *note, const void *bytes, size_t count);
/* The caller ends the list with "]". An item has a comma before it, unless it is the first. */
void begin_list(struct note *note, const char *name);
void note_item(struct note *note, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Never blocks. A lossy note is dropped once the space is half full. False if it was dropped. */
bool send_note(struct note *note, bool lossy);
