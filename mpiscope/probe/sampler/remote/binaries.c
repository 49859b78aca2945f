/* Finds the binary that an address lies in, by the rank's memory map. */
#include <elf.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/ticks.h"
#include "sampler/remote/native.h"

enum { KEPT = 256, MOST_IDS = 1 << 22, MOST_HEADERS = 64, PAUSE_NS = 200000000 };

struct binaries {
    struct binary kept[KEPT];
    uint64_t count;
    /* The map takes long to read, so a stray address must not cause that each time. */
    uint64_t paused_until_ns;
};

/* Sets the range, and `head_address` to where the file's start is mapped. */
static bool find_mapping(int pid, uint64_t address, struct binary *binary, char *path) {
    char line[PATH_MAX + 128], rights[8];
    snprintf(line, sizeof line, "/proc/%d/maps", pid);
    FILE *map = fopen(line, "re");
    uint64_t offset, inode, last_offset = 0, last_inode = 0;
    bool found = false;
    int length = 0;
    while (map != NULL && fgets(line, sizeof line, map) != NULL &&
           sscanf(line, "%" SCNx64 "-%" SCNx64 " %7s %" SCNx64 " %*s %" SCNu64 " %n",
                  &binary->start, &binary->end, rights, &offset, &inode, &length) == 5) {
        if (inode != 0 && offset == 0 && (inode != last_inode || last_offset != 0))
            binary->head_address = binary->start;
        if (address < binary->end) {
            found = address >= binary->start && rights[2] == 'x';
            binary->head_address = inode != 0 ? binary->head_address : binary->start;
            snprintf(path, PATH_MAX, "%.*s", (int)strcspn(line + length, "\n"), line + length);
            break;
        }
        last_offset = inode != 0 ? offset : last_offset;
        last_inode = inode != 0 ? inode : last_inode;
    }
    if (map != NULL)
        fclose(map);
    return found;
}

static void read_headers(const struct process *process, struct binary *binary) {
    Elf64_Ehdr file;
    Elf64_Phdr headers[MOST_HEADERS];
    memcpy(&file, binary->head, sizeof file);
    if (memcmp(file.e_ident, ELFMAG, SELFMAG) != 0 || file.e_phnum > MOST_HEADERS ||
        !read_memory(process, binary->head_address + file.e_phoff, headers,
                     file.e_phnum * sizeof *headers))
        return;
    for (int i = 0; i < file.e_phnum; i++) {
        if (headers[i].p_type == PT_LOAD && !binary->is_file) {
            binary->bias = binary->head_address - (headers[i].p_vaddr - headers[i].p_offset);
            binary->is_file = true;
        }
    }
    for (int i = 0; i < file.e_phnum; i++)
        if (headers[i].p_type == PT_GNU_EH_FRAME)
            binary->frame_index = binary->bias + headers[i].p_vaddr;
}

static bool is_unchanged(const struct process *process, const struct binary *binary) {
    uint64_t head[8];
    return binary->turn == process->turn ||
           (read_memory(process, binary->head_address, head, sizeof head) &&
            memcmp(head, binary->head, sizeof head) == 0);
}

const struct binary *binary_at(struct process *process, uint64_t address) {
    if (process->binaries == NULL &&
        (process->binaries = calloc(1, sizeof *process->binaries)) == NULL)
        return NULL;
    struct binaries *all = process->binaries;
    for (struct binary *each = all->kept; each < all->kept + KEPT && each->id != 0; each++) {
        if (address < each->start || address >= each->end)
            continue;
        if (is_unchanged(process, each)) {
            each->turn = process->turn;
            return each;
        }
        each->end = 0;
    }
    char path[PATH_MAX];
    struct binary found = {.id = all->count + 1, .turn = process->turn};
    if (monotonic_ns() < all->paused_until_ns || found.id >= MOST_IDS)
        return NULL;
    if (!find_mapping(process->pid, address, &found, path) ||
        !read_memory(process, found.head_address, found.head, sizeof found.head)) {
        all->paused_until_ns = monotonic_ns() + PAUSE_NS;
        return NULL;
    }
    read_headers(process, &found);
    found.is_probe = strstr(path, "/libmpiscope_") != NULL;
    put_message(process, (struct message){MESSAGE_BINARY, .id = found.id}, path,
                found.is_file ? strlen(path) : 0);
    all->kept[all->count % KEPT] = found;
    return &all->kept[all->count++ % KEPT];
}
