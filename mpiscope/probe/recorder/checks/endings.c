#include "recorder/checks/endings.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "process/redirect.h"
#include "process/segment.h"
#include "recorder/checks/handles.h"
#include "recorder/checks/uses.h"

/* The headers of glibc 2.17 lack this. */
#ifndef BUS_MCEERR_AO
#define BUS_MCEERR_AO 5
#endif

enum { SIGNAL_STACK_BYTES = 1 << 18 };

static const int fatal_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
static struct sigaction earlier[NSIG];
static bool installed;

static uint64_t progress_so_far(void) {
    uint64_t progress = 0;
    const struct thread_area *area;
    for (uint32_t i = 0; (area = area_at(i)) != NULL; i++)
        progress += LOAD(area->progress);
    return progress;
}

/* One cause leads to others, as when a handler exits, so the first stays unless the rank has gone
 * on since. A signal handler may call this. */
static void record_ending(int cause, int code, const siginfo_t *info) {
    static bool writing;
    if (LOAD(probe.life) < LIFE_JOINED || __atomic_exchange_n(&writing, true, __ATOMIC_ACQUIRE))
        return;
    struct ending *ending = segment_at(SEGMENT_ENDING_OFFSET);
    uint64_t progress = progress_so_far(), now = ticks();
    /* A program may recover from a signal. */
    bool is_recent = now - ending->ticks < LOAD(probe.header->ticks_per_second) * 5;
    /* MPICH's MPI_Abort may return, and the rank run on until the launcher ends it. */
    bool is_final = ending->cause == CAUSE_ABORT || ending->cause == CAUSE_FATAL_ERROR;
    if (ending->cause == CAUSE_UNKNOWN || (ending->progress != progress && !is_final) ||
        (ending->cause == CAUSE_SIGNAL && !is_recent)) {
        const struct thread *thread = current_thread;
        bool is_fault = info != NULL && info->si_code > 0;
        memset(ending, 0, offsetof(struct ending, frames));
        ending->code = code;
        ending->ticks = now;
        ending->address = is_fault && info->si_code != SI_KERNEL ? (intptr_t)info->si_addr : -1;
        ending->progress = progress;
        if ((ending->key = key_in_flight(thread)) != 0) {
            ending->arguments = thread->area->arguments;
            ending->comm = comm_in_flight(thread, ending->key);
        }
        STORE(ending->cause, (uint32_t)cause);
        /* A handler such as faulthandler's raises its signal again. */
        if (info != NULL || (cause == CAUSE_EXIT && LOAD(probe.life) != LIFE_FINALIZED))
            write_stack(ending, info == NULL ? 0 : is_fault || code == SIGABRT ? 1 : 2);
    }
    STORE(writing, false);
}

static void on_signal(int number, siginfo_t *info, void *context);

static bool is_ours_now(int number) {
    struct sigaction now;
    return __sigaction(number, NULL, &now) == 0 && now.sa_sigaction == on_signal;
}

/* It then steps aside, and the kernel delivers the signal again as it would have without us. */
static void on_signal(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    const struct sigaction *next = &earlier[number];
    record_ending(CAUSE_SIGNAL, number, info);
    /* A later handler may have called us, as the one that it replaced. */
    bool is_chained = !is_ours_now(number);
    errno = saved_errno;
    if (is_chained && next->sa_handler != SIG_DFL) {
        next->sa_sigaction(number, info, context);
        return;
    }
    __sigaction(number, next, NULL);
    /* A fault comes again by itself. */
    if (info == NULL || is_chained)
        raise(number);
    else if (info->si_code <= 0 || (number == SIGBUS && info->si_code == BUS_MCEERR_AO))
        syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), number, info);
    errno = saved_errno;
}

/* Without one, no handler runs when the stack has overflowed. */
static void give_signal_stack(void) {
    stack_t stack;
    if (sigaltstack(NULL, &stack) != 0 || !(stack.ss_flags & SS_DISABLE))
        return;
    stack = (stack_t){.ss_size = SIGNAL_STACK_BYTES};
    stack.ss_sp = mmap(NULL, stack.ss_size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack.ss_sp != MAP_FAILED)
        sigaltstack(&stack, NULL);
}

static void on_program_exit(int status, void *context UNUSED) {
    record_ending(CAUSE_EXIT, status & 0xff, NULL);
}

