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

struct lbr_call {
    struct location from;
    uint32_t check; /* A hash of the call's target and flags. */
};

/* The thread's previous LBR call stack, newest call first, including the calls stitched to it. */
struct lbr_history {
    ARRAY(struct lbr_call) calls;
    uint32_t recorded_count; /* How many of the calls came from the hardware. */
    int32_t hw_index;        /* The LBR slot of the newest call, or -1 if it is unknown. */
};

/* The frames of the thread's complete and stitched DWARF stacks, each linked to its caller. A
 * frame's number is its index in `known` plus one. */
struct frame_tree {
    ARRAY(struct known_frame {
        struct location location;
        uint32_t caller; /* The caller's number, or 0 for an outermost frame. */
        uint32_t depth;  /* 1 for an outermost frame. */
    })
    known;
    struct map by_position; /* (stack pointer, location) -> the frame's number */
    /* The thread's latest complete stack, outermost frame first. The next stack usually has the
     * same outer frames, and finding them here saves their lookups in by_position. */
    ARRAY(struct latest_frame {
        uint64_t sp;
        uint32_t number;
    })
    latest;
};

struct thread_history {
    struct history *history;
    struct lbr_history lbr;
    struct frame_tree frames;
    size_t bytes;
    uint64_t last_batch; /* The number of the latest batch that used this thread. */
};

/* The recent stacks of all threads. A batch numbers binaries in its own way, so the history has its
 * own table of binaries, to which every struct location in the history refers. */
struct history {
    size_t max_bytes, thread_bytes, binary_bytes;
    uint64_t batch_number;
    struct map threads;                /* key -> struct thread_history */
    struct map binary_keys;            /* binary_ref_key -> the binary's number plus one */
    ARRAY(struct binary_ref) binaries; /* By number. The history owns the strings. */

    /* The fields below translate between the history and the current batch. */
    struct sample_batch *batch;
    ARRAY(uint32_t) number_of_binary; /* the batch's index of a binary -> its number plus one */
    struct map batch_binaries;        /* a binary's number -> the batch's index plus one */
    struct map batch_locations;       /* a location of the history -> the batch's index plus one */
};

struct history *history_create(size_t max_bytes)
{
    struct history *history = NEW(struct history);
    history->max_bytes = max_bytes;
    return history;
}

/* Deletes the threads whose last batch has a number from `first` to `last`. */
static void delete_threads(struct history *history, uint64_t first, uint64_t last)
{
    struct map kept = {0};
    MAP_EACH (entry, &history->threads) {
        struct thread_history *thread = map_pointer(entry->value);
        if (thread->last_batch < first || thread->last_batch > last) {
            map_put(&kept, entry->key, entry->value);
            continue;
        }
        history->thread_bytes -= thread->bytes;
        ARRAY_FREE(thread->lbr.calls);
        ARRAY_FREE(thread->frames.known);
        ARRAY_FREE(thread->frames.latest);
        map_deinit(&thread->frames.by_position);
        free(thread);
    }
    map_deinit(&history->threads);
    history->threads = kept;
}

static void clear(struct history *history)
{
    delete_threads(history, 0, UINT64_MAX);
    ARRAY_EACH (binary, history->binaries) {
        free((char *)binary->name);
        free((char *)binary->file);
    }
    ARRAY_FREE(history->binaries);
    map_deinit(&history->binary_keys);
    history->binary_bytes = 0;
}

void history_destroy(struct history *history)
{
    clear(history);
    ARRAY_FREE(history->number_of_binary);
    map_deinit(&history->batch_binaries);
    map_deinit(&history->batch_locations);
    free(history);
}

void history_begin(struct history *history, struct sample_batch *batch)
{
    history->batch_number++;
    /* Any thread may refer to any binary, so deleting the binaries deletes all threads too. */
    if (history->binary_bytes > history->max_bytes / 4)
        clear(history);
    uint64_t max_idle_batches = history->batch_number;
    while (history->thread_bytes > history->max_bytes / 2) {
        max_idle_batches /= 2;
        delete_threads(history, 0, history->batch_number - max_idle_batches - 1);
    }
    history->batch = batch;
    history->number_of_binary.count = 0;
    map_deinit(&history->batch_binaries);
    map_deinit(&history->batch_locations);
}

void history_discard_batch(struct history *history)
{
    delete_threads(history, history->batch_number, history->batch_number);
}

/* Recomputes the memory that a thread's history uses, and updates the total of all threads. */
static void update_size(struct thread_history *thread)
{
    size_t bytes = sizeof *thread + 2 * sizeof(struct map_entry) +
                   thread->lbr.calls.capacity * sizeof(struct lbr_call) +
                   thread->frames.known.capacity * sizeof(struct known_frame) +
                   thread->frames.latest.capacity * sizeof(struct latest_frame) +
                   map_bytes(&thread->frames.by_position);
    thread->history->thread_bytes += bytes - thread->bytes;
    thread->bytes = bytes;
}

struct thread_history *history_thread(struct history *history, struct map_key key)
{
    if (history->thread_bytes + history->binary_bytes > history->max_bytes)
        return NULL;
    struct thread_history *thread = map_get_pointer(&history->threads, key);
    if (!thread) {
        thread = NEW(struct thread_history);
        thread->history = history;
        map_put_pointer(&history->threads, key, thread);
        update_size(thread);
    }
    thread->last_batch = history->batch_number;
    return thread;
}

bool history_has_thread(const struct history *history, struct map_key key)
{
    return map_get(&history->threads, key) != 0;
}

