#include "segment.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

/* MADV_POPULATE_WRITE, which older headers lack. */
enum { POPULATE_WRITE = 23 };
enum { DEFAULT_RING = 1 << 17, SMALLEST_RING = 16, LARGEST_RING = 1 << 24 };

/* The segment has no name, so nothing is left behind however the job ends. */
static int memory = -1, relay = -1;
static ino_t memory_inode, relay_inode;
static struct lane *lanes[SEGMENT_MAX_LANES];
static uint32_t lane_count, ring_records;
static uint64_t lane_bytes;

static ino_t inode_of(int file) {
    struct stat status;
    return fstat(file, &status) == 0 ? status.st_ino : 0;
}

/* Keeps the numbers that the program's own files get as they would be. */
static int move_aside(int file) {
    int moved = file >= 0 ? fcntl(file, F_DUPFD_CLOEXEC, 700) : -1;
    if (moved < 0)
        return file;
    close(file);
    return moved;
}

/* The program may have closed our descriptor, and opened something else in its place. */
static void close_if_ours(int *file, ino_t inode) {
    if (*file >= 0 && inode_of(*file) == inode)
        close(*file);
    *file = -1;
}

static void *extend(uint64_t offset, uint64_t bytes) {
    /* Passing the limit on file sizes would raise SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || offset + bytes > limit.rlim_cur ||
        inode_of(memory) != memory_inode || ftruncate(memory, (off_t)(offset + bytes)) != 0)
        return NULL;
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, (off_t)offset);
    if (mapped == MAP_FAILED)
        return NULL;
    madvise(mapped, bytes, MADV_DONTDUMP);
    return mapped;
}

static bool hand_to_relay(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s", probe.boot->relay);
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    relay = move_aside(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    relay_inode = inode_of(relay);

    /* Anyone can listen on an abstract name, so see who does. */
    struct ucred owner;
    socklen_t owner_bytes = sizeof owner;
    if (connect(relay, (struct sockaddr *)&address, length) != 0 ||
        getsockopt(relay, SOL_SOCKET, SO_PEERCRED, &owner, &owner_bytes) != 0 ||
        owner.uid != geteuid())
        return false;

    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof memory)];
    } control = {.header = {CMSG_LEN(sizeof memory), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &memory, sizeof memory);
    struct msghdr message = {.msg_iov = &(struct iovec){"\n", 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    return sendmsg(relay, &message, MSG_NOSIGNAL) == 1;
}

const char *open_segment(void) {
    long wanted = probe.boot->ring_records > 0 ? probe.boot->ring_records : DEFAULT_RING;
    for (ring_records = SMALLEST_RING; ring_records < wanted && ring_records < LARGEST_RING;)
        ring_records *= 2;
    lane_bytes = SEGMENT_RING_OFFSET + ring_records * sizeof(struct record);
    lane_bytes = (lane_bytes + SEGMENT_PAGE_BYTES - 1) & -SEGMENT_PAGE_BYTES;
    lane_count = 0;

    memory = move_aside(memfd_create("mpiscope", MFD_CLOEXEC));
    memory_inode = inode_of(memory);
    struct header *header = memory >= 0 ? extend(0, SEGMENT_LANES_OFFSET) : NULL;
    if (header == NULL) {
        abandon_segment();
        return "there is no shared memory for it; see ulimit -f and -v";
    }
    fchmod(memory, 0600);
    *header = (struct header){.magic = SEGMENT_MAGIC,
                              .version = SEGMENT_VERSION,
                              .generation = probe.boot->generation,
                              .rank = -1,
                              .thread_level = -1,
                              .lane_bytes = lane_bytes,
                              .start_ticks = ticks()};
    if (!hand_to_relay()) {
        munmap(header, SEGMENT_LANES_OFFSET);
        abandon_segment();
        return "no relay of this run is listening on this node";
    }
    STORE(probe.header, header);
    return NULL;
}

void abandon_segment(void) {
    close_if_ours(&memory, memory_inode);
    close_if_ours(&relay, relay_inode);
}

/* Another thread may be in the middle of a write, so the addresses stay valid. */
static void release(void *mapped, uint64_t bytes) {
    mmap(mapped, bytes, PROT_READ | PROT_WRITE,
         MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void close_segment(void) {
    STORE(probe.header->phase, PHASE_DETACHED);
    for (uint32_t i = 0; i < lane_count; i++)
        release(lanes[i], lane_bytes);
    release(probe.header, SEGMENT_LANES_OFFSET);
    if (inode_of(relay) == relay_inode)
        shutdown(relay, SHUT_RDWR);
    abandon_segment();
}

bool add_lane(struct thread *thread) {
    struct lane *lane = lane_count < SEGMENT_MAX_LANES
                            ? extend(SEGMENT_LANES_OFFSET + lane_count * lane_bytes, lane_bytes)
                            : NULL;
    if (lane == NULL)
        return false;
    /* Further threads get smaller rings, to bound the memory of a program that has many. */
    bool smaller = lane_count > 0 && probe.boot->ring_records <= 0;
    lane->ring_records = smaller ? ring_records / 4 : ring_records;
    thread->lane = lane;
    thread->lane_number = lane_count;
    thread->ring_mask = lane->ring_records - 1;
    thread->layers = (struct layer_counts *)((char *)lane + SEGMENT_LAYERS_OFFSET);
    thread->slots = (struct slot *)((char *)lane + SEGMENT_SLOTS_OFFSET);
    thread->ring = (struct record *)((char *)lane + SEGMENT_RING_OFFSET);
    /* Faulting the first ring in at once costs a third of doing so page by page, during calls.
     * Older kernels refuse, and lose only that. */
    if (lane_count == 0 && ring_records <= DEFAULT_RING)
        madvise(thread->ring, ring_records * sizeof(struct record), POPULATE_WRITE);
    lanes[lane_count++] = lane;
    STORE(probe.header->lanes, lane_count);
    return true;
}

struct lane *lane_at(uint32_t number) {
    return number < LOAD(probe.header->lanes) ? lanes[number] : NULL;
}

EXPORT int mpiscope_relay_socket(void) {
    return inode_of(relay) == relay_inode ? relay : -1;
}

EXPORT RARE void mpiscope_wake_relay(void) {
    int saved_errno = errno;
    send(mpiscope_relay_socket(), "\n", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    errno = saved_errno;
}
