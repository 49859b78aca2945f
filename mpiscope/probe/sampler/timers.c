#include "sampler/timers.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

#include "process/probe.h"
#include "sampler/capture.h"

/* glibc keeps this signal for pthread_cancel, so a program cannot block, handle, reset or wait for
 * it. glibc's own handler ignores any that a timer has sent. */
enum { TIMER_SIGNAL = 32, FIRST_PERIOD_NS = 10000000, LEAST_DELAY_NS = 100000 };

/* As the kernel takes it. glibc's sigaction refuses this signal. */
struct action {
    union {
        void (*handler)(int, siginfo_t *, void *);
        uintptr_t address;
    };
    unsigned long flags;
    void (*restorer)(void);
    uint64_t mask;
};

#if defined(__x86_64__)
enum { HAS_RESTORER = 0x04000000, FIRST_MINOR_OF_5 = 10 };
/* Unwinders and debuggers know a signal's frame by these very instructions. */
__asm__(".pushsection .text\n nop\n.globl return_from_signal\n.hidden return_from_signal\n"
        "return_from_signal: movq $15, %rax\n syscall\n.popsection");
__attribute__((visibility("hidden"))) void return_from_signal(void);
#else
enum { HAS_RESTORER = 0, FIRST_MINOR_OF_5 = 16 };
#define return_from_signal NULL
#endif

static struct timer {
    int tid, id;
} timers[SEGMENT_MAX_CAPTURES];
/* Never NULL again, unlike the probe's: a handler may outlast a detach. */
static struct header *header;
static struct action earlier;
static bool running;
/* Guards `timers`. Nobody waits for it: whoever finds it taken leaves the work for a later time. */
static bool busy;
static uint32_t served_version;

static bool try_lock(void) {
    return !__atomic_exchange_n(&busy, true, __ATOMIC_ACQUIRE);
}

/* For one signal only, so that they end by themselves if the handler is ever replaced. It is aimed
 * at the sampler's next pass, so that each pass finds one new capture. */
static void arm(const struct timer *timer) {
    uint64_t period_ns = LOAD(header->period_ns);
    period_ns = period_ns != 0 ? period_ns : FIRST_PERIOD_NS;
    uint64_t ns = LOAD(header->next_pass_ns) - monotonic_ns();
    /* A timer that is due at once would fire in the handler. */
    if (ns < LEAST_DELAY_NS || ns > 2 * period_ns)
        ns = period_ns / 2 + spread(ticks()) % period_ns;
    struct itimerspec once = {.it_value = {(time_t)(ns / 1000000000), (long)(ns % 1000000000)}};
    syscall(SYS_timer_settime, timer->id, 0, &once, NULL);
}

static void delete_timer(struct timer *timer) {
    syscall(SYS_timer_delete, timer->id);
    timer->tid = 0;
}

/* The timer of a thread that has ended is gone but for its number. */
static void delete_unused_timers(void) {
    for (struct timer *timer = timers; timer < timers + SEGMENT_MAX_CAPTURES; timer++)
        if (timer->tid != 0 && syscall(SYS_tgkill, getpid(), timer->tid, 0) != 0)
            delete_timer(timer);
}

static void add_timer(int tid) {
    struct timer *unused = NULL;
    for (struct timer *timer = timers; timer < timers + SEGMENT_MAX_CAPTURES; timer++) {
        if (timer->tid == tid)
            return;
        unused = unused == NULL && timer->tid == 0 ? timer : unused;
    }
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID,
                             .sigev_signo = TIMER_SIGNAL,
                             .sigev_value.sival_ptr = unused,
                             ._sigev_un._tid = tid};
    /* The number of a thread's CPU clock, as pthread_getcpuclockid makes it. */
    clockid_t clock = (clockid_t)(~(unsigned)tid << 3 | 6);
    if (unused != NULL && syscall(SYS_timer_create, clock, &event, &unused->id) == 0) {
        STORE(unused->tid, tid);
        arm(unused);
    }
}

