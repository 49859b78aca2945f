/* From the text that names a tool to an instance of it. */
#pragma once

#include "stack/tools.h"

/* "source:option=value:...", with %XX for a comma, colon, equals sign or percent sign. The source
 * is a built-in's name, a registered name or a path. */
struct spec {
    char *source;
    char **options;
    void *library; /* once it is loaded */
    char problem[PROBLEM_BYTES];
};

struct spec *parse_spec(const char *text);

static inline bool is_python_file(const struct spec *spec) {
    size_t length = strlen(spec->source);
    return length > 3 && strcmp(spec->source + length - 3, ".py") == 0;
}

/* Loads the library, if the source is one. Its constructors may call MPI, and so come back here for
 * the same library. The caller must not hold the stack's lock. */
bool load_spec(struct spec *spec);

/* Whether there is something to make an instance of yet. The caller of these holds the lock. */
bool spec_is_ready(const struct spec *spec);
/* An initialized instance that is not in the stack yet, or NULL and the spec's problem. */
struct mpiscope_tool *instantiate(struct spec *spec, bool at_launch);

/* A tool that registers although nobody has listed it is added before the next call. */
void on_registration(void);
void add_unlisted_tools(void);
/* Between these that is put off, since the tool may turn out to be a listed one. */
void hold_registrations(void);
void release_registrations(void);
