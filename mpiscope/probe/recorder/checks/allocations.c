#include "recorder/checks/allocations.h"

#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>

#include "process/redirect.h"
#include "recorder/checks/buffers.h"

/* Each value is a size, and in its lowest byte how much more the allocator gave. That shows most of
 * the blocks that were freed and given out again where we did not see it. */
static struct map sizes;
static pthread_mutex_t guarding_sizes = PTHREAD_MUTEX_INITIALIZER;

static uintptr_t size_with_slack(void *start, size_t bytes) {
    return bytes << 8 | (uint8_t)(malloc_usable_size(start) - bytes);
}

static void *remember(void *start, size_t bytes) {
    if (start == NULL || bytes == 0 || !is_watched())
        return start;
    int saved_errno = errno;
    pthread_mutex_lock(&guarding_sizes);
    map_put(&sizes, (uintptr_t)start, (void *)size_with_slack(start, bytes));
    pthread_mutex_unlock(&guarding_sizes);
    errno = saved_errno;
    return start;
}

static void forget(void *start) {
    if (start == NULL || !is_watched() || LOAD(sizes.count) == 0)
        return;
    pthread_mutex_lock(&guarding_sizes);
    map_take(&sizes, (uintptr_t)start);
    pthread_mutex_unlock(&guarding_sizes);
}

const char *end_of_allocation(const void *start) {
    pthread_mutex_lock(&guarding_sizes);
    uintptr_t known = (uintptr_t)map_get(&sizes, (uintptr_t)start);
    pthread_mutex_unlock(&guarding_sizes);
    bool holds = known != 0 && known == size_with_slack((void *)start, known >> 8);
    return holds ? (const char *)start + (known >> 8) : NULL;
}

static void *on_malloc(size_t bytes) {
    return remember(malloc(bytes), bytes);
}

static void *on_calloc(size_t count, size_t bytes) {
    return remember(calloc(count, bytes), count * bytes);
}

static void *on_realloc(void *start, size_t bytes) {
    forget(start);
    return realloc(start, bytes);
}

static void on_free(void *start) {
    forget(start);
    if (start != NULL && has_buffers_in_use())
        on_release(start, malloc_usable_size(start), __builtin_return_address(0));
    free(start);
}

static bool redirect_allocator(const struct object *object, void *context UNUSED) {
    if (object_contains(object, (const void *)on_free) || object_symbol(object, "free") != NULL ||
        object->base == probe.boot->libmpi.base || object->base == probe.boot->internals.base ||
        strstr(object->path, "/ld-") != NULL)
        return false;
    redirect_function(object, "free", (const void *)free, (const void *)on_free);
    redirect_function(object, "realloc", (const void *)realloc, (const void *)on_realloc);
    if (object->path[0] == '\0') {
        redirect_function(object, "malloc", (const void *)malloc, (const void *)on_malloc);
        redirect_function(object, "calloc", (const void *)calloc, (const void *)on_calloc);
    }
    return false;
}

/* An executable that is not relocatable, and takes a function's address, stands in for it. */
static bool is_defined_with(const void *function, const struct object *allocator) {
    return object_contains(allocator, function) && allocator->path[0] != '\0';
}

void follow_allocations(void) {
    struct object allocator;
    bool has_python = dlsym(RTLD_DEFAULT, "PyObject_GetBuffer") != NULL;
    dlerror();
    if (!probe.checks_buffers || has_python || probe.boot->late ||
        !object_at((const void *)malloc_usable_size, &allocator))
        return;
    const void *used[] = {(void *)malloc, (void *)calloc, (void *)realloc, (void *)free};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++)
        if (!is_defined_with(used[i], &allocator))
            return;
    each_object(redirect_allocator, NULL);
}

struct buffer_functions {
    const void *get, *release, *new_get, *new_release;
};

static bool redirect_mpi4py(const struct object *object, void *context) {
    const struct buffer_functions *them = context;
    if (strstr(object->path, "/mpi4py/MPI.") != NULL) {
        redirect_function(object, "PyBuffer_Release", them->release, them->new_release);
        redirect_function(object, "PyObject_GetBuffer", them->get, them->new_get);
    }
    return false;
}

static void redirect_buffer_protocol(bool to_us) {
    if (!probe.checks_buffers || probe.python == NULL)
        return;
    const void *get = dlsym(RTLD_DEFAULT, "PyObject_GetBuffer");
    const void *release = dlsym(RTLD_DEFAULT, "PyBuffer_Release");
    const void *our_get = (void *)probe.python->get_buffer;
    const void *our_release = (void *)probe.python->release_buffer;
    struct buffer_functions forth = {get, release, our_get, our_release};
    struct buffer_functions back = {our_get, our_release, get, release};
    each_object(redirect_mpi4py, to_us ? &forth : &back);
    if (to_us)
        probe.python->follow_releases();
}

void follow_arrays(void) {
    redirect_buffer_protocol(true);
}

void stop_following_allocations(void) {
    redirect_buffer_protocol(false);
}
