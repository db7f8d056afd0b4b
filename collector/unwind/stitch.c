/* The kernel copies only the top of a deep stack, and the LBR holds only the latest calls. For each
 * thread, the history links every frame that a sample has shown to the caller that it had. A frame
 * is identified by its location and its position, which is its stack pointer or its LBR slot. A cut
 * stack is stitched by following the links from its outermost frame.
 *
 * That is wrong if the thread can reach the same frame through other callers. So a frame that was
 * ever seen with a second caller is never followed. And since a second caller may just not have
 * been sampled yet, a link must first earn trust in one of two ways:
 *
 * - Many samples have shown it, so that another caller must be rare.
 * - A few samples in a row have shown it, each deeper than the last. The thread is then most likely
 *   on a single way down, which is slow enough for the samples to follow.
 *
 * A short-lived thread has too few samples to find a rare second caller, so threads share their
 * forks, which are the frames that they saw with two callers. A link at another thread's fork needs
 * many more samples. */
#include "collector/unwind/stitch.h"

enum {
    DEEP_BYTES = 16 << 10,
    MAX_KNOWN_FRAMES = 1 << 16,
    PREFETCHED_FRAMES = 16,
    MAX_STITCHED_FRAMES = 1 << 15,
    TRUSTED_SIGHTINGS = 8,
    TRUSTED_RUN = 3,
    /* However rare a second caller is, after this many sightings of the first it is expected to be
     * missed, and to make a stitch wrong, in at most 1 / (64 e), or 0.6%, of the samples. */
    TRUSTED_SIGHTINGS_AT_FORK = 64,
};

/* These stand in for the number of a frame's caller. */
#define CALLER_UNKNOWN 0
#define CALLER_NONE UINT32_MAX /* The frame is the outermost. */

struct known_frame {
    struct location location;
    uint32_t position;    /* Only the low bits, which are enough to measure its depth. */
    uint32_t caller;      /* The number of the first caller that it was seen with. */
    uint32_t last_sample; /* The number of the latest sample that showed that caller. */
    uint8_t sightings;    /* How many samples did. It stops at TRUSTED_SIGHTINGS_AT_FORK. */
    uint8_t run;          /* How many of the latest did so in a row, each deeper than the last. */
    bool has_other_caller;
    bool is_in_use; /* A stitch has passed through it since the frames were last pruned. */
};

