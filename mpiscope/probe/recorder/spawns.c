/* Spawning. The probe cannot ask what ranks in the job its parents or children have, so it numbers
 * them on from the end of its own MPI_COMM_WORLD, and notes what lets the hub work that out. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "loader/launcher.h"
#include "recorder/families.h"

enum { LONGEST_COMMAND = 1 << 16 };

static int foreign_processes;

void reset_spawns(void) {
    foreign_processes = 0;
}

static int parent_of(int process) {
    char path[64], line[128];
    int parent = 0;
    snprintf(path, sizeof path, "/proc/%d/status", process);
    FILE *file = fopen(path, "re");
    while (file != NULL && parent == 0 && fgets(line, sizeof line, file) != NULL)
        sscanf(line, "PPid: %d", &parent);
    if (file != NULL)
        fclose(file);
    return parent;
}

/* Hydra's proxy, which holds the other end of PMI_FD, forks a launch's processes one after the
 * other. Returns the first of this launch, or 0. None can have ended, since MPI is not up yet. */
static int first_sibling_pid(void) {
    struct ucred proxy = {0};
    socklen_t bytes = sizeof proxy;
    getsockopt(number_from("PMI_FD", -1), SOL_SOCKET, SO_PEERCRED, &proxy, &bytes);
    int own = getpid(), earlier = number_from("MPI_LOCALRANKID", -1), first = 0;
    for (int parent; own > 0 && (parent = parent_of(own)) != proxy.pid;)
        own = parent;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task/%d/children", (int)proxy.pid, (int)proxy.pid);
    FILE *children = own > 0 && earlier >= 0 ? fopen(path, "re") : NULL;
    int *latest = children != NULL ? calloc((size_t)earlier + 1, sizeof *latest) : NULL;
    for (int i = 0, child; latest != NULL && fscanf(children, "%d", &child) == 1; i++) {
        latest[i % (earlier + 1)] = child;
        if (child == own)
            first = latest[(i + 1) % (earlier + 1)];
    }
    free(latest);
    if (children != NULL)
        fclose(children);
    return first;
}

/* PMIx names each MPI_COMM_WORLD. Under Hydra, only its part on this node can be named. */
static void note_launch(struct note *note) {
    const char *port = getenv("OMPI_PARENT_PORT"), *name = getenv("PMIX_NAMESPACE");
    /* The port is JOB.RANK:TAG, of the root of the spawning call. */
    int root;
    if (port != NULL && sscanf(port, "%*u.%d:", &root) == 1)
        note_number(note, "root", root);
    if (name != NULL && getenv("PMI_FD") == NULL) {
        note_text(note, "name", name);
        return;
    }
    int first = first_sibling_pid();
    note_raw(note, ",\"name\":\"%d\"", first != 0 ? first : (int)getpid());
    note_number(note, "on_node", first != 0 ? number_from("MPI_LOCALNRANKS", 1) : 1);
}

/* As one text, with a newline before each word. */
static void note_own_command(struct note *note) {
    char *text = malloc(LONGEST_COMMAND + 1);
    int file = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t bytes = text != NULL && file >= 0 ? read(file, text + 1, LONGEST_COMMAND) : 0;
    if (bytes > 0 && bytes < LONGEST_COMMAND) {
        text[0] = '\n';
        for (ssize_t i = 1; i < bytes; i++)
            text[i] = text[i] != '\0' ? text[i] : '\n';
        text[bytes] = '\0';
        note_text(note, "command", text);
    }
    if (file >= 0)
        close(file);
    free(text);
}

bool note_if_spawned(void) {
    if (!was_spawned())
        return false;
    struct note note = begin_note("spawned");
    note_number(&note, "size", probe.header->size);
    note_number(&note, "ticks", (int64_t)ticks());
    note_launch(&note);
    note_own_command(&note);
    send_note(&note, false);
    return true;
}

/* Numbers the other side of a new inter-communicator, and sends `note` with that. */
static const struct members *number_remote_group(MPI_Comm inter, struct note *note) {
    int count = 0;
    if (abi_is_comm(inter))
        REAL(Comm_remote_size)(inter, &count);
    int first =
        probe.header->size + __atomic_fetch_add(&foreign_processes, count, __ATOMIC_RELAXED);
    note_number(note, "first", first);
    note_number(note, "count", count);
    note_number(note, "ticks", (int64_t)ticks());
    bool sent = send_note(note, false);
    mpiscope_wake_relay();
    return sent && count > 0 ? consecutive_members(first, count) : NULL;
}

void add_parent_comm(void) {
    MPI_Comm parent = MPI_COMM_NULL;
    if (!probe.header->spawned || REAL(Comm_get_parent)(&parent) != MPI_SUCCESS ||
        !abi_is_comm(parent))
        return;
    struct note note = begin_note("parents");
    add_spawned_comm(NULL, parent, number_remote_group(parent, &note));
}

/* `call->handle` and the parents together identify the spawning call on all of them. */
static struct note begin_note_of(const char *kind, const struct call *call) {
    struct note note = begin_note(kind);
    note_raw(&note, ",\"call\":%" PRIu64, call->handle);
    note_members(&note, "parents", call->comm->members);
    return note;
}

/* A probe that was attached late is not preloaded, so the children have none. */
static bool children_are_watched(const struct call *call) {
    return call->comm != NULL && !probe.header->late;
}

void begin_spawn(struct call *call, MPI_Comm parent, int root, char *const *arguments) {
    begin_collective(call, parent, &root);
    if (!children_are_watched(call))
        return;
    call->handle = key_of_collective(call);
    if (call->comm->rank != root)
        return;
    struct note note = begin_note_of("spawning", call), words = {0};
    for (; arguments != NULL && *arguments != NULL; arguments++)
        note_raw(&words, "\n%s", *arguments);
    if (!words.failed && words.length < LONGEST_COMMAND)
        note_text(&note, "arguments", words.text);
    free(words.text);
    note_number(&note, "root", probe.header->rank);
    note_number(&note, "ticks", (int64_t)ticks());
    send_note(&note, false);
    mpiscope_wake_relay();
}

void end_spawn(struct call *call, const MPI_Comm *made) {
    END_EMPTY_COLLECTIVE(call, NULL);
    if (!children_are_watched(call)) {
        end_comm_of_parent(call, made, NULL);
        return;
    }
    struct note note = begin_note_of("children", call);
    MPI_Comm inter = succeeded(call) ? *made : MPI_COMM_NULL;
    add_spawned_comm(call, inter, number_remote_group(inter, &note));
}
