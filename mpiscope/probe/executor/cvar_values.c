/* Reads and writes control variables. A handle lasts for one access. */
#include <stdlib.h>

#include "executor/executor.h"

/* Open MPI copies a string whatever length it has reported. Linux passes none longer than this in
 * the environment. */
enum { TEXT_BYTES = 1 << 17 };

struct result read_cvar(int index, const struct entry *cvar, char **value, size_t *bytes,
                        int *count) {
    static char text[TEXT_BYTES];
    MPI_T_cvar_handle handle;
    struct result result = TRY(cvar_handle_alloc, index, NULL, &handle, count);
    if (result.problem != NULL)
        return result;
    *bytes = (size_t)*count * (size_t)cvar->element_bytes;
    char *buffer = cvar->is_text && *bytes < TEXT_BYTES ? text : calloc(1, *bytes + 8);
    text[0] = '\0';
    result = buffer != NULL ? TRY(cvar_read, handle, buffer) : result_of("cvar_read", T_ERR_MEMORY);
    mpiscope_T_cvar_handle_free(&handle);
    if (buffer != NULL && cvar->is_text)
        *bytes = strlen(buffer);
    *value = buffer == text ? strdup(text) : buffer;
    return *value != NULL ? result : result_of("cvar_read", T_ERR_MEMORY);
}

/* Adds the value to the note if it has changed, or `always`. Returns whether it did. */
static bool note_value(struct note *note, int index, bool always) {
    struct entry *cvar = entry_at(KIND_CVAR, index);
    char *value = NULL;
    size_t bytes;
    if (cvar == NULL || cvar->binding != T_BIND_NO_OBJECT || cvar->element_bytes == 0)
        return false;
    bool is_new = read_cvar(index, cvar, &value, &bytes, &(int){0}).problem == NULL &&
                  (always || cvar->value == NULL || cvar->value_bytes != bytes ||
                   memcmp(cvar->value, value, bytes) != 0);
    free(is_new ? cvar->value : value);
    if (is_new) {
        cvar->value = value;
        cvar->value_bytes = bytes;
        note_item(note, "[%d,\"", index);
        note_hex(note, value, bytes);
        note_raw(note, "\"]");
    }
    return is_new;
}

static void report(int first, int end, bool written) {
    struct note note = begin_note("cvar_values");
    note_number(&note, "ticks", (int64_t)ticks());
    note_raw(&note, ",\"written\":%s", written ? "true" : "false");
    begin_list(&note, "values");
    bool any = false;
    for (int index = first; index < end; index++)
        any |= note_value(&note, index, written);
    note_raw(&note, "]");
    if (any)
        send_note(&note, false);
    else
        free(note.text);
}

void report_cvars(void) {
    report(0, entry_count(KIND_CVAR), false);
}

/* The relay learns the values before and after from the notes. */
struct result write_cvar(int index, const char *value) {
    MPI_T_cvar_handle handle;
    report(index, index + 1, false);
    struct result result = TRY(cvar_handle_alloc, index, NULL, &handle, &(int){0});
    if (result.problem != NULL)
        return result;
    result = TRY(cvar_write, handle, value);
    mpiscope_T_cvar_handle_free(&handle);
    if (result.problem == NULL)
        report(index, index + 1, true);
    return result;
}
