/* Timers on the threads' CPU time, whose signal captures a running thread's native stack. */
#pragma once

struct header;

/* Tells the relay's sampler to begin, and gives the calling thread a timer. */
void start_sampling(void);
void stop_sampling(void);
/* In a forked child, which has none of its parent's timers. */
void forget_timers(void);

/* Gives a timer to each thread that the relay has asked for. A signal handler may call it. */
void mpiscope_update_timers(void);
void add_own_timer(void);

/* capture.c: from the signal handler. */
void capture_stack(struct header *header, int tid, const void *context);

/* new_threads.c: has the threads that the program starts from now on call add_own_timer. */
void follow_new_threads(void);