struct thread_history {
    struct history *history;
    ARRAY(struct known_frame) frames; /* A frame's number is its index plus one. */
    struct map by_position;           /* (position, location) -> the frame's number */
    /* The thread's latest stack, outermost frame first. The next stack usually has the same outer
     * frames, and finding them here saves their lookups in by_position. */
    ARRAY(struct latest_frame {
        uint64_t position;
        uint32_t number;
    })
    latest;
    uint32_t sample_count;
    uint32_t root_position; /* The position of its outermost frame, or 0 if that is unknown. */
    uint64_t leaf_sp;       /* The stack pointer of the latest sample. */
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
    struct map forks;                  /* The set of each fork's fork_key. */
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
        ARRAY_FREE(thread->frames);
        ARRAY_FREE(thread->latest);
        map_deinit(&thread->by_position);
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
    map_deinit(&history->forks);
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

static bool has_room_for_forks(const struct history *history)
{
    return map_bytes(&history->forks) <= history->max_bytes / 16;
}

void history_begin(struct history *history, struct sample_batch *batch)
{
    history->batch_number++;
    /* Any thread may refer to any binary, so deleting the binaries deletes all threads too. */
    if (history->binary_bytes > history->max_bytes / 4)
        clear(history);
    if (!has_room_for_forks(history))
        map_deinit(&history->forks);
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
                   thread->frames.capacity * sizeof(struct known_frame) +
                   thread->latest.capacity * sizeof(struct latest_frame) +
                   map_bytes(&thread->by_position);
    thread->history->thread_bytes += bytes - thread->bytes;
    thread->bytes = bytes;
}

struct thread_history *history_thread(struct history *history, struct map_key key)
{
    if (history->thread_bytes + history->binary_bytes + map_bytes(&history->forks) >
        history->max_bytes)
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

/* The frames of a trace that have a position. Kernel frames come before them, and frames from the
 * kernel's frame-pointer walk may follow. */
struct span {
    size_t first, end;
};

static struct span positioned_frames(const struct trace *trace)
{
    struct span span = {0, trace->frames.count};
    while (span.first < span.end && trace->frames.items[span.first].sp == 0)
        span.first++;
    while (span.first < span.end && trace->frames.items[span.end - 1].sp == 0)
        span.end--;
    return span;
}

bool stitch_is_deep(const struct trace *trace)
{
    struct span span = positioned_frames(trace);
    const struct trace_frame *frames = trace->frames.items;
    return span.first < span.end && frames[span.end - 1].sp - frames[span.first].sp >= DEEP_BYTES;
}

static struct map_key frame_key(uint64_t position, struct location location)
{
    return MAP_KEY(position ^ (uint64_t)location.binary << 48,
                   location.offset * 2 + location.is_return);
}

static struct known_frame *frame_numbered(const struct thread_history *thread, uint32_t number)
{
    return &thread->frames.items[number - 1];
}

/* Returns the number of a frame, and adds it if it is new. The stack's frames are passed in turn,
 * from the outermost, whose level is 0. */
static uint32_t intern_frame(struct thread_history *thread, size_t level, uint64_t position,
                             struct location location)
{
    if (level < thread->latest.count) {
        struct latest_frame latest = thread->latest.items[level];
        if (latest.position == position &&
            location_equal(frame_numbered(thread, latest.number)->location, location))
            return latest.number;
    }
    uint64_t *slot = map_slot(&thread->by_position, frame_key(position, location));
    if (!*slot) {
        ARRAY_PUSH(thread->frames, (struct known_frame){location, (uint32_t)position});
        *slot = thread->frames.count;
    }
    thread->latest.count = level;
    ARRAY_PUSH(thread->latest, (struct latest_frame){position, (uint32_t)*slot});
    return (uint32_t)*slot;
}

/* Identifies a frame in any thread, by its location and its distance from the outermost frame. */
static struct map_key fork_key(const struct thread_history *thread, const struct known_frame *frame)
{
    return frame_key(thread->root_position - frame->position, frame->location);
}

/* Notes that the thread's latest sample shows the frame with this caller. */
static void note_caller(const struct thread_history *thread, struct known_frame *frame,
                        uint32_t caller, bool is_deeper)
{
    if (frame->caller == CALLER_UNKNOWN)
        frame->caller = caller;
    if (frame->caller != caller && !frame->has_other_caller) {
        frame->has_other_caller = true;
        if (has_room_for_forks(thread->history))
            map_put(&thread->history->forks, fork_key(thread, frame), 1);
    }
    if (frame->sightings == TRUSTED_SIGHTINGS_AT_FORK)
        return;
    frame->run = is_deeper && frame->last_sample + 1 == thread->sample_count ? frame->run + 1 : 1;
    frame->sightings++;
    if (frame->run == TRUSTED_RUN)
        frame->sightings = MAX(frame->sightings, TRUSTED_SIGHTINGS);
    frame->last_sample = thread->sample_count;
}

static bool is_well_known(const struct known_frame *frame)
{
    return frame->sightings >= TRUSTED_SIGHTINGS || frame->has_other_caller;
}

/* Deletes at least half of the frames. Those that stitches have used lately stay, because a thread
 * that remains deep never shows its outer frames again. So do the well known, if there is room. */
static void prune(struct thread_history *thread)
{
    size_t wanted = 0;
    ARRAY_EACH (frame, thread->frames)
        wanted += frame->is_in_use || is_well_known(frame);
    AUTO_FREE uint32_t *renumbered = NEW_ARRAY(uint32_t, thread->frames.count + 1);
    uint32_t kept = 0;
    for (size_t i = 0; i < thread->frames.count && kept < MAX_KNOWN_FRAMES / 2; i++) {
        const struct known_frame *frame = &thread->frames.items[i];
        if (frame->is_in_use || (wanted <= MAX_KNOWN_FRAMES / 2 && is_well_known(frame))) {
            thread->frames.items[kept++] = *frame;
            renumbered[i + 1] = kept;
        }
    }
    thread->frames.count = kept;
    ARRAY_EACH (frame, thread->frames) {
        frame->is_in_use = false;
        if (frame->caller != CALLER_NONE)
            frame->caller = renumbered[frame->caller];
        if (frame->caller == CALLER_UNKNOWN)
            frame->sightings = frame->run = 0;
    }
    struct map by_position = {0};
    MAP_EACH (entry, &thread->by_position)
        if (renumbered[entry->value])
            map_put(&by_position, entry->key, renumbered[entry->value]);
    map_deinit(&thread->by_position);
    thread->by_position = by_position;
    thread->latest.count = 0;
}

void stitch_record(struct thread_history *thread, const struct trace *trace)
{
    struct history *history = thread->history;
    const struct trace_frame *frames = trace->frames.items;
    struct span span = positioned_frames(trace);
    if (span.first == span.end)
        return;
    if (thread->frames.count >= MAX_KNOWN_FRAMES)
        prune(thread);
    thread->sample_count++;
    bool is_deeper = true; /* An LBR does not tell. */
    if (trace->method == WIRE_METHOD_DWARF) {
        is_deeper = frames[span.first].sp < thread->leaf_sp;
        thread->leaf_sp = frames[span.first].sp;
        span.first++; /* A stack is cut at a frame that has made a call, and not at its leaf. */
    }
    /* The innermost frames are the most likely to differ from the latest stack and to need a hash
     * lookup, so their entries are prefetched. */
    for (size_t i = span.first; i < MIN(span.end, span.first + PREFETCHED_FRAMES); i++)
        map_prefetch(&thread->by_position,
                     frame_key(frames[i].sp, import_location(history, trace->locations.items[i])));
    bool is_whole = trace->ending == ENDING_COMPLETE && span.end == trace->frames.count;
    uint32_t caller = is_whole ? CALLER_NONE : CALLER_UNKNOWN;
    if (is_whole)
        thread->root_position = (uint32_t)frames[span.end - 1].sp;
    for (size_t i = span.end, level = 0; i-- > span.first; level++) {
        uint32_t number = intern_frame(thread, level, frames[i].sp,
                                       import_location(history, trace->locations.items[i]));
        if (caller != CALLER_UNKNOWN)
            note_caller(thread, frame_numbered(thread, number), caller, is_deeper);
        caller = number;
    }
    update_size(thread);
}

static bool has_trusted_caller(const struct thread_history *thread, const struct known_frame *frame)
{
    if (frame->has_other_caller || frame->sightings < TRUSTED_SIGHTINGS)
        return false;
    return frame->sightings == TRUSTED_SIGHTINGS_AT_FORK ||
           !map_get(&thread->history->forks, fork_key(thread, frame));
}

/* Follows the links from a frame through the callers that the trace already has from index `next`
 * on. Returns the last of those, or NULL if the links lead elsewhere. */
static struct known_frame *follow_trace(struct thread_history *thread, struct known_frame *frame,
                                        const struct trace *trace, size_t next)
{
    for (; next < trace->frames.count; next++) {
        if (frame->caller == CALLER_UNKNOWN || frame->caller == CALLER_NONE)
            return NULL;
        frame->is_in_use = true;
        frame = frame_numbered(thread, frame->caller);
        if (!location_equal(frame->location,
                            import_location(thread->history, trace->locations.items[next])))
            return NULL;
    }
    return frame;
}

/* Returns the whole position of a frame, given that of a frame further in on the same stack. */
static uint64_t full_position(const struct known_frame *frame, uint64_t inner_position)
{
    return inner_position + (uint32_t)(frame->position - (uint32_t)inner_position);
}

bool stitch_extend(struct thread_history *thread, struct trace *trace)
{
    struct history *history = thread->history;
    struct span span = positioned_frames(trace);
    if (span.first == span.end)
        return false;
    struct location location = import_location(history, trace->locations.items[span.end - 1]);
    uint32_t number = (uint32_t)map_get(&thread->by_position,
                                        frame_key(trace->frames.items[span.end - 1].sp, location));
    struct known_frame *frame =
        number ? follow_trace(thread, frame_numbered(thread, number), trace, span.end) : NULL;
    if (!frame)
        return false;

    /* LBR slots repeat, so the links of a deep recursion form a circle. No stack has more frames
     * than are known, which ends the circle. */
    size_t count = 0, limit = MIN(thread->frames.count, MAX_STITCHED_FRAMES);
    const struct known_frame *outermost = frame;
    for (; has_trusted_caller(thread, outermost) && outermost->caller != CALLER_NONE; count++) {
        if (count == limit)
            return false;
        outermost = frame_numbered(thread, outermost->caller);
    }
    /* A DWARF stack is stitched all the way or not at all. An LBR never shows where it ends. */
    if (count == 0 ||
        (trace->method == WIRE_METHOD_DWARF && !has_trusted_caller(thread, outermost)))
        return false;
    uint64_t known_sp = trace->frames.items[span.end - 1].sp;
    const struct known_frame *tail_frame = frame_numbered(thread, number);
    for (size_t i = span.end; i < trace->frames.count; i++) {
        tail_frame = frame_numbered(thread, tail_frame->caller);
        trace->frames.items[i].sp = full_position(tail_frame, known_sp);
    }
    for (frame->is_in_use = true; count > 0; count--) {
        frame = frame_numbered(thread, frame->caller);
        frame->is_in_use = true;
        ARRAY_PUSH(trace->frames, (struct trace_frame){full_position(frame, known_sp), NOT_CODE,
                                                       frame->location.is_return});
        ARRAY_PUSH(trace->locations, export_location(history, frame->location));
    }
    return true;
}
