/* How to get from a frame of compiled code to its caller's, by the code's unwind tables. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* What a frame's top, which is the stack pointer before it was called, is found from. */
enum frame_base {
    BASE_UNKNOWN,
    BASE_NONE, /* the thread's outermost frame */
    BASE_STACK_POINTER,
    BASE_FRAME_POINTER, /* as in every frame whose size varies */
    /* The frame has aligned the stack, and keeps its top in a word near its frame pointer. The
     * caller's frame pointer is the word that its own points at. */
    BASE_STORED,
};

/* The return address is the word below the top. */
struct frame_rule {
    enum frame_base base;
    int32_t offset;
    /* From the top to the caller's frame pointer. 0 if the frame has left that in its register. */
    int32_t saved_frame_pointer;
};

/* `address` must be a return address on the calling thread's stack. This takes microseconds. */
struct frame_rule find_frame_rule(const void *address);
