#include "process/relay.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "process/probe.h"

/* Ends the socket name of the relay that the run's owner starts, as in protocol/ticket.py. */
#define PRESTARTED_SUFFIX "-prestarted"

/* The first byte of the checkpoint, as in collect/relay/checkpoint.py. */
enum { UNREAD = 0, NO_SUCCESSOR = 'x' };
/* A relay that dies before it has read anything will most likely do so again. */
enum { MOST_REPLACEMENTS = 16, MOST_WHILE_UNREAD = 2 };
enum { CONNECT_ATTEMPTS = 200, EXIT_WAIT_MS = 15000 };

/* The checkpoint is memory in which a relay leaves what its successor needs to carry on. */
static struct descriptor relay = {-1}, checkpoint = {-1};
static const struct descriptor *segment;
static pthread_mutex_t replacing = PTHREAD_MUTEX_INITIALIZER;
static int replacements;
static bool relay_in_job, exiting;
static char **relay_environment;

/* The ticket is NAME:SETTINGS:PYTHON, as in protocol/ticket.py. */
static socklen_t name_socket(struct sockaddr_un *address, const char *suffix) {
    const char *ticket = probe.boot->relay;
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "%.*s%s",
             (int)strcspn(ticket, ":"), ticket, suffix);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address->sun_path + 1));
}

static char *python_of(const char *ticket) {
    char *settings = strchr(ticket, ':');
    char *python = settings != NULL ? strchr(settings + 1, ':') : NULL;
    return python != NULL ? python + 1 : NULL;
}

/* A copy, since another thread may be changing the environment when a relay has to be replaced. */
static void remember_environment(void) {
    for (char **each = relay_environment; each != NULL && *each != NULL; each++)
        free(*each);
    free(relay_environment);
    size_t count = 0, kept = 0;
    while (environ != NULL && environ[count] != NULL)
        count++;
    char **copy = relay_environment = calloc(count + 2, sizeof *copy);
    if (copy == NULL || asprintf(&copy[kept++], "MPISCOPE_RELAY=%s", probe.boot->relay) < 0) {
        free(copy);
        relay_environment = NULL;
        return;
    }
    for (size_t i = 0; i < count; i++)
        if (strncmp(environ[i], "LD_PRELOAD=", 11) && strncmp(environ[i], "MPISCOPE_RELAY=", 15))
            kept += (copy[kept] = strdup(environ[i])) != NULL;
}

static int new_socket(void) {
    return keep_descriptor(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)).number;
}

/* The first of a node's ranks to bind the name starts the relay. False if this one failed to. */
static bool start_relay_unless_another_does(void) {
    char *python = python_of(probe.boot->relay);
    char *const arguments[] = {python, "-P", "-m", "mpiscope.collect.relay.main", "--in-job", NULL};
    struct sockaddr_un address;
    int listener = new_socket();
    socklen_t length = name_socket(&address, "");
    bool fine = bind(listener, (struct sockaddr *)&address, length) != 0
                    ? errno == EADDRINUSE
                    : listen(listener, SOMAXCONN) == 0 && python != NULL &&
                          relay_environment != NULL &&
                          start_daemon(arguments, relay_environment, listener);
    close(listener);
    return fine;
}

static bool connect_to(int link, const char *suffix) {
    struct sockaddr_un address;
    socklen_t length = name_socket(&address, suffix);
    return connect(link, (struct sockaddr *)&address, length) == 0;
}

static const char *find_relay(int link) {
    /* On its own node, the run's owner has started a relay outside the job. */
    relay_in_job = !connect_to(link, PRESTARTED_SUFFIX);
    for (int attempt = 0; relay_in_job && !connect_to(link, ""); attempt++) {
        if (attempt == CONNECT_ATTEMPTS)
            return "its node's relay takes no connection";
        if (attempt > 0)
            usleep(1000);
        if (!start_relay_unless_another_does())
            return "no relay can be started on its node. Install mpiscope and its Python at the "
                   "same path on every node";
    }
    /* Any user can listen on an abstract socket, so check who does. */
    struct ucred owner;
    socklen_t bytes = sizeof owner;
    if (getsockopt(link, SOL_SOCKET, SO_PEERCRED, &owner, &bytes) != 0 || owner.uid != geteuid())
        return "another user has taken the name of its node's relay";
    return NULL;
}

