/* For ThreadSanitizer. Threads call MPI and come and go, while one changes the stack under them
 * and another follows their rings as the relay does. The test gives the segment's layout. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <mpiscope_tool.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { CALLERS = 3, LIVES = 4, ROUNDS = 500, TOOLS = 3 };

static void *core;
static bool done;
static long hooked, records_read, changes;

#define CORE(returns, name, ...) ((returns (*)(__VA_ARGS__))dlsym(core, "mpiscope_" #name))

static bool is_done(void) {
    sched_yield();
    return __atomic_load_n(&done, __ATOMIC_RELAXED);
}

static MPISCOPE_HOOK_Send(count_send) {
    __atomic_fetch_add(&hooked, 1, __ATOMIC_RELAXED);
    return MPISCOPE_NEXT(tool, Send)(buf, count, datatype, dest, tag, comm);
}

static int init(mpiscope_tool *tool) {
    return MPISCOPE_INTERCEPT(tool, Send, count_send);
}

MPISCOPE_TOOL("counting", init)

static void *call(void *number) {
    int tag = (int)(intptr_t)number, got, flag;
    for (int round = 0; round < ROUNDS; round++) {
        /* These take no lock, which would order the threads and so hide a race. */
        for (int i = 0; i < 8; i++)
            MPI_Send(&round, 1, MPI_INT, MPI_PROC_NULL, tag, MPI_COMM_WORLD);
        MPI_Request requests[2];
        MPI_Iprobe(0, tag, MPI_COMM_SELF, &flag, MPI_STATUS_IGNORE);
        MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_SELF, &requests[0]);
        MPI_Isend(&round, 1, MPI_INT, 0, tag, MPI_COMM_SELF, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        sched_yield();
    }
    return NULL;
}

static void *change_stack(void *unused) {
    for (int turn = 0; turn < 300 && !is_done(); turn++) {
        char text[64], problem[1024];
        int numbers[TOOLS];
        uint64_t sums[3];
        for (int i = 0; i < TOOLS; i++) {
            snprintf(text, sizeof text, "%s:name=t%d", i == 0 ? "sync_sends" : "counting", i);
            numbers[i] = CORE(int, prepare_tool, char *, char *)(text, problem);
            assert(numbers[i] >= 0 && CORE(bool, place_tool, int, int)(numbers[i], 1));
            CORE(bool, enable_tool, int, bool)(numbers[0], turn % 2);
            sched_yield();
        }
        CORE(bool, place_tool, int, int)(numbers[0], 1);
        CORE(void, enter_context, uint32_t, uint64_t *)(0, sums);
        for (int i = 0; i < TOOLS; i++) {
            sched_yield();
            changes += CORE(bool, remove_tool, int)(numbers[i]);
        }
    }
    return unused;
}

/* The rings are too large to wrap, so whatever is below a head must be finished. */
static void *read_rings(void *unused) {
    uint64_t tails[MAX_AREAS] = {0};
    for (bool last = false; !last;) {
        last = is_done();
        FILE *maps = fopen("/proc/self/maps", "r");
        char line[4096], *area, *end;
        for (size_t offset; fgets(line, sizeof line, maps) != NULL;) {
            if (strstr(line, "memfd:mpiscope") == NULL ||
                sscanf(line, "%p-%p %*s %zx", (void **)&area, (void **)&end, &offset) != 3 ||
                offset < AREAS_OFFSET)
                continue;
            uint64_t *tail = &tails[(offset - AREAS_OFFSET) / (size_t)(end - area)];
            uint64_t head = __atomic_load_n((uint64_t *)(area + HEAD_OFFSET), __ATOMIC_ACQUIRE);
            for (; *tail < head; ++*tail, records_read++)
                for (int byte = 0; byte < RECORD_BYTES; byte += 4)
                    *(volatile uint32_t *)(area + RING_OFFSET + *tail * RECORD_BYTES + byte);
        }
        fclose(maps);
    }
    return unused;
}

int main(void) {
    int level;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &level);
    core = dlopen(CORE(char *, core_path, void)(), RTLD_NOW);
    pthread_t callers[CALLERS], changer, reader;
    pthread_create(&changer, NULL, change_stack, NULL);
    pthread_create(&reader, NULL, read_rings, NULL);
    for (int life = 0; life <= LIVES; life++) {
        for (intptr_t i = 0; i < CALLERS; i++) {
            if (life > 0)
                pthread_join(callers[i], NULL);
            if (life < LIVES)
                pthread_create(&callers[i], NULL, call, (void *)i);
        }
    }
    __atomic_store_n(&done, true, __ATOMIC_RELAXED);
    pthread_join(changer, NULL);
    pthread_join(reader, NULL);
    printf("%d %ld %ld %ld\n", CALLERS * LIVES * ROUNDS, hooked, records_read, changes);
    return MPI_Finalize();
}