static uint32_t intern_binary(struct history *history, const struct binary_ref *binary)
{
    uint64_t *slot = map_slot(&history->binary_keys, binary_ref_key(binary));
    if (!*slot) {
        struct binary_ref copy = *binary;
        copy.name = string_copy(binary->name);
        copy.file = binary->file ? string_copy(binary->file) : NULL;
        ARRAY_PUSH(history->binaries, copy);
        history->binary_bytes +=
            2 * sizeof copy + strlen(copy.name) + (copy.file ? strlen(copy.file) : 0);
        *slot = history->binaries.count;
    }
    return (uint32_t)*slot - 1;
}

/* Converts the current batch's location at `index` to a location of the history. */
static struct location import_location(struct history *history, uint32_t index)
{
    const struct location *location = &history->batch->locations.items[index];
    while (history->number_of_binary.count <= location->binary)
        ARRAY_PUSH(history->number_of_binary, 0);
    uint32_t *number = &history->number_of_binary.items[location->binary];
    if (!*number) {
        *number = intern_binary(history, &history->batch->binaries.items[location->binary]) + 1;
        map_put(&history->batch_binaries, MAP_KEY(*number - 1, 0), location->binary + 1);
    }
    return (struct location){location->offset, *number - 1, location->is_return};
}

/* Returns the batch's index for a binary of the history, adding it to the batch if necessary. */
static uint32_t export_binary(struct history *history, uint32_t number)
{
    struct sample_batch *batch = history->batch;
    uint64_t *slot = map_slot(&history->batch_binaries, MAP_KEY(number, 0));
    if (!*slot) {
        struct binary_ref binary = history->binaries.items[number];
        binary.name = ARRAY_PUSH(batch->owned_names, string_copy(binary.name));
        if (binary.file)
            binary.file = ARRAY_PUSH(batch->owned_names, string_copy(binary.file));
        ARRAY_PUSH(batch->binaries, binary);
        *slot = batch->binaries.count;
    }
    return (uint32_t)*slot - 1;
}

/* Converts a location of the history to an index into the current batch's locations. */
static uint32_t export_location(struct history *history, struct location location)
{
    uint64_t *slot =
        map_slot(&history->batch_locations,
                 MAP_KEY((uint64_t)location.binary * 2 + location.is_return, location.offset));
    if (!*slot) {
        location.binary = export_binary(history, location.binary);
        ARRAY_PUSH(history->batch->locations, location);
        *slot = history->batch->locations.count;
    }
    return (uint32_t)*slot - 1;
}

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

/* Returns the number of the frame that has this sp, location and caller. Adds it if it is new. */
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

/* Adds the trace's innermost `count` frames to the thread's tree of frames. `caller` is the number
 * of the frame that called the outermost of them, or 0 if the trace is complete. */
static void add_frames(struct thread_history *thread, const struct trace *trace, size_t count,
                       uint32_t caller)
{
    struct history *history = thread->history;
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
                               import_location(history, trace->locations.items[i])));
    /* Add the frames from the outermost inwards, and stop before the innermost user frame and the
     * kernel frames (whose sp is 0). Stitching looks up only the frame at which a truncated stack
     * was cut off, and expects that frame to be one that has made a call. */
    for (size_t i = count; i-- > 1 && trace->frames.items[i - 1].sp != 0; level++) {
        struct location location = import_location(history, trace->locations.items[i]);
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
    update_size(thread);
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

void stitch_record_dwarf(struct thread_history *thread, const struct trace *trace)
{
    make_room(&thread->frames, 0);
    add_frames(thread, trace, trace->frames.count, 0);
}

bool stitch_dwarf(struct thread_history *thread, struct trace *trace)
{
    struct history *history = thread->history;
    struct frame_tree *tree = &thread->frames;
    size_t last = trace->frames.count - 1;
    struct location location = import_location(history, trace->locations.items[last]);
    uint32_t shared =
        (uint32_t)map_get(&tree->by_position, frame_key(trace->frames.items[last].sp, location));
    if (!shared || tree->known.items[shared - 1].depth > MAX_STITCHED_FRAMES)
        return false;
    shared = make_room(tree, shared);
    add_frames(thread, trace, last, shared);
    for (uint32_t number = tree->known.items[shared - 1].caller; number != 0;
         number = tree->known.items[number - 1].caller)
        ARRAY_PUSH(trace->locations,
                   export_location(history, tree->known.items[number - 1].location));
    return true;
}

/* Finds this sample's oldest LBR call, `oldest`, in the thread's previous sample. Returns the index
 * of the next older call in previous->calls, or 0 if there is none. `depth` is the LBR's size. */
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

bool stitch_lbr(struct thread_history *thread, const struct decoded_sample *sample,
                unsigned hardware_depth, struct trace *trace)
{
    struct history *history = thread->history;
    struct lbr_history *previous = &thread->lbr;
    size_t count = sample->branch_count, first = trace->locations.count - count;
    struct lbr_call calls[WIRE_MAX_BRANCHES];
    for (size_t i = 0; i < count; i++) {
        calls[i].from = import_location(history, trace->locations.items[first + i]);
        calls[i].check = sample->branches[i].check;
    }

    size_t from =
        count ? find_continuation(previous, sample, hardware_depth, &calls[count - 1]) : 0;
    size_t added = from ? MIN(previous->calls.count - from, MAX_LBR_CALLS - count) : 0;
    ARRAY_RESERVE(previous->calls, count + added + 1);
    memmove(previous->calls.items + count, previous->calls.items + from, added * sizeof *calls);
    memcpy(previous->calls.items, calls, count * sizeof *calls);
    previous->calls.count = count + added;
    previous->recorded_count = (uint32_t)count;
    previous->hw_index = sample->branch_hw_index;
    update_size(thread);

    for (size_t i = count; i < count + added; i++)
        ARRAY_PUSH(trace->locations, export_location(history, previous->calls.items[i].from));
    return added > 0;
}
