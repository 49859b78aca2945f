#include "recorder/lock.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>

bool tables_locked, owner_is_inside;
const void *tables_owner;

static pthread_mutex_t changing_owner = PTHREAD_MUTEX_INITIALIZER;
static bool shared;

static bool membarrier(int command) {
    return syscall(SYS_membarrier, command, 0, 0) == 0;
}

static RARE void claim_or_share(void) {
    int saved_errno = errno;
    pthread_mutex_lock(&changing_owner);
    if (!shared && tables_owner == NULL && membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) {
        STORE(tables_owner, &current_thread);
    } else if (!shared) {
        STORE(tables_owner, NULL);
        /* After this the owner has either seen that, or shown that it is inside. */
        membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
        while (LOAD(owner_is_inside))
            sched_yield();
        STORE(shared, true);
    }
    pthread_mutex_unlock(&changing_owner);
    errno = saved_errno;
}

NOINLINE void lock_shared_tables(void) {
    if (UNLIKELY(!LOAD(shared))) {
        claim_or_share();
        lock_tables();
        return;
    }
    while (UNLIKELY(__atomic_exchange_n(&tables_locked, true, __ATOMIC_ACQUIRE)))
        for (int spins = 0; LOAD(tables_locked); spins++)
            if (spins > 200)
                sched_yield();
}
