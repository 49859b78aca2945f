/* The order of the layers. Each change publishes a whole new stack. */
#include <pthread.h>
#include <stdlib.h>

#include "base/map.h"
#include "mpit/recorder_items.h"
#include "process/segment.h"
#include "stack/tools.h"

pthread_mutex_t stack_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static const struct stack empty;
/* No stack is freed, since a call may be on it for as long as it blocks. An order that recurs
 * reuses its stack, so reordering for ever takes bounded memory. */
static struct map stacks;

struct order {
    int count;
    struct {
        struct mpiscope_tool *tool;
        bool enabled;
    } layers[MAX_LAYERS];
};

void reset_stack(void) {
    STORE(probe.stack, &empty);
    map_clear(&stacks);
}

static bool wants(const struct mpiscope_tool *tool, unsigned function) {
    unsigned other_form = functions[function].other_form;
    return tool->hooks[function] != NULL ||
           (other_form != FN_NONE && tool->hooks[other_form] != NULL);
}

static const struct stack *build(const struct order *order) {
    uint64_t key = 0;
    for (int i = 0; i < order->count; i++)
        key = hash_with(key, 2 * order->layers[i].tool->number + order->layers[i].enabled);
    struct stack *stack = map_get(&stacks, key);
    if (stack != NULL || (stack = calloc(1, sizeof *stack)) == NULL)
        return stack;
    stack->count = order->count;
    for (int i = 0; i < order->count; i++) {
        struct mpiscope_tool *tool = stack->tools[i] = order->layers[i].tool;
        uint64_t bit = UINT64_C(1) << i;
        stack->pmpi |= tool->kind == TOOL_PMPI ? bit : 0;
        stack->enabled |= order->layers[i].enabled ? bit : 0;
        for (unsigned function = 0; order->layers[i].enabled && function < FN_COUNT; function++)
            stack->wraps[function] |= wants(tool, function) ? bit : 0;
    }
    map_put(&stacks, key, stack);
    return stack;
}

static void notify_tool(struct mpiscope_tool *tool) {
    if (tool->on_stack_change == NULL)
        return;
    int before = mpiscope_set_internal(INTERNAL_DIRECT);
    tool->on_stack_change(tool);
    mpiscope_set_internal(before);
}

static void note_stack(const struct stack *stack, const struct mpiscope_tool *changed,
                       const char *change) {
    struct note note = begin_note("stack");
    note_number(&note, "ticks", (int64_t)ticks());
    note_number(&note, "tool", changed->number);
    note_text(&note, "change", change);
    note_raw(&note, ",\"layers\":[");
    for (int i = 0; i < stack->count; i++)
        note_raw(&note, "%s[%u,%s]", i > 0 ? "," : "", stack->tools[i]->number,
                 stack->enabled >> i & 1 ? "true" : "false");
    note_raw(&note, "]");
    send_note(&note, false);
}

/* Releases the lock before the tools are notified: they may wait for the GIL, or change the stack.
 */
static bool publish(const struct order *order, struct mpiscope_tool *changed, const char *change) {
    const struct stack *before = probe.stack, *stack = build(order);
    if (stack != NULL && stack != before) {
        STORE(probe.stack, stack);
        note_stack(stack, changed, change);
    }
    pthread_mutex_unlock(&stack_lock);
    if (stack == NULL || stack == before)
        return stack != NULL;
    if (stack->count < before->count)
        mpiscope_retire(changed->name);
    for (int i = 0; i < stack->count; i++)
        notify_tool(stack->tools[i]);
    if (stack->count < before->count)
        notify_tool(changed);
    RAISE(EVENT_STACK_CHANGED, stack->count, 0, 0);
    return true;
}

/* Takes the lock, and gives the present order less one tool. */
static struct order order_without(const struct mpiscope_tool *tool) {
    pthread_mutex_lock(&stack_lock);
    const struct stack *stack = probe.stack;
    struct order order = {0};
    for (int i = 0; i < stack->count; i++) {
        if (stack->tools[i] == tool)
            continue;
        order.layers[order.count].tool = stack->tools[i];
        order.layers[order.count++].enabled = stack->enabled >> i & 1;
    }
    return order;
}

static void place(struct order *order, struct mpiscope_tool *tool, int position, bool enabled) {
    int index = order->count;
    if (position >= 1 && position <= order->count + 1)
        index = position - 1;
    else
        while (index > 0 && !tool->preloaded && order->layers[index - 1].tool->preloaded)
            index--;
    memmove(&order->layers[index + 1], &order->layers[index],
            (size_t)(order->count++ - index) * sizeof *order->layers);
    order->layers[index].tool = tool;
    order->layers[index].enabled = enabled;
}

bool insert_tool(struct mpiscope_tool *tool, int position) {
    struct order order = order_without(tool);
    if (order.count == MAX_LAYERS) {
        pthread_mutex_unlock(&stack_lock);
        return false;
    }
    int before = position_of(tool);
    place(&order, tool, position, before < 0 || probe.stack->enabled >> (before - 1) & 1);
    return publish(&order, tool, before < 0 ? "added" : "moved");
}

/* Adds the instance, or moves it if it is there. */
EXPORT bool mpiscope_place_tool(int number, int position) {
    return tool_numbered(number) != NULL && insert_tool(tool_numbered(number), position);
}

EXPORT bool mpiscope_enable_tool(int number, bool enabled) {
    struct mpiscope_tool *tool = tool_numbered(number);
    struct order order = order_without(tool);
    int position = position_of(tool);
    if (position > 0)
        place(&order, tool, position, enabled);
    return publish(&order, tool, enabled ? "switched on" : "switched off") && position > 0;
}

EXPORT bool mpiscope_remove_tool(int number) {
    struct mpiscope_tool *tool = tool_numbered(number);
    struct order order = order_without(tool);
    return publish(&order, tool, "removed");
}

void remove_tools(void) {
    const struct stack *stack = LOAD(probe.stack);
    STORE(probe.stack, &empty);
    for (int i = 0; i < stack->count; i++) {
        mpiscope_retire(stack->tools[i]->name);
        notify_tool(stack->tools[i]);
    }
}

/* The name of the layer at a position, or NULL past the last one. */
EXPORT const char *mpiscope_layer(int position, int number_kind_and_enabled[3]) {
    const struct stack *stack = LOAD(probe.stack);
    if (position < 1 || position > stack->count)
        return NULL;
    const struct mpiscope_tool *tool = stack->tools[position - 1];
    number_kind_and_enabled[0] = (int)tool->number;
    number_kind_and_enabled[1] = (int)tool->kind;
    number_kind_and_enabled[2] = stack->enabled >> (position - 1) & 1;
    return tool->name;
}