void watch_endings(void) {
    static bool awaits_exit;
    name_constants();
    awaits_exit = awaits_exit || on_exit(on_program_exit, NULL) == 0;
    if (installed)
        return;
    installed = true;
    if (!probe.boot->late)
        give_signal_stack();
    struct sigaction ours = {.sa_sigaction = on_signal,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    for (size_t i = 0; i < sizeof fatal_signals / sizeof *fatal_signals; i++) {
        int number = fatal_signals[i];
        struct sigaction now;
        if (__sigaction(number, NULL, &now) == 0 && now.sa_handler != SIG_IGN &&
            now.sa_sigaction != on_signal)
            __sigaction(number, &ours, &earlier[number]);
    }
}

void begin_abort(struct call *call UNUSED, int code) {
    record_ending(CAUSE_ABORT, code, NULL);
    if (probe.python != NULL && probe.python->has_frame())
        call_agent("abort", 0, NULL);
}

/* An error handler of our own would change what the library prints, and what the program can ask
 * for. So we look in where the library's own handler begins to end the job. */
static void on_fatal_error(int code, const char *text) {
    struct thread *thread = current_thread;
    uint64_t key = is_watched() ? key_in_flight(thread) : 0;
    if (key == 0 || (key & 0xffff) == FN_Abort)
        return;
    report_fatal_error(thread, key, code, text);
    if (abi_error_class(code) == MPI_ERR_TRUNCATE)
        count_truncated_receive(thread);
    record_ending(CAUSE_FATAL_ERROR, abi_error_class(code), NULL);
}

static void look_for_last_words(const char *text, FILE *stream) {
    if (stream == stderr && text != NULL && strncmp(text, "Abort(", 6) == 0)
        on_fatal_error(strstr(text, "Fatal error") != NULL ? atoi(text + 6) : MPI_ERR_INTERN, text);
}

static int put_last_words(const char *text, FILE *stream) {
    look_for_last_words(text, stream);
    return fputs(text, stream);
}

int __fprintf_chk(FILE *stream, int flag, const char *format, ...);
int __vfprintf_chk(FILE *stream, int flag, const char *format, va_list arguments);

/* Intel's compiler leaves the same statement as an fprintf. */
static int print_last_words(FILE *stream, int flag, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (strcmp(format, "%s") == 0)
        look_for_last_words(va_arg(arguments, const char *), stream);
    va_end(arguments);
    va_start(arguments, format);
    int printed = __vfprintf_chk(stream, flag, format, arguments);
    va_end(arguments);
    return printed;
}

static const void *find_open_mpi_abort(void) {
    return object_lookup(&probe.boot->internals, "ompi_mpi_abort");
}

static int abort_open_mpi(void *comm, int code) {
#ifdef ABI_MPI_ABI
    on_fatal_error(abi_code_from_open_mpi(code), NULL);
#else
    on_fatal_error(code, NULL);
#endif
    return ((int (*)(void *, int))find_open_mpi_abort())(comm, code);
}

static void redirect_fatal_function(bool to_ours) {
    const struct {
        const char *name;
        const void *theirs, *ours;
    } by_vendor[] =
        {
            [VENDOR_MPICH] = {"fputs", (const void *)fputs, (const void *)put_last_words},
            [VENDOR_OPEN_MPI] = {"ompi_mpi_abort", find_open_mpi_abort(),
                                 (const void *)abort_open_mpi},
            [VENDOR_INTEL] = {"__fprintf_chk", (const void *)__fprintf_chk,
                              (const void *)print_last_words},
        },
      *hook = &by_vendor[probe.vendor];
    if (hook->theirs != NULL)
        redirect_function(&probe.boot->internals, hook->name, to_ours ? hook->theirs : hook->ours,
                          to_ours ? hook->ours : hook->theirs);
}

void watch_fatal_errors(void) {
    redirect_fatal_function(true);
}

void stop_watching_endings(void) {
    redirect_fatal_function(false);
    for (size_t i = 0; installed && i < sizeof fatal_signals / sizeof *fatal_signals; i++)
        if (is_ours_now(fatal_signals[i]))
            __sigaction(fatal_signals[i], &earlier[fatal_signals[i]], NULL);
    installed = false;
}
