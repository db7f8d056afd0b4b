/* A thread's known frames form a tree, each linked to its caller and found by (position, address).
 * When a frame turns up under another caller, the latest wins. */
#include "collector/unwind/stack_stitch.h"

enum {
    DEEP_BYTES = 16 << 10,
    MAX_KNOWN_FRAMES = 1 << 16,
    PREFETCHED_FRAMES = 16,
    MAX_STITCHED_FRAMES = 1 << 15,
};

bool stack_stitch_is_deep(const struct trace *trace)
{
    size_t leaf = 0, last = trace->frames.count - 1;
    while (leaf < last && trace->frames.items[leaf].sp == 0)
        leaf++;
    return trace->frames.items[last].sp - trace->frames.items[leaf].sp >= DEEP_BYTES;
}

static struct map_key frame_key(uint64_t sp, struct location place)
{
    return MAP_KEY(sp ^ (uint64_t)place.binary << 48, place.offset * 2 + place.is_return);
}

static uint32_t add_frame(struct frame_memory *memory, uint64_t sp, struct location place,
                          uint32_t caller)
{
    uint64_t *slot = map_slot(&memory->by_position, frame_key(sp, place));
    if (!*slot || memory->known.items[*slot - 1].caller != caller) {
        uint32_t depth = caller ? memory->known.items[caller - 1].depth + 1 : 1;
        ARRAY_PUSH(memory->known, (struct known_frame){place, caller, depth});
        *slot = memory->known.count;
    }
    return (uint32_t)*slot;
}

static bool repeats_latest(const struct frame_memory *memory, size_t level, uint64_t sp,
                           struct location place)
{
    return level < memory->latest.count && memory->latest.items[level].sp == sp &&
           location_equal(memory->known.items[memory->latest.items[level].number - 1].place, place);
}

/* Hangs the trace's first `count` frames under caller. */
static void add_frames(struct history *history, struct thread_history *thread,
                       const struct trace *trace, const struct location_list *stack, size_t count,
                       uint32_t caller)
{
    struct frame_memory *memory = &thread->frames;
    bool is_whole = caller == 0;
    size_t level = 0;
    if (!is_whole)
        memory->latest.count = 0;
    /* The innermost frames are those that differ from the latest stack's. */
    for (size_t i = 1; i < MIN(count, PREFETCHED_FRAMES); i++)
        map_prefetch(&memory->by_position,
                     frame_key(trace->frames.items[i].sp,
                               history_place(history, stack->locations.items[i])));
    /* The user leaf is left out: it can never be where a copy ends. */
    for (size_t i = count; i-- > 1 && trace->frames.items[i - 1].sp != 0; level++) {
        struct location place = history_place(history, stack->locations.items[i]);
        uint64_t sp = trace->frames.items[i].sp;
        if (repeats_latest(memory, level, sp, place)) {
            caller = memory->latest.items[level].number;
            continue;
        }
        caller = add_frame(memory, sp, place, caller);
        if (is_whole) {
            memory->latest.count = level;
            ARRAY_PUSH(memory->latest, (struct latest_frame){sp, caller});
        }
    }
    history_account(history, thread);
}

/* Starts over when the tree is full, keeping one frame and its callers; returns its new number. */
static uint32_t make_room(struct frame_memory *memory, uint32_t kept)
{
    if (memory->known.count < MAX_KNOWN_FRAMES)
        return kept;
    memory->latest.count = 0;
    uint32_t depth = kept ? memory->known.items[kept - 1].depth : 0;
    AUTO_FREE struct known_frame *chain = NEW_ARRAY(struct known_frame, depth);
    AUTO_FREE uint32_t *renumbered = NEW_ARRAY(uint32_t, memory->known.count + 1);
    for (uint32_t number = kept, i = depth; i-- > 0;
         number = memory->known.items[number - 1].caller) {
        chain[i] = memory->known.items[number - 1];
        chain[i].caller = i;
        renumbered[number] = i + 1;
    }
    struct map by_position = {0};
    MAP_EACH (entry, &memory->by_position)
        if (renumbered[entry->value])
            map_put(&by_position, entry->key, renumbered[entry->value]);
    map_deinit(&memory->by_position);
    memory->by_position = by_position;
    memcpy(memory->known.items, chain, depth * sizeof *chain);
    return memory->known.count = depth;
}

void stack_stitch_remember(struct history *history, struct thread_history *thread,
                           const struct trace *trace, const struct location_list *stack)
{
    make_room(&thread->frames, 0);
    add_frames(history, thread, trace, stack, trace->frames.count, 0);
}

bool stack_stitch_extend(struct history *history, struct thread_history *thread,
                         const struct trace *trace, struct location_list *stack)
{
    struct frame_memory *memory = &thread->frames;
    size_t last = trace->frames.count - 1;
    struct location place = history_place(history, stack->locations.items[last]);
    uint32_t shared =
        (uint32_t)map_get(&memory->by_position, frame_key(trace->frames.items[last].sp, place));
    if (!shared || memory->known.items[shared - 1].depth > MAX_STITCHED_FRAMES)
        return false;
    shared = make_room(memory, shared);
    add_frames(history, thread, trace, stack, last, shared);
    for (uint32_t number = shared; (number = memory->known.items[number - 1].caller);)
        ARRAY_PUSH(stack->locations,
                   history_location(history, memory->known.items[number - 1].place));
    return true;
}
