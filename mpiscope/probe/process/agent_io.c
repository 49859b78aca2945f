/* All input of the Python agent. It holds no descriptor itself: the program may close any of them,
 * and Python would go on to read and close the file that has taken its number. */
#include <dirent.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/compiler.h"
#include "process/relay.h"

/* A pair of sockets, through which another thread ends the agent's wait. */
static struct descriptor sender = {-1}, receiver = {-1};

void forget_agent_waits(void) {
    drop_descriptor(&sender);
    drop_descriptor(&receiver);
}

EXPORT void mpiscope_begin_agent_waits(void) {
    int pair[2];
    forget_agent_waits();
    /* Datagrams, so that the receiver does not become ready if the program closes the sender. */
    if (socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, pair) == 0) {
        sender = keep_descriptor(pair[0]);
        receiver = keep_descriptor(pair[1]);
    }
}

/* Ends the present wait and all later ones. If the program has closed the pair, they time out. */
EXPORT void mpiscope_end_agent_waits(void) {
    if (is_ours(&sender))
        send(sender.number, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* Waits for the relay to send something, and gives its length or 0. */
EXPORT size_t mpiscope_wait_for_commands(char *buffer, size_t capacity, int timeout_ms,
                                         int *connection) {
    struct pollfd files[] = {{relay_socket(), POLLIN},
                             {is_ours(&receiver) ? receiver.number : -1, POLLIN}};
    poll(files, 2, timeout_ms);
    return receive_from_relay(buffer, capacity, connection);
}

/* The agent keeps the GIL for these two, so no Python thread can reuse their descriptors. */

EXPORT size_t mpiscope_read_file(const char *path, char *buffer, size_t capacity) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return 0;
    ssize_t bytes = read(file, buffer, capacity);
    close(file);
    return bytes > 0 ? (size_t)bytes : 0;
}

/* Gives the number of this process's threads, which may be more than fit. */
EXPORT int mpiscope_thread_ids(int *ids, int capacity) {
    DIR *tasks = opendir("/proc/self/task");
    if (tasks == NULL)
        return 0;
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(tasks)) != NULL;)
        if (entry->d_name[0] != '.' && count++ < capacity)
            ids[count - 1] = atoi(entry->d_name);
    closedir(tasks);
    return count;
}
