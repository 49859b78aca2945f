#include "sampler/remote/tasks.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static int open_file(const struct process *process, int number, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "%d/%s", number, name);
    return openat(process->tasks, path, O_RDONLY | O_CLOEXEC);
}

/* The relay needs descriptors for other things too. */
static int keep_open(const struct process *process, int number, const char *name) {
    struct rlimit limit;
    int file = open_file(process, number, name);
    if (file < 0 || (getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)file < limit.rlim_cur / 4))
        return file;
    close(file);
    return -1;
}

static bool read_text(const struct process *process, int number, const char *name, int kept,
                      char *text, size_t capacity) {
    int file = kept >= 0 ? kept : open_file(process, number, name);
    ssize_t bytes = pread(file, text, capacity - 1, 0);
    if (kept < 0)
        close(file);
    text[bytes > 0 ? bytes : 0] = '\0';
    return bytes > 0;
}

uint64_t count_tasks(const struct process *process) {
    struct stat folder = {0};
    syscall(SYS_fstat, process->tasks, &folder);
    return folder.st_nlink;
}

void list_tasks(struct process *process, void (*visit)(struct process *, int number)) {
    int copy = openat(process->tasks, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *folder = fdopendir(copy);
    if (folder == NULL) {
        close(copy);
        return;
    }
    for (const struct dirent *entry; (entry = readdir(folder)) != NULL;)
        if (entry->d_name[0] != '.')
            visit(process, atoi(entry->d_name));
    closedir(folder);
}

struct task open_task(const struct process *process, int number) {
    struct task task = {number, number, keep_open(process, number, "stat"),
                        keep_open(process, number, "schedstat")};
    char text[4096], *next;
    read_text(process, number, "status", -1, text, sizeof text);
    if ((next = strstr(text, "\nNSpid:")) != NULL)
        for (next += strlen("\nNSpid:"); *next == '\t';)
            task.tid = (int)strtol(next + 1, &next, 10);
    return task;
}

void close_task(const struct task *task) {
    close(task->stat);
    close(task->schedstat);
}

bool read_status(const struct process *process, const struct task *task, struct status *status) {
    char text[512];
    read_text(process, task->number, "stat", task->stat, text, sizeof text);
    char *name = strchr(text, '('), *next = strrchr(text, ')');
    if (name == NULL || next < name || strlen(next) < 4)
        return false;
    size_t length = (size_t)(next - name - 1) % sizeof status->name;
    *status = (struct status){.state = next[2]};
    memcpy(status->name, name + 1, length);
    next += 3;
    /* The user time is the 14th field, and the system time the 15th, in hundredths of a second. */
    for (int field = 4; field <= 15; field++) {
        uint64_t value = strtoull(next, &next, 10);
        status->cpu_ns += field >= 14 ? value * 10000000 : 0;
    }
    return true;
}

uint64_t read_turns(const struct process *process, const struct task *task) {
    char text[80];
    read_text(process, task->number, "schedstat", task->schedstat, text, sizeof text);
    /* A kernel that keeps no such counts shows zeros. */
    return text[0] == '0' ? 0 : hash_text(text);
}

static bool is_io(long call) {
    static const long calls[] = {
        SYS_read,    SYS_write,   SYS_pread64,  SYS_pwrite64, SYS_readv,   SYS_writev,
        SYS_preadv,  SYS_pwritev, SYS_sendfile, SYS_openat,   SYS_fsync,   SYS_fdatasync,
        SYS_connect, SYS_sendto,  SYS_recvfrom, SYS_sendmsg,  SYS_recvmsg, SYS_io_getevents};
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (calls[i] == call)
            return true;
    return false;
}

/* The text is "running", or the call's number, maybe its arguments, and the two registers. */
bool read_blocked(const struct process *process, const struct task *task, struct blocked *blocked) {
    char text[256], *next;
    read_text(process, task->number, "syscall", -1, text, sizeof text);
    *blocked = (struct blocked){0};
    long call = strtol(text, &next, 10);
    while (*next == ' ') {
        blocked->sp = blocked->pc;
        blocked->pc = strtoull(next + 1, &next, 16);
    }
    blocked->in_io = blocked->pc != 0 && is_io(call);
    return blocked->pc != 0;
}
