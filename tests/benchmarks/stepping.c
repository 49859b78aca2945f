/* Counts a thread's instructions by having the processor trap after each, which needs none of the
 * counters that virtual machines hide. */
#include <signal.h>

static volatile long count;

static void on_trap(int number) {
    (void)number;
    count++;
}

/* Gives the count so far. */
long set_stepping(int on) {
    signal(SIGTRAP, on_trap);
    unsigned long trap_flag = 0x100, flags = __builtin_ia32_readeflags_u64();
    __builtin_ia32_writeeflags_u64(on ? flags | trap_flag : flags & ~trap_flag);
    return count;
}
