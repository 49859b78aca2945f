/* Our own file descriptors, in a program that knows nothing of them. */
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

struct descriptor {
    int number;
    dev_t device;
    ino_t inode;
};

/* What a number stands for now. Old versions of glibc export no fstat. */
static inline struct descriptor identify(int file) {
    struct stat info = {0};
    syscall(SYS_fstat, file, &info);
    return (struct descriptor){file, info.st_dev, info.st_ino};
}

/* Moves it to a high number, so that the program's files get the numbers they would unwatched. */
static inline struct descriptor keep_descriptor(int file) {
    int moved = file >= 0 ? fcntl(file, F_DUPFD_CLOEXEC, 700) : -1;
    if (moved >= 0) {
        close(file);
        file = moved;
    }
    return identify(file);
}

/* Memory without a name. Old versions of glibc have no memfd_create. */
static inline struct descriptor new_memory_file(const char *label) {
    enum { CLOSE_ON_EXEC = 1 };
    struct descriptor file = keep_descriptor((int)syscall(SYS_memfd_create, label, CLOSE_ON_EXEC));
    fchmod(file.number, 0600);
    return file;
}

/* The program may have closed it, and opened something else in its place. */
static inline bool is_ours(const struct descriptor *file) {
    struct descriptor now = identify(file->number);
    return file->number >= 0 && now.device == file->device && now.inode == file->inode;
}

static inline void drop_descriptor(struct descriptor *file) {
    if (is_ours(file))
        close(file->number);
    file->number = -1;
}