void add_own_timer(void) {
    if (LOAD(running) && try_lock()) {
        add_timer((int)syscall(SYS_gettid));
        STORE(busy, false);
    }
}

EXPORT void mpiscope_update_timers(void) {
    if (!LOAD(running) || LOAD(header->captured_version) == LOAD(served_version) || !try_lock())
        return;
    STORE(served_version, LOAD(header->captured_version));
    delete_unused_timers();
    for (size_t i = 0; i < SEGMENT_MAX_CAPTURES; i++) {
        int tid = LOAD(header->captured_tids[i]);
        if (tid > 0)
            add_timer(tid);
    }
    STORE(busy, false);
}

static bool is_handler(const struct action *action) {
    return action->address > (uintptr_t)SIG_IGN;
}

static void on_signal(int number, siginfo_t *info, void *context) {
    const struct timer *timer = info->si_value.sival_ptr;
    if (info->si_code != SI_TIMER || (uintptr_t)timer - (uintptr_t)timers >= sizeof timers) {
        if (is_handler(&earlier))
            earlier.handler(number, info, context);
    } else if (LOAD(running)) {
        int saved_errno = errno;
        mpiscope_update_timers();
        capture_stack(header, LOAD(timer->tid), context);
        arm(timer);
        errno = saved_errno;
    }
}

/* It stays for good: a signal that is on its way at a detach would otherwise end the process. It
 * blocks no signal, since the kernel would give those to another thread meanwhile. */
static bool install_handler(void) {
    static bool installed;
    struct action ours = {.handler = on_signal,
                          .flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK | SA_NODEFER | HAS_RESTORER,
                          .restorer = return_from_signal};
    installed = installed ||
                syscall(SYS_rt_sigaction, TIMER_SIGNAL, &ours, &earlier, sizeof ours.mask) == 0;
    return installed;
}

/* Older kernels may send the signal while a system call is under way, and so make it fail. Newer
 * ones wait until the thread returns from the kernel (POSIX_CPU_TIMERS_TASK_WORK). */
static bool timers_spare_system_calls(void) {
    struct utsname system;
    char *rest;
    long major = uname(&system) == 0 ? strtol(system.release, &rest, 10) : 0;
    return major > 5 || (major == 5 && strtol(rest + 1, NULL, 10) >= FIRST_MINOR_OF_5);
}

static void describe_python(void *(*main_interpreter)(void)) {
    struct object python;
    if (main_interpreter == NULL || !object_at((const void *)main_interpreter, &python))
        return;
    for (size_t i = 0; i < python.header_count; i++) {
        uint64_t start = python.base + python.headers[i].p_vaddr;
        if (python.headers[i].p_type == PT_LOAD && python.headers[i].p_flags & PF_X) {
            header->python_start = header->python_start != 0 ? header->python_start : start;
            header->python_end = start + python.headers[i].p_memsz;
        }
    }
    header->python_version = PYTHON_VERSION_BUILT;
    header->python_code_type = (uintptr_t)dlsym(RTLD_DEFAULT, "PyCode_Type");
    header->python_interpreter = (uintptr_t)main_interpreter();
}

void start_sampling(void) {
    STORE(header, probe.header);
    if (header->sample_rate == 0)
        return;
    if (probe.is_python_program)
        describe_python(dlsym(RTLD_DEFAULT, "PyInterpreterState_Main"));
    STORE(header->is_sampled, true);
    if (!timers_spare_system_calls() || !install_handler())
        return;
    served_version = 0;
    STORE(running, true);
    add_own_timer();
    /* In Python the agent looks after new threads. */
    if (!probe.is_python_program && !probe.boot->late)
        follow_new_threads();
}

void stop_sampling(void) {
    STORE(running, false);
    if (!try_lock())
        return;
    for (struct timer *timer = timers; timer < timers + SEGMENT_MAX_CAPTURES; timer++)
        if (timer->tid != 0)
            delete_timer(timer);
    STORE(busy, false);
}

void forget_timers(void) {
    running = busy = false;
    memset(timers, 0, sizeof timers);
}