static const char *send_descriptors(int link) {
    const char *problem = find_relay(link);
    if (problem != NULL)
        return problem;
    /* With this the relay can read the rank's stacks, also where it would not be allowed to trace
     * it. */
    int memory = probe.boot->sample_rate != 0 ? open("/proc/self/mem", O_RDONLY | O_CLOEXEC) : -1;
    struct descriptor own_memory = keep_descriptor(memory);
    int files[] = {segment->number, checkpoint.number, own_memory.number};
    size_t bytes = sizeof files - (memory < 0 ? sizeof *files : 0);
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof files)];
    } control = {.header = {CMSG_LEN(bytes), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), files, sizeof files);
    struct msghdr message = {.msg_iov = &(struct iovec){"\n", 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_SPACE(bytes)};
    bool sent = sendmsg(link, &message, MSG_NOSIGNAL) == 1;
    drop_descriptor(&own_memory);
    return sent ? NULL : "its node's relay has hung up";
}

const char *join_relay(const struct descriptor *memory) {
    segment = memory;
    replacements = 0;
    remember_environment();
    checkpoint = new_memory_file("mpiscope-checkpoint");
    relay = identify(new_socket());
    return send_descriptors(relay.number);
}

bool report_no_segment(void) {
    int link = new_socket();
    bool told = (connect_to(link, PRESTARTED_SUFFIX) || connect_to(link, "")) &&
                send(link, "u", 1, MSG_NOSIGNAL) == 1;
    close(link);
    return told;
}

static char checkpoint_state(void) {
    char state = UNREAD;
    return is_ours(&checkpoint) && pread(checkpoint.number, &state, 1, 0) >= 0 ? state
                                                                               : NO_SUCCESSOR;
}

static bool has_hung_up(void) {
    struct pollfd link = {relay.number};
    return is_ours(&relay) && poll(&link, 1, 0) == 1 && (link.revents & POLLHUP) != 0;
}

static void replace_dead_relay(void) {
    if (pthread_mutex_trylock(&replacing) != 0)
        return;
    char state = checkpoint_state();
    if (has_hung_up() && is_ours(segment) && state != NO_SUCCESSOR &&
        replacements < (state == UNREAD ? MOST_WHILE_UNREAD : MOST_REPLACEMENTS)) {
        replacements++;
        int link = new_socket();
        /* Keep the descriptor's number, since other threads may be about to use it. */
        if (send_descriptors(link) == NULL && dup3(link, relay.number, O_CLOEXEC) >= 0)
            relay = identify(relay.number);
        close(link);
    }
    pthread_mutex_unlock(&replacing);
}

static bool tell_relay(const char *letter) {
    return is_ours(&relay) && send(relay.number, letter, 1, MSG_NOSIGNAL | MSG_DONTWAIT) == 1;
}

EXPORT RARE void mpiscope_wake_relay(void) {
    int saved_errno = errno;
    if (!tell_relay("\n") && has_hung_up())
        replace_dead_relay();
    errno = saved_errno;
}

int relay_socket(void) {
    if (has_hung_up())
        replace_dead_relay();
    return is_ours(&relay) && !has_hung_up() && !LOAD(exiting) ? relay.number : -1;
}

size_t receive_from_relay(char *buffer, size_t capacity, int *connection) {
    pthread_mutex_lock(&replacing);
    ssize_t bytes = is_ours(&relay) ? recv(relay.number, buffer, capacity, MSG_DONTWAIT) : 0;
    *connection = replacements;
    pthread_mutex_unlock(&replacing);
    return bytes > 0 ? (size_t)bytes : 0;
}

void forget_relay(void) {
    drop_descriptor(&relay);
    drop_descriptor(&checkpoint);
    /* The thread that may have held the lock does not exist in a forked child. */
    replacing = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

void leave_relay(void) {
    pthread_mutex_lock(&replacing);
    if (is_ours(&relay))
        shutdown(relay.number, SHUT_RDWR);
    drop_descriptor(&relay);
    drop_descriptor(&checkpoint);
    pthread_mutex_unlock(&replacing);
}

/* A batch system kills a relay that a rank has started as soon as the ranks have ended. So the
 * process stays, now that its program is over, until the relay says that the hub has its calls. */
__attribute__((destructor)) static void wait_for_relay_at_exit(void) {
    if (relay_socket() < 0 || !relay_in_job || probe.header == NULL || LOAD(probe.header->rank) < 0)
        return;
    STORE(exiting, true);
    if (tell_relay("x"))
        poll(&(struct pollfd){relay.number, POLLRDHUP}, 1, EXIT_WAIT_MS);
}
