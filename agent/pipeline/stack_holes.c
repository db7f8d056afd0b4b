/* A copy also ends early at the top of its stack, and what lies beyond must not be touched. Only
 * /proc/PID/maps tells the two apart, so short copies wait, and share one read for each process. */
#include "agent/pipeline/stack_holes.h"

#include <ctype.h>
#include <sys/uio.h>

#include "agent/process/proc_maps.h"
#include "shared/base/clock.h"
#include "shared/base/text.h"

#define PAGE_BYTES (4 * KIB) /* The smallest page of any architecture. */
/* Time without filling counts toward later pauses, up to this much. A new process shows its holes
 * in a burst, and each of its samples is cut short until they are filled. */
#define SAVED_PAUSE_NS (30 * NS_PER_S)

enum {
    MAX_SEEN = 1 << 13,
    MAX_WAITING = 256,
    /* Go's stacks lie in its heap, where copies end at ever new places. */
    MAX_ENDS_FOR_THREAD = 32,
    MAX_PAGES = 32,
    MAX_OTHER_STACKS = 64,
    /* After filling holes, we pause for this many times the CPU time that it took. */
    PAUSE_FACTOR = 500,
};

struct short_copy {
    uint32_t pid, tid;
    uint64_t end, wanted_end;
};

void stack_holes_deinit(struct stack_holes *holes)
{
    map_deinit(&holes->seen);
    ARRAY_FREE(holes->waiting);
}

/* The main thread's stack ends with the program's path and a null pointer. */
static bool ends_at_top_of_main_stack(struct cursor copy)
{
    static const char zeroes[1 + sizeof(void *)];
    const uint8_t *tail = copy.at + copy.left - sizeof zeroes;
    return copy.left > sizeof zeroes && memcmp(tail, zeroes, sizeof zeroes) == 0 &&
           isgraph(tail[-1]);
}

void stack_holes_note(struct stack_holes *holes, const struct thread *thread, uint64_t sp,
                      struct cursor copy, uint32_t wanted_bytes)
{
    uint64_t end = sp + copy.left;
    if (!copy.at || copy.left >= wanted_bytes || ends_at_top_of_main_stack(copy) ||
        holes->waiting.count == MAX_WAITING)
        return;
    if (holes->seen.count >= MAX_SEEN)
        map_clear(&holes->seen);
    uint64_t identity = thread->process->instance * UINT32_MAX + thread->tid;
    struct map_key key = MAP_KEY(identity, end);
    /* The kernel also shortens a copy to make the sample fit into a record, to any length. */
    if ((end % PAGE_BYTES != 0 && copy.left > 0) || map_get(&holes->seen, key) ||
        ++*map_slot(&holes->seen, MAP_KEY(identity, 1)) > MAX_ENDS_FOR_THREAD)
        return;
    map_put(&holes->seen, key, 1);
    ARRAY_PUSH(holes->waiting,
               (struct short_copy){thread->process->pid, thread->tid, end, sp + wanted_bytes});
}

static bool is_private_memory(const struct record_mapping *mapping)
{
    return mapping->inode == 0 &&
           (!mapping->path[0] || strcmp(mapping->path, "[stack]") == 0 ||
            strcmp(mapping->path, "[heap]") == 0 || text_starts_with(mapping->path, "[anon:"));
}

static void read_pages(uint32_t tid, uint64_t start, uint64_t end)
{
    struct iovec pages[MAX_PAGES];
    size_t page_count = 0;
    for (uint64_t at = start; at < end && page_count < MAX_PAGES; at += PAGE_BYTES)
        pages[page_count++] = (struct iovec){map_pointer(at), 1};
    char unused[MAX_PAGES];
    process_vm_readv((pid_t)tid, &(struct iovec){unused, page_count}, 1, pages, page_count, 0);
}

static void fill(const struct short_copy *copy, const struct proc_maps *maps,
                 bool *has_filled_others)
{
    /* The mapping must hold both the end of the copy and the page after it. */
    size_t count = ARRAY_COUNT_THROUGH(maps->list, copy->end - 1);
    const struct record_mapping *stack = count ? &maps->list.items[count - 1] : NULL;
    if (!stack || !is_private_memory(stack) || copy->end >= stack->end)
        return;
    read_pages(copy->tid, copy->end, MIN(copy->wanted_end, stack->end));

    /* The process's other threads probably run the same code, and would each lose samples to the
     * same holes. Their stacks have the same size, and lie just above a guard page. */
    uint64_t size = stack->end - stack->start, top_bytes = MIN(size, MAX_PAGES * PAGE_BYTES);
    if (*has_filled_others || stack->end - copy->end > top_bytes)
        return;
    *has_filled_others = true;
    for (size_t i = 1, filled = 0; i < maps->list.count && filled < MAX_OTHER_STACKS; i++) {
        const struct record_mapping *other = &maps->list.items[i], *guard = other - 1;
        if (other->end - other->start == size && is_private_memory(other) &&
            guard->end == other->start && guard->end - guard->start == PAGE_BYTES) {
            read_pages(copy->tid, other->end - top_bytes, other->end);
            filled++;
        }
    }
}

void stack_holes_fill(struct stack_holes *holes)
{
    if (holes->waiting.count == 0 || clock_read_ns(CLOCK_MONOTONIC) < holes->resume_ns)
        return;
    int64_t started_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    struct short_copy oldest = holes->waiting.items[0];
    SCOPED(proc_maps) maps = {0};
    proc_maps_read(&maps, oldest.tid, true);
    size_t kept = 0;
    bool has_filled_others = false;
    ARRAY_EACH (copy, holes->waiting) {
        if (copy->tid == oldest.tid || (copy->pid == oldest.pid && maps.list.count > 0))
            fill(copy, &maps, &has_filled_others);
        else
            holes->waiting.items[kept++] = *copy;
    }
    holes->waiting.count = kept;
    holes->resume_ns = MAX(holes->resume_ns, clock_read_ns(CLOCK_MONOTONIC) - SAVED_PAUSE_NS) +
                       PAUSE_FACTOR * (clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - started_ns);
}
