/* The threads that the process had before MPI was initialized, which cannot be the library's. */
#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "recorder/families.h"

static pthread_once_t listing = PTHREAD_ONCE_INIT;
static struct map older_threads;

static void read_tasks(void) {
    DIR *tasks = opendir("/proc/self/task");
    if (tasks == NULL)
        return;
    for (const struct dirent *entry; (entry = readdir(tasks)) != NULL;)
        map_put(&older_threads, (uint64_t)atoi(entry->d_name), &older_threads);
    closedir(tasks);
}

void list_older_threads(void) {
    int saved_errno = errno;
    pthread_once(&listing, read_tasks);
    errno = saved_errno;
}

/* For the agent, once MPI is up. */
EXPORT bool mpiscope_is_older_than_mpi(int tid) {
    return map_get(&older_threads, (uint64_t)tid) != NULL;
}
