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

static void append(struct note *note, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, arguments);
    if (reserve(note, bytes + 1))
        note->length += (size_t)vsnprintf(note->text + note->length, bytes + 1, format, again);
    va_end(again);
}

void note_raw(struct note *note, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(note, format, arguments);
    va_end(arguments);
}

void begin_list(struct note *note, const char *name) {
    note_raw(note, ",\"%s\":[", name);
}

void note_item(struct note *note, const char *format, ...) {
    if (!note->failed && note->text[note->length - 1] != '[')
        note_raw(note, ",");
    va_list arguments;
    va_start(arguments, format);
    append(note, format, arguments);
    va_end(arguments);
}

void note_hex(struct note *note, const void *bytes, size_t count) {
    if (!reserve(note, 2 * count))
        return;
    for (const unsigned char *each = bytes; count-- > 0; each++) {
        note->text[note->length++] = "0123456789abcdef"[*each >> 4];
        note->text[note->length++] = "0123456789abcdef"[*each & 15];
    }
}

struct note begin_note(const char *kind) {
    struct note note = {0};
    note_raw(&note, "{\"kind\":\"%s\"", kind);
    return note;
}

void note_number(struct note *note, const char *name, int64_t value) {
    note_raw(note, ",\"%s\":%" PRId64, name, value);
}

void note_string(struct note *note, const char *text) {
    note_raw(note, "\"");
    for (; *text != '\0'; text++) {
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\')
            note_raw(note, "\\u%04x", *text);
        else if (reserve(note, 1))
            note->text[note->length++] = *text;
    }
    note_raw(note, "\"");
}

void note_text(struct note *note, const char *name, const char *text) {
    if (text == NULL)
        return;
    note_raw(note, ",\"%s\":", name);
    note_string(note, text);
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
