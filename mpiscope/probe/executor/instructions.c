/* Reads the relay's instructions, as protocol/executor.py writes them. */
#include <stdlib.h>

#include "executor/executor.h"
#include "executor/monitor.h"

static uint64_t held_until_ns;

/* An engine is kept from beginning a cell for so long. */
EXPORT void mpiscope_set_hold(double seconds) {
    STORE(held_until_ns, monotonic_ns() + (uint64_t)(seconds * 1e9));
}

static int take_number(char **words) {
    return (int)strtol(*words, words, 10);
}

static int digit(char letter) {
    return letter <= '9' ? letter - '0' : letter - 'a' + 10;
}

/* Bytes come as "x" and their hexadecimal digits. The copy is aligned, and ends with zeros. */
static char *take_bytes(char **words) {
    const char *digits = *words + strspn(*words, " x");
    size_t count = strcspn(digits, " ") / 2;
    char *bytes = calloc(count + 8, 1);
    for (size_t i = 0; bytes != NULL && i < count; i++)
        bytes[i] = (char)(digit(digits[2 * i]) << 4 | digit(digits[2 * i + 1]));
    *words += digits + 2 * count - *words;
    return bytes;
}

static bool take_verb(char **words, const char *verb) {
    size_t length = strlen(verb);
    bool found = strncmp(*words, verb, length) == 0 && strchr(" ", (*words)[length]) != NULL;
    *words += found ? length : 0;
    return found;
}

static struct result run_write(char *words) {
    int index = take_number(&words);
    if (take_number(&words) && monotonic_ns() >= LOAD(held_until_ns))
        return (struct result){"not_held"};
    char *value = take_bytes(&words);
    struct result result =
        value != NULL ? write_cvar(index, value) : result_of("cvar_write", T_ERR_MEMORY);
    free(value);
    return result;
}

static struct result run_watch(char *words) {
    int index = take_number(&words), check_only = take_number(&words), count = 0;
    char *label = take_bytes(&words);
    uint64_t *keys = calloc(strlen(words) + 1, sizeof *keys);
    while (keys != NULL && *words == ' ')
        keys[count++] = strtoull(words + 1, &words, 10);
    struct result result = label != NULL && keys != NULL
                               ? watch_pvar(index, (struct target){label, keys, count}, check_only)
                               : result_of("pvar_handle_alloc", T_ERR_MEMORY);
    free(label);
    free(keys);
    return result;
}

void carry_out(int64_t id, char *words) {
    struct result result = DONE;
    if (take_verb(&words, "write")) {
        result = run_write(words);
    } else if (take_verb(&words, "watch")) {
        result = run_watch(words);
    } else if (take_verb(&words, "unwatch")) {
        for (int watch; (watch = take_number(&words)) != 0;)
            unwatch_pvar(watch);
    } else if (take_verb(&words, "subscribe")) {
        int event = take_number(&words);
        result = subscribe(event, take_number(&words));
    } else if (take_verb(&words, "unsubscribe")) {
        unsubscribe(take_number(&words));
    } else {
        result.problem = "unknown";
    }
    send_result(id, result.problem, result.number);
}

/* A tool's cvar is written without entering the library. */
bool instruction_calls_mpi(const char *words) {
    char *rest = (char *)words;
    const struct entry *cvar =
        take_verb(&rest, "write") ? entry_at(KIND_CVAR, take_number(&rest)) : NULL;
    return cvar == NULL || !cvar->is_added;
}

void send_result(int64_t id, const char *problem, int number) {
    struct note note = begin_note("result");
    note_number(&note, "id", id);
    note_result(&note, (struct result){problem, number});
    send_note(&note, false);
    mpiscope_wake_relay();
}
