/* Writes the stack of a thread that is ending its process. The heap may be spoiled or locked, so
 * this allocates nothing. One thread at a time comes here. */
#include <limits.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unwind.h>

#include "recorder/checks/endings.h"

enum { MOST_NATIVE_FRAMES = 100 };

static struct ending *ending;
static sigjmp_buf escape;
static long reader;
static int native_frames, signal_frames_left;
static uint32_t python_bytes;
static char program[PATH_MAX];

static void write_frame(const char *file, const char *function, uint64_t number) {
    char digits[24], *first = digits + sizeof digits - 1;
    for (*first = '\0'; number != 0 || *first == '\0'; number /= 10)
        *--first = (char)('0' + number % 10);
    const char *texts[] = {file, function, first};
    /* Python's frames come first, and must leave room for the others. */
    size_t end = ending->frame_bytes, room = sizeof ending->frames / (*function != '\0' ? 2 : 1);
    for (int i = 0; i < 3; i++) {
        size_t bytes = strlen(texts[i]) + 1;
        if (end + bytes > room)
            return;
        memcpy(ending->frames + end, texts[i], bytes);
        end += bytes;
    }
    STORE(ending->frame_bytes, (uint32_t)end);
}

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *context, void *state UNUSED) {
    int is_interrupted = 0;
    uintptr_t address = _Unwind_GetIPInfo(context, &is_interrupted);
    if (is_interrupted && signal_frames_left-- > 0)
        STORE(ending->frame_bytes, python_bytes);
    struct object object;
    if (object_at((const void *)address, &object))
        write_frame(object.path[0] != '\0' ? object.path : program, "",
                    address - object.base + (uintptr_t)is_interrupted);
    return ++native_frames < MOST_NATIVE_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* Another thread's fault comes again, by which time its own handler is back. */
static void give_up(int number UNUSED) {
    if (syscall(SYS_gettid) == reader)
        siglongjmp(escape, 1);
}

static void read_guarded(void (*read_frames)(void)) {
    struct sigaction guard = {.sa_handler = give_up, .sa_flags = SA_ONSTACK}, segv, bus;
    sigset_t faults, mask;
    sigemptyset(&faults);
    sigaddset(&faults, SIGSEGV);
    sigaddset(&faults, SIGBUS);
    __sigaction(SIGSEGV, &guard, &segv);
    __sigaction(SIGBUS, &guard, &bus);
    sigprocmask(SIG_UNBLOCK, &faults, &mask);
    if (sigsetjmp(escape, 1) == 0)
        read_frames();
    sigprocmask(SIG_SETMASK, &mask, NULL);
    __sigaction(SIGSEGV, &segv, NULL);
    __sigaction(SIGBUS, &bus, NULL);
}

static void read_python_frames(void) {
    probe.python->each_frame(write_frame);
}

static void read_native_frames(void) {
    _Unwind_Backtrace(visit_frame, NULL);
}

void write_stack(struct ending *into, int signal_frames) {
    ending = into;
    reader = syscall(SYS_gettid);
    native_frames = 0;
    signal_frames_left = signal_frames;
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0)
        program[0] = '\0';
    if (probe.python != NULL)
        read_guarded(read_python_frames);
    python_bytes = ending->frame_bytes;
    read_guarded(read_native_frames);
}
