/* There are two kinds of stitching, and both can be wrong if the thread has returned and called
 * again between two samples. docs/callchains.md describes the risk.
 *
 * DWARF. The kernel copies only the top of a deep stack, so unwinding stops early. The history
 * keeps the frames of the thread's other stacks as a tree, in which each frame is linked to its
 * caller and is found by its stack pointer and its location. If the outermost frame of a truncated
 * stack is in the tree, the callers in the tree complete the stack. When a frame appears again
 * under a different caller, the latest caller is used from then on.
 *
 * LBR. The processor keeps the latest calls in a ring of slots. The newest call is in slot
 * hw_index, and the call that is i steps older is in slot hw_index - i. In a full ring, each deeper
 * call overwrites the oldest. If the thread's previous sample had this sample's oldest call in the
 * same slot, then the older calls of the previous sample are probably still on the stack. */
#include "collector/unwind/stitch.h"

enum {
    MAX_LBR_CALLS = 1024,
    DEEP_BYTES = 16 << 10,
    MAX_KNOWN_FRAMES = 1 << 16,
    PREFETCHED_FRAMES = 16,
    MAX_STITCHED_FRAMES = 1 << 15,
};

bool stitch_is_deep(const struct trace *trace)
{
    /* Kernel frames have no stack pointer, so the measurement starts at the first user frame. */
    size_t leaf = 0, last = trace->frames.count - 1;
    while (leaf < last && trace->frames.items[leaf].sp == 0)
        leaf++;
    return trace->frames.items[last].sp - trace->frames.items[leaf].sp >= DEEP_BYTES;
}

static struct map_key frame_key(uint64_t sp, struct location location)
{
    return MAP_KEY(sp ^ (uint64_t)location.binary << 48, location.offset * 2 + location.is_return);
}

/* Returns the number of the frame under this caller, and adds the frame to the tree if it is
 * new. */
static uint32_t add_frame(struct frame_tree *tree, uint64_t sp, struct location location,
                          uint32_t caller)
{
    uint64_t *slot = map_slot(&tree->by_position, frame_key(sp, location));
    if (!*slot || tree->known.items[*slot - 1].caller != caller) {
        uint32_t depth = caller ? tree->known.items[caller - 1].depth + 1 : 1;
        ARRAY_PUSH(tree->known, (struct known_frame){location, caller, depth});
        *slot = tree->known.count;
    }
    return (uint32_t)*slot;
}

static bool matches_latest(const struct frame_tree *tree, size_t level, uint64_t sp,
                           struct location location)
{
    return level < tree->latest.count && tree->latest.items[level].sp == sp &&
           location_equal(tree->known.items[tree->latest.items[level].number - 1].location,
                          location);
}

/* Adds the trace's innermost `count` frames to the tree, below the frame with the number `caller`.
 * `caller` is 0 if the trace is complete. */
static void add_frames(struct history *history, struct thread_history *thread,
                       const struct trace *trace, const struct location_list *stack, size_t count,
                       uint32_t caller)
{
    struct frame_tree *tree = &thread->frames;
    bool is_complete = caller == 0;
    size_t level = 0;
    if (!is_complete)
        tree->latest.count = 0;
    /* The innermost frames are the most likely to differ from the latest stack and to need a hash
     * lookup, so their entries are prefetched. */
    for (size_t i = 1; i < MIN(count, PREFETCHED_FRAMES); i++)
        map_prefetch(&tree->by_position,
                     frame_key(trace->frames.items[i].sp,
                               history_import_location(history, stack->locations.items[i])));
    /* The loop goes from the outermost frame inwards. It leaves out the kernel frames and the
     * innermost user frame, because a truncated stack is only matched at a caller. */
    for (size_t i = count; i-- > 1 && trace->frames.items[i - 1].sp != 0; level++) {
        struct location location = history_import_location(history, stack->locations.items[i]);
        uint64_t sp = trace->frames.items[i].sp;
        if (matches_latest(tree, level, sp, location)) {
            caller = tree->latest.items[level].number;
            continue;
        }
        caller = add_frame(tree, sp, location, caller);
        if (is_complete) {
            tree->latest.count = level;
            ARRAY_PUSH(tree->latest, (struct latest_frame){sp, caller});
        }
    }
    history_update_size(history, thread);
}

/* If the tree is full, deletes every frame except the one with the number `kept` and its callers.
 * `kept` may be 0 to keep nothing. Returns the number that the kept frame has afterwards. */
