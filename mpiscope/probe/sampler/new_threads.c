/* A compiled program may start threads and then only wait for them. No signal handler runs then
 * that could give them timers, so each makes its own before it begins. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "loader/objects.h"
#include "sampler/timers.h"

struct start {
    void *(*function)(void *);
    void *argument;
};

static int (*real_create)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

static NOINLINE struct start prepare(struct start *given) {
    struct start start = *given;
    free(given);
    add_own_timer();
    errno = 0;
    return start;
}

static void *begin_thread(void *given) {
    struct start start = prepare(given);
    return start.function(start.argument);
}

static int create_thread(pthread_t *thread, const pthread_attr_t *attributes,
                         void *(*function)(void *), void *argument) {
    struct start *start = malloc(sizeof *start);
    if (start == NULL)
        return real_create(thread, attributes, function, argument);
    *start = (struct start){function, argument};
    int error = real_create(thread, attributes, begin_thread, start);
    if (error != 0)
        free(start);
    return error;
}

static bool find_real(const struct object *object, void *context UNUSED) {
    return (real_create = object_lookup(object, "pthread_create")) != NULL;
}

static void redirect_import(const struct object *object, const char *name, void **place,
                            void *context UNUSED) {
    if (strcmp(name, "pthread_create") == 0)
        object_write(object, place, (uintptr_t)create_thread);
}

/* Only the program itself and the C++ library, for std::thread. A runtime such as OpenMP's has the
 * first thread work too, and MPI's own threads need no timers. */
static bool redirect_imports(const struct object *object, void *context UNUSED) {
    bool wanted = object->path[0] == '\0' || strstr(object->path, "/libstdc++.") != NULL;
    if (wanted && object_symbol(object, "pthread_create") == NULL)
        each_import(object, redirect_import, NULL);
    return false;
}

void follow_new_threads(void) {
    if (each_object(find_real, NULL))
        each_object(redirect_imports, NULL);
}
