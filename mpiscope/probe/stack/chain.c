#include "stack/chain.h"

/* Reading the clock costs more than passing through a layer, so a quick layer is timed on one call
 * in about this many, which then stands for them all. Slow and rare layers are always timed. */
enum { MEAN_PERIOD = 256, SLOW_TICKS = 4000, ALWAYS_TIMED_CALLS = 256 };

static uint64_t layers_for_internal_call(struct thread *thread, unsigned function) {
    const struct stack *stack = thread->stack = LOAD(probe.stack);
    uint64_t layers = stack->wraps[function];
    /* The executor's calls must not show in the output of tools that cannot tell them apart. */
    return thread->internal == INTERNAL_LOADING ? layers : layers & ~stack->pmpi;
}

static inline uint64_t layers_left(struct thread *thread, unsigned function) {
    if (LIKELY(thread->cursor != 0)) {
        uint64_t layers = thread->stack->wraps[function] & UINT64_MAX << (thread->cursor - 1);
        return LIKELY(thread->internal != INTERNAL_THROUGH_TOOLS) ? layers
                                                                  : layers & ~thread->stack->pmpi;
    }
    return thread->internal >= INTERNAL_THROUGH_TOOLS && probe.life >= LIFE_ATTACHED
               ? layers_for_internal_call(thread, function)
               : 0;
}

static inline struct layer_counts *counts_of(const struct thread *thread,
                                             const struct mpiscope_tool *tool) {
    bool counted = thread->layers != NULL && thread->internal == INTERNAL_NO;
    return LIKELY(counted) ? &thread->layers[tool->number] : NULL;
}

static inline void count_layer_call(struct step *step, const struct mpiscope_tool *tool) {
    struct layer_counts *counts = counts_of(step->thread, tool);
    if (UNLIKELY(counts == NULL))
        return;
    counts->calls++;
    if (LIKELY(counts->countdown-- > 1))
        return;
    counts->countdown = 1;
    step->sampled = counts;
    step->below = 0;
    step->thread->below_ticks = &step->below;
}

void enter_layer(struct step *step, unsigned function) {
    struct thread *thread = step->thread = current_thread;
    step->tool = NULL;
    step->function = probe.real[function];
    if (UNLIKELY(thread == NULL))
        return;
    uint64_t layers = layers_left(thread, function);
    step->called = function;
    /* The recorder's cursor lasts for this one call. */
    step->cursor_before = thread->cursor > 1 ? thread->cursor : 0;
    step->internal_before = thread->internal;
    step->stack = thread->stack;
    step->below_before = thread->below_ticks;
    step->sampled = NULL;
    thread->below_ticks = NULL;

    if (layers == 0) {
        /* What the library calls back is the program again, or an internal call past the tools. */
        thread->cursor = 0;
        thread->internal = thread->internal != INTERNAL_NO ? INTERNAL_DIRECT : INTERNAL_NO;
    } else {
        int layer = __builtin_ctzll(layers);
        struct mpiscope_tool *tool = thread->stack->tools[layer];
        thread->cursor = (uint8_t)(layer + 2);
        step->function = tool->run == NULL ? tool->hooks[function] : NULL;
        step->tool = step->function != NULL && tool->kind == TOOL_C ? tool : NULL;
        if (LIKELY(tool->hooks[function] != NULL))
            count_layer_call(step, tool);
    }
    step->start = UNLIKELY(step->sampled != NULL || step->below_before != NULL) ? ticks() : 0;
}

void finish_timing(struct step *step) {
    uint64_t elapsed = ticks() - step->start;
    struct layer_counts *counts = step->sampled;
    if (step->below_before != NULL)
        *step->below_before += elapsed;
    if (counts == NULL || step->thread->attachment != probe.attachment)
        return;
    uint64_t own = elapsed > step->below ? elapsed - step->below : 0;
    counts->self_ticks += own * (counts->period != 0 ? counts->period : 1);
    /* The period varies so as not to fall in step with the program's loop. */
    uint32_t random = step->thread->random = step->thread->random * 1664525 + 1013904223;
    bool always = own >= SLOW_TICKS || counts->calls < ALWAYS_TIMED_CALLS;
    counts->countdown = counts->period = always ? 1 : 1 + (random >> 16) % (2 * MEAN_PERIOD);
}

/* The layer wraps only the function's other form. */
static word run_in_other_form(struct step *step, struct mpiscope_tool *tool, word *arguments) {
    struct thread *thread = step->thread;
    struct conversion conversion;
    if (!convert_arguments(&conversion, step->called, arguments)) {
        struct layer_counts *counts = counts_of(thread, tool);
        if (counts != NULL)
            counts->passed_by++;
        return functions[step->called].invoke(arguments);
    }
    thread->cursor--;
    word result = functions[functions[step->called].other_form].invoke(conversion.arguments);
    finish_conversion(&conversion, (int)result);
    return result;
}

word run_generic_layer(struct step *step, word *arguments) {
    struct mpiscope_tool *tool = step->stack->tools[step->thread->cursor - 2];
    if (tool->hooks[step->called] == NULL)
        return run_in_other_form(step, tool, arguments);
    return tool->run(tool, step->called, arguments);
}
