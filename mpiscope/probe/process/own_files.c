/* What the Python agent reads from /proc. It keeps the GIL for these calls, so that no Python
 * thread can close their descriptors and reuse the numbers. */
#include <dirent.h>
#include <stdlib.h>

#include "process/probe.h"

EXPORT size_t mpiscope_read_file(const char *path, char *buffer, size_t capacity) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return 0;
    ssize_t bytes = read(file, buffer, capacity);
    close(file);
    return bytes > 0 ? (size_t)bytes : 0;
}

/* Gives the number of this process's threads but the executor's, which may be more than fit. */
EXPORT int mpiscope_thread_ids(int *ids, int capacity) {
    DIR *tasks = opendir("/proc/self/task");
    if (tasks == NULL)
        return 0;
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(tasks)) != NULL;) {
        int tid = atoi(entry->d_name);
        if (tid != 0 && tid != probe.header->executor_tid && count++ < capacity)
            ids[count - 1] = tid;
    }
    closedir(tasks);
    return count;
}
