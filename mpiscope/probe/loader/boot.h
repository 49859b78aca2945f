/* What the preloaded boot library and the core that it picks know of each other. */
#pragma once

#include "loader/objects.h"

struct mpiscope_tool;

/* Tools may register before any MPI is loaded, so the boot library keeps the list. */
struct registration {
    struct registration *next;
    int version;
    char *abi, *name;
    int (*init)(struct mpiscope_tool *);
    /* The core sets this once the tool has been put in the stack, or refused. */
    bool taken;
};

struct boot {
    struct object libmpi;
    struct object internals; /* see loader/libmpi.h */
    const char *directory;   /* where the probe's libraries are */
    bool late;               /* the program was already running */
    const char *relay;
    int generation;
    long ring_records; /* 0 for the default */
    int sample_rate;
    bool checks_buffers;
    struct registration *registrations;
    /* The core sets these. */
    void (*on_registration)(void);
    void (*on_load)(void);
};

/* Exported by the core. Returns NULL, or why it cannot watch. */
typedef const char *core_start(struct boot *boot);
