/* Runs the steps of a walk in the agent, which unlike the BPF program can wait for an absent page.
 */
#include "agent/runtimes/walker.h"

#include "shared/base/memory.h"

#define WALK_PART static
#include "agent/runtimes/walker/driver.h"

/* The walk in progress. The driver's functions take no pointers, for the sake of BPF. */
static _Thread_local struct running_walk {
    const struct local_walk *local;
    struct walk_scratch *scratch;
    uint64_t wanted_addr;
    bool has_read_wanted;
} running;

WALK_INLINE struct walk_scratch *walk_scratch(void)
{
    return running.scratch;
}

WALK_INLINE bool walk_copy(uint64_t runtime_addr, void *out, uint32_t size)
{
    struct process_memory *memory = running.local->memory;
    running.has_read_wanted |= runtime_addr == running.wanted_addr;
    if (memory->read(memory, runtime_addr, out, size))
        return true;
    memset(out, 0, size);
    return false;
}

WALK_INLINE bool walk_is_described(uint64_t key)
{
    return functions_find(running.local->functions, key) != NULL;
}

WALK_INLINE void walk_set_described(uint64_t key)
{
    (void)key;
}

WALK_INLINE void walk_send_function(struct walk_scratch *scratch, uint32_t text_bytes)
{
    running.local->visit(running.local->context,
                         cursor_over(&scratch->function, sizeof scratch->function + text_bytes));
}

static struct walk_scratch *start_walk(const struct local_walk *local)
{
    /* Most of the space is never used, so only its start is cleared. */
    struct walk_scratch *scratch = memory_resize(NULL, 1, sizeof *scratch);
    memset(scratch, 0, offsetof(struct walk_scratch, frames));
    scratch->walk.target = *local->target;
    scratch->walk.registers = local->registers;
    scratch->walk.pid = local->pid;
    scratch->seed = local->seed;
    running = (struct running_walk){local, scratch};
    return scratch;
}

void local_walk_thread(const struct local_walk *local, uint64_t thread_pointer, struct buffer *out)
{
    AUTO_FREE struct walk_scratch *scratch = start_walk(local);
    scratch->walk.thread_pointer = thread_pointer;
    walk_thread();
    out->size = 0;
    buffer_append(out, &scratch->stack,
                  sizeof scratch->stack + scratch->stack.frame_count * sizeof(struct walk_frame));
}

uint64_t local_walk_describe(const struct local_walk *local, const struct walk_frame *frame)
{
    AUTO_FREE struct walk_scratch *scratch = start_walk(local);
    struct walk_frame *again = &scratch->walk.frame;
    *again = *frame;
    again->flags = 0;
    running.wanted_addr = frame->key;
    walk_describe();
    bool is_same = running.has_read_wanted || !(frame->flags & WALK_IS_UNREAD);
    return is_same && !(again->flags & WALK_IS_UNREAD) ? again->key : 0;
}
