#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "process/segment.h"

static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;

static bool reserve(struct note *note, size_t bytes) {
    if (!note->failed && note->length + bytes > note->capacity) {
        note->capacity = 2 * (note->length + bytes) + 200;
        char *larger = realloc(note->text, note->capacity);
        note->failed = larger == NULL;
        note->text = larger != NULL ? larger : note->text;
    }
    return !note->failed;
}

void note_raw(struct note *note, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (!reserve(note, bytes + 1))
        return;
    va_start(arguments, format);
    vsnprintf(note->text + note->length, bytes + 1, format, arguments);
    va_end(arguments);
    note->length += bytes;
}

struct note begin_note(const char *kind) {
    struct note note = {0};
    note_raw(&note, "{\"kind\":\"%s\"", kind);
    return note;
}

void note_number(struct note *note, const char *name, int64_t value) {
    note_raw(note, ",\"%s\":%" PRId64, name, value);
}

void note_text(struct note *note, const char *name, const char *text) {
    if (text == NULL)
        return;
    note_raw(note, ",\"%s\":\"", name);
    for (; *text != '\0'; text++) {
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\')
            note_raw(note, "\\u%04x", *text);
        else if (reserve(note, 1))
            note->text[note->length++] = *text;
    }
    note_raw(note, "\"");
}

EXPORT bool mpiscope_note(const char *line, size_t bytes, bool lossy) {
    if (LOAD(probe.life) < LIFE_CONNECTED)
        return false;
    pthread_mutex_lock(&writing);
    struct header *header = probe.header;
    uint64_t head = header->notes_head, used = head - LOAD(header->notes_tail);
    bool fits = used + bytes <= (lossy ? SEGMENT_NOTES_BYTES / 2 : SEGMENT_NOTES_BYTES);
    if (fits) {
        char *notes = segment_at(SEGMENT_NOTES_OFFSET);
        size_t start = head % SEGMENT_NOTES_BYTES, room = SEGMENT_NOTES_BYTES - start;
        size_t first = bytes < room ? bytes : room;
        memcpy(notes + start, line, first);
        memcpy(notes, line + first, bytes - first);
        /* Publish head last, so that the relay never sees half a note. */
        STORE(header->notes_head, head + bytes);
        if (used < SEGMENT_NOTES_BYTES / 8 && used + bytes >= SEGMENT_NOTES_BYTES / 8)
            mpiscope_wake_relay();
    } else {
        count_loss(LOST_NOTES);
    }
    pthread_mutex_unlock(&writing);
    return fits;
}

bool send_note(struct note *note, bool lossy) {
    note_raw(note, "}\n");
    bool sent = !note->failed && mpiscope_note(note->text, note->length, lossy);
    free(note->text);
    return sent;
}
