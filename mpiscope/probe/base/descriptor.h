/* Our own file descriptors, in a program that knows nothing of them. */
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <unistd.h>

struct descriptor {
    int number;
    ino_t inode;
};

static inline ino_t inode_of(int file) {
    struct stat info;
    return fstat(file, &info) == 0 ? info.st_ino : 0;
}

/* Moves it to a high number, so that the program's files get the numbers they would unwatched. */
static inline struct descriptor keep_descriptor(int file) {
    int moved = file >= 0 ? fcntl(file, F_DUPFD_CLOEXEC, 700) : -1;
    if (moved >= 0) {
        close(file);
        file = moved;
    }
    return (struct descriptor){file, inode_of(file)};
}

/* The program may have closed it, and opened something else in its place. */
static inline bool is_ours(const struct descriptor *file) {
    return file->number >= 0 && inode_of(file->number) == file->inode;
}

static inline void drop_descriptor(struct descriptor *file) {
    if (is_ours(file))
        close(file->number);
    file->number = -1;
}
