/* Copies a thread's registers and stack for the relay, from a signal handler. The thread may be
 * anywhere, so this takes no lock, and leaves it to the kernel to follow the program's pointers. */
#include "sampler/capture.h"

#include <sys/syscall.h>
#include <sys/uio.h>
#include <ucontext.h>

#include "process/probe.h"
#include "sampler/timers.h"

/* Gives the number of bytes that could be read. */
static size_t copy_safely(pid_t self, void *to, uint64_t from, size_t bytes) {
    struct iovec local = {to, bytes}, remote = {(void *)from, bytes};
    long copied = syscall(SYS_process_vm_readv, self, &local, 1L, &remote, 1L, 0L);
    return copied > 0 ? (size_t)copied : 0;
}

static uint64_t word_at(pid_t self, uint64_t address) {
    uint64_t word_read = 0;
    copy_safely(self, &word_read, address, sizeof word_read);
    return word_read;
}

/* 0 if the thread runs no Python. */
static uint64_t key_of_python(pid_t self, const struct header *header, uint64_t state) {
    if (state != 0 && header->to_holder != 0)
        state = word_at(self, state + header->to_holder);
    uint64_t key = 0, frame = state != 0 ? word_at(self, state + header->to_frame) : 0;
    for (int i = 0; i < KEY_FRAMES && frame != 0; i++) {
        uint64_t words[10] = {0};
        copy_safely(self, words, frame, sizeof words);
        key = hash_with(key, words[header->to_instruction / 8 % 10]);
        frame = words[header->to_previous / 8 % 10];
    }
    return key;
}

static void copy_registers(struct capture *capture, const mcontext_t *machine) {
#if defined(__x86_64__)
    static const uint8_t order[REGISTERS] = {REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI,
                                             REG_RBP, REG_RSP, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                             REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP};
    for (int i = 0; i < REGISTERS; i++)
        capture->registers[i] = (uint64_t)machine->gregs[order[i]];
    capture->pc = (uint64_t)machine->gregs[REG_RIP];
#else
    for (int i = 0; i < STACK_POINTER; i++)
        capture->registers[i] = machine->regs[i];
    capture->registers[STACK_POINTER] = machine->sp;
    capture->pc = machine->pc;
#endif
}

void capture_stack(struct header *header, int tid, const void *context) {
    struct capture *capture = NULL;
    for (int i = 0; capture == NULL && i < (int)SEGMENT_MAX_CAPTURES; i++)
        if (LOAD(header->captured_tids[i]) == tid)
            capture = capture_at(header, i);
    if (capture == NULL || LOAD(capture->tid) != 0)
        return;
    const struct thread *thread = current_thread;
    const struct thread_area *area = thread != NULL ? thread->area : NULL;
    pid_t self = getpid();
    uint64_t state = LOAD(capture->python_state);
    copy_registers(capture, &((const ucontext_t *)context)->uc_mcontext);
    capture->in_mpi = area != NULL && area->depth > 0;
    uint64_t key = capture->in_mpi ? 0 : key_of_python(self, header, state);
    capture->key = key != 0 ? key : key_of_call(area);
    capture->in_python = key != 0;
    /* Neither MPI's frames below a line of Python nor the interpreter's are shown. */
    bool in_interpreter = capture->pc >= header->python_start && capture->pc < header->python_end;
    capture->stack_bytes = 0;
    if (!in_interpreter && !(capture->in_mpi && state != 0))
        capture->stack_bytes = (uint32_t)copy_safely(self, capture->stack,
                                                     capture->registers[STACK_POINTER] - RED_ZONE,
                                                     sizeof capture->stack);
    STORE(capture->tid, tid);
}