static uint32_t make_room(struct frame_tree *tree, uint32_t kept)
{
    if (tree->known.count < MAX_KNOWN_FRAMES)
        return kept;
    tree->latest.count = 0;
    uint32_t depth = kept ? tree->known.items[kept - 1].depth : 0;
    AUTO_FREE struct known_frame *chain = NEW_ARRAY(struct known_frame, depth);
    AUTO_FREE uint32_t *renumbered = NEW_ARRAY(uint32_t, tree->known.count + 1);
    for (uint32_t number = kept, i = depth; i-- > 0;
         number = tree->known.items[number - 1].caller) {
        chain[i] = tree->known.items[number - 1];
        chain[i].caller = i;
        renumbered[number] = i + 1;
    }
    struct map by_position = {0};
    MAP_EACH (entry, &tree->by_position)
        if (renumbered[entry->value])
            map_put(&by_position, entry->key, renumbered[entry->value]);
    map_deinit(&tree->by_position);
    tree->by_position = by_position;
    memcpy(tree->known.items, chain, depth * sizeof *chain);
    tree->known.count = depth;
    return depth;
}

void stitch_record_dwarf(struct history *history, struct thread_history *thread,
                         const struct trace *trace, const struct location_list *stack)
{
    make_room(&thread->frames, 0);
    add_frames(history, thread, trace, stack, trace->frames.count, 0);
}

bool stitch_dwarf(struct history *history, struct thread_history *thread, const struct trace *trace,
                  struct location_list *stack)
{
    struct frame_tree *tree = &thread->frames;
    size_t last = trace->frames.count - 1;
    struct location location = history_import_location(history, stack->locations.items[last]);
    uint32_t shared =
        (uint32_t)map_get(&tree->by_position, frame_key(trace->frames.items[last].sp, location));
    if (!shared || tree->known.items[shared - 1].depth > MAX_STITCHED_FRAMES)
        return false;
    shared = make_room(tree, shared);
    add_frames(history, thread, trace, stack, last, shared);
    for (uint32_t number = tree->known.items[shared - 1].caller; number != 0;
         number = tree->known.items[number - 1].caller)
        ARRAY_PUSH(stack->locations,
                   history_export_location(history, tree->known.items[number - 1].location));
    return true;
}

/* Returns the index in previous->calls of the first call to append, or 0 if the sample cannot be
 * stitched. `depth` is the number of slots in the ring, and `oldest` is the sample's oldest
 * call. */
static size_t find_continuation(const struct lbr_history *previous,
                                const struct decoded_sample *sample, unsigned depth,
                                const struct lbr_call *oldest)
{
    if (sample->branch_count != depth || sample->branch_hw_index < 0 || previous->hw_index < 0)
        return 0;
    unsigned slot = ((unsigned)sample->branch_hw_index + 1) % depth;
    size_t index = ((unsigned)previous->hw_index % depth + depth - slot) % depth;
    if (index >= previous->recorded_count || index + 1 >= previous->calls.count)
        return 0;
    const struct lbr_call *call = &previous->calls.items[index];
    bool is_same_call = location_equal(call->from, oldest->from) && call->check == oldest->check;
    return is_same_call ? index + 1 : 0;
}

bool stitch_lbr(struct history *history, struct thread_history *thread,
                const struct decoded_sample *sample, unsigned hardware_depth,
                struct location_list *stack)
{
    struct lbr_history *previous = &thread->lbr;
    size_t count = sample->branch_count, first = stack->locations.count - count;
    struct lbr_call calls[WIRE_MAX_BRANCHES];
    for (size_t i = 0; i < count; i++)
        calls[i] =
            (struct lbr_call){history_import_location(history, stack->locations.items[first + i]),
                              sample->branches[i].check};

    size_t from =
        count ? find_continuation(previous, sample, hardware_depth, &calls[count - 1]) : 0;
    size_t added = from ? MIN(previous->calls.count - from, MAX_LBR_CALLS - count) : 0;
    ARRAY_RESERVE(previous->calls, count + added + 1);
    memmove(previous->calls.items + count, previous->calls.items + from, added * sizeof *calls);
    memcpy(previous->calls.items, calls, count * sizeof *calls);
    previous->calls.count = count + added;
    previous->recorded_count = (uint32_t)count;
    previous->hw_index = sample->branch_hw_index;
    history_update_size(history, thread);

    for (size_t i = count; i < count + added; i++)
        ARRAY_PUSH(stack->locations,
                   history_export_location(history, previous->calls.items[i].from));
    return added > 0;
}
