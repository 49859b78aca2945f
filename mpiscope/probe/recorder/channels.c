#include "recorder/channels.h"

#include <stdlib.h>
#include <string.h>

#include "process/segment.h"

/* Other ranks may still wait for what was sent on a communicator that this one has freed, so the
 * counts of its channels stay for a while. The relay reads them whenever the rank stands still. */
enum { MOST_RETIRED = 256 };

static struct channel *channels, *free_list;
static struct channel *retired[MOST_RETIRED];
static uint32_t next_retired;

void reset_channels(void) {
    channels = free_list = NULL;
    memset(retired, 0, sizeof retired);
}

RARE struct channel *add_channel(struct comm *comm, int peer, int tag) {
    if (channels == NULL)
        channels = calloc(SEGMENT_MAX_CHANNELS, sizeof *channels);
    struct channel *channel = free_list;
    uint32_t used = probe.header->channels_used;
    if (channel != NULL) {
        free_list = channel->next;
    } else if (channels != NULL && used < SEGMENT_MAX_CHANNELS) {
        channel = &channels[used];
        STORE(probe.header->channels_used, used + 1);
    } else {
        count_loss(LOST_CHANNELS);
        /* A channel that gets its place later would start counting in mid-stream. */
        comm->out_of_channels = true;
        return NULL;
    }
    struct channel_counts *all_counts = segment_at(SEGMENT_CHANNELS_OFFSET);
    *channel = (struct channel){.counts = &all_counts[channel - channels]};
    *channel->counts = (struct channel_counts){.comm = comm->number, .peer = peer, .tag = tag};
    return channel;
}

static void free_channel(struct channel *channel) {
    if (channel == NULL)
        return;
    channel->counts->comm = 0;
    channel->next = free_list;
    free_list = channel;
}

struct channel *find_channel(struct comm *comm, int rank, int tag) {
    uint64_t key = (uint64_t)rank << 32 | (uint32_t)tag;
    struct channel *channel = map_get(&comm->channels, key);
    if (LIKELY(channel != NULL) || (unsigned)rank >= (unsigned)comm->peer_count || tag < 0)
        return channel;
    if (comm->out_of_channels) {
        count_loss(LOST_CHANNELS);
        return NULL;
    }
    channel = add_channel(comm, job_rank(comm, rank), tag);
    if (channel != NULL && !map_put(&comm->channels, key, channel)) {
        free_channel(channel);
        comm->out_of_channels = true;
        return NULL;
    }
    return channel;
}

void mark_counts_unverified(struct comm *comm) {
    if (comm != NULL && comm->collectives != NULL)
        comm->collectives->counts->unverified = 1;
}

static void retire_channel(struct channel *channel) {
    if (channel == NULL)
        return;
    struct channel **oldest = &retired[next_retired++ % MOST_RETIRED];
    free_channel(*oldest);
    *oldest = channel;
}

RARE void retire_channels(struct comm *comm) {
    /* This one goes first, so that it is there only while all of the communicator's counts are. */
    retire_channel(comm->collectives);
    for (size_t i = 0; i < comm->channels.capacity; i++)
        retire_channel(comm->channels.entries[i].value);
    map_clear(&comm->channels);
    comm->collectives = NULL;
}
