/* A runtime's stack is a list of groups. Each group is the frames that one native call of the
 * interpreter's loop runs, and ends with a boundary that says which call that is. The groups get
 * their places in three steps:
 *
 * 1. place_by_address finds the native frame that holds a boundary's stack address.
 * 2. place_by_function pairs the remaining boundaries with the calls of their loop function. While
 *    the loop is entered or left, one stack has a call that the other lacks, and that is always the
 *    innermost. So whole stacks are paired from the root, and only the others from the leaf.
 * 3. place_remaining puts each group that is left next to a neighbour.
 *
 * docs/callchains.md lists the outcomes. */
#include "collector/unwind/runtime_frames.h"

#include "shared/base/text.h"

enum {
    MAX_LOOPS = 16, /* The most distinct functions that one sample's boundaries can name. */
    NO_LOOP = UINT8_MAX,
    MAX_PATH_BYTES = 512, /* Reading more of a library's path could make each frame slow. */
    ROOT_FRAMES = 3,      /* A thread's start leaves a frame of the C library among so many. */
};

#define UNPLACED UINT32_MAX
#define BEYOND (UINT32_MAX - 1) /* Unplaced, but outside all frames whose addresses are known. */

struct loop {
    const struct function_code *code;
    uint32_t binary;
    uint32_t calls_left, groups_left; /* How many of each have not been paired or passed over. */
};

struct placer {
    struct placement *out;
    struct rule_cache *cache;
    const struct sample_batch *batch;
    const struct decoded_sample *sample;
    const struct trace *trace;
    /* The user frames start at `leaf`. Those before `positioned_end` have a stack pointer. */
    size_t leaf, positioned_end, depth;
    struct loop loops[MAX_LOOPS];
    size_t loop_count;
    bool is_contradicted;
};

void placement_deinit(struct placement *placement)
{
    ARRAY_FREE(placement->groups);
    ARRAY_FREE(placement->calls);
}

void runtime_frames_fetch(struct rule_cache *cache, const struct decoded_sample *sample)
{
    uint32_t last = NOT_CODE;
    for (size_t i = 0; i < sample->runtime_depth; i++) {
        const struct runtime_item *item = &sample->runtime_stack[i];
        if (item->kind == WIRE_ITEM_AT_FUNCTION && item->address != last) {
            last = item->address;
            rule_cache_function(cache, cache->addresses[last]);
        }
    }
}

static struct location location_of(const struct placer *placer, size_t frame)
{
    return placer->batch->locations.items[placer->trace->locations.items[frame]];
}

static const struct binary_ref *binary_of(const struct placer *placer, size_t frame)
{
    return &placer->batch->binaries.items[location_of(placer, frame).binary];
}

static bool is_in_library(const struct placer *placer, size_t frame, const char *prefix)
{
    const char *path = binary_of(placer, frame)->name;
    const char *slash = memrchr(path, '/', strnlen(path, MAX_PATH_BYTES));
    return text_starts_with(slash ? slash + 1 : path, prefix);
}

/* Returns whether the native stack goes back to where the C library started the thread. That of a
 * fiber does not, although it may be complete. */
static bool starts_in_libc(const struct placer *placer)
{
    for (size_t i = placer->depth - 1; i > placer->leaf && i + ROOT_FRAMES >= placer->depth; i--)
        if (is_in_library(placer, i, "libc.") || is_in_library(placer, i, "libc-") ||
            is_in_library(placer, i, "ld-musl-"))
            return true;
    return false;
}

static bool reaches_root(const struct placer *placer)
{
    enum stack_ending ending = placer->trace->ending;
    if (placer->trace->method != WIRE_METHOD_DWARF)
        return starts_in_libc(placer); /* Neither the kernel nor the LBR says why it stopped. */
    return ending == ENDING_COMPLETE || ending == ENDING_STITCHED || ending == ENDING_UNVERIFIED;
}

/* Returns the number of the loop function at a location, or NO_LOOP if its code is unknown. */
static uint8_t intern_loop(struct placer *placer, struct location location)
{
    const struct function_code *code = rule_cache_function(placer->cache, location);
    for (size_t i = 0; i < placer->loop_count; i++)
        if (placer->loops[i].code == code && placer->loops[i].binary == location.binary)
            return (uint8_t)i;
    if (code->part_count == 0 || placer->loop_count == MAX_LOOPS)
        return NO_LOOP;
    placer->loops[placer->loop_count] = (struct loop){code, location.binary};
    return (uint8_t)placer->loop_count++;
}

static bool is_in_loop(const struct loop *loop, struct location location)
{
    return location.binary == loop->binary &&
           function_code_holds(loop->code, location.offset - location.is_return);
}

/* Returns the number of the loop function that an unwound frame is in, or NO_LOOP. */
static uint8_t intern_loop_of_frame(struct placer *placer, size_t index)
{
    const struct trace_frame *frame = &placer->trace->frames.items[index];
    if (frame->address == NOT_CODE)
        return NO_LOOP;
    struct location start = {
        .offset = rule_cache_site(placer->cache, frame->address, frame->is_return)->function_start,
        .binary = placer->cache->addresses[frame->address].binary};
    return start.offset == SITE_NO_OFFSET ? NO_LOOP : intern_loop(placer, start);
}

/* A precise sample's leaf has no stack pointer of its own, so the sample's is used. */
static uint64_t sp_of(const struct placer *placer, size_t frame)
{
    return frame == placer->leaf ? placer->sample->sp : placer->trace->frames.items[frame].sp;
}

static void find_user_frames(struct placer *placer)
{
    while (placer->leaf < placer->depth &&
           code_kind_has(binary_of(placer, placer->leaf)->kind, CODE_IN_KERNEL))
        placer->leaf++;
    size_t end = placer->leaf;
    if (placer->trace->method == WIRE_METHOD_DWARF && end < placer->depth && placer->sample->sp)
        /* The stack pointer falls only where a signal frame leads to another stack. */
        for (end++; end < placer->depth && sp_of(placer, end) >= sp_of(placer, end - 1);)
            end++;
    placer->positioned_end = end;
}

/* Returns the index of the native frame that holds a stack address, or UNPLACED or BEYOND. */
static uint32_t frame_holding(const struct placer *placer, uint64_t stack_addr)
{
    size_t low = placer->leaf, high = placer->positioned_end;
    if (low == high || stack_addr < sp_of(placer, low))
        return UNPLACED;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (sp_of(placer, middle) <= stack_addr)
            low = middle;
        else
            high = middle;
    }
    const struct trace *trace = placer->trace;
    bool has_end = sp_of(placer, low) == trace->outermost.sp && stack_addr < trace->outermost.cfa;
    return low + 1 < placer->positioned_end || has_end ? (uint32_t)low : BEYOND;
}

/* Splits the runtime's stack into groups, and places those whose boundary has a stack address. */
static void place_by_address(struct placer *placer)
{
    const struct decoded_sample *sample = placer->sample;
    struct placement *out = placer->out;
    uint32_t last_address = NOT_CODE;
    uint8_t last_loop = NO_LOOP;
    for (uint32_t i = 0; i < sample->runtime_depth; i++) {
        const struct runtime_item *item = &sample->runtime_stack[i];
        if (item->kind == WIRE_ITEM_FRAME && i + 1 < sample->runtime_depth)
            continue;
        struct frame_group group = {.end = i + 1, .place = UNPLACED, .loop = NO_LOOP};
        if (item->kind == WIRE_ITEM_AT_STACK) {
            group.place = frame_holding(placer, item->stack_addr);
        } else if (item->kind == WIRE_ITEM_AT_FUNCTION) {
            if (item->address != last_address)
                last_loop = intern_loop(placer, placer->cache->addresses[item->address]);
            last_address = item->address;
            group.loop = last_loop;
        } else if (item->kind == WIRE_ITEM_FRAME && sample->is_runtime_cut) {
            group.loop = last_loop; /* The walk stopped before this group's boundary. */
        }
        ARRAY_PUSH(out->groups, group);
    }
}

/* Drops each place that is out of order with its neighbours, because its address is stale. */
static void drop_stale_places(struct placer *placer)
{
    struct frame_group *previous = NULL;
    uint32_t before_previous = 0;
    ARRAY_EACH (group, placer->out->groups) {
        if (group->place == UNPLACED)
            continue;
        if (previous && group->place < before_previous) {
            group->place = UNPLACED;
            continue;
        }
        if (previous && group->place < previous->place)
            previous->place = UNPLACED;
        else if (previous)
            before_previous = previous->place;
        previous = group;
    }
}

/* Uses the function of the frames that stack addresses were found in. Stitched frames that hold a
 * boundary must be in it too. Where the frames have no addresses, as in the tail of the kernel's
 * walk, the boundaries are placed by that function. */
static void extend_by_function(struct placer *placer)
{
    const struct trace *trace = placer->trace;
    if (trace->ending != ENDING_STITCHED && placer->positioned_end == placer->depth)
        return;
    uint8_t loop = NO_LOOP;
    ARRAY_EACH (group, placer->out->groups) {
        if (group->place == UNPLACED)
            continue;
        if (group->place == BEYOND) {
            group->loop = loop;
        } else if (loop == NO_LOOP) {
            loop = intern_loop_of_frame(placer, group->place);
        } else if (!is_in_loop(&placer->loops[loop], location_of(placer, group->place))) {
            placer->is_contradicted = trace->frames.items[group->place].address == NOT_CODE;
            return;
        }
    }
}

/* Lists the calls of the sample's loops among these native frames, and returns whether it has met
 * the root of a greenlet. The frames outside that belong to the code that first switched to it. */
static bool find_calls(struct placer *placer, size_t first, size_t end)
{
    struct placement *out = placer->out;
    uint32_t last_binary = UINT32_MAX;
    out->calls.count = 0;
    for (size_t i = first; i < end; i++) {
        struct location location = location_of(placer, i);
        if (location.binary != last_binary && out->calls.count > 0 &&
            is_in_library(placer, i, "_greenlet."))
            return true;
        last_binary = location.binary;
        for (size_t number = 0; number < placer->loop_count; number++) {
            struct loop *loop = &placer->loops[number];
            if (loop->groups_left > 0 && is_in_loop(loop, location)) {
                ARRAY_PUSH(out->calls, (struct loop_call){(uint32_t)i, (uint8_t)number});
                loop->calls_left++;
                break;
            }
        }
    }
    return false;
}

/* Returns the entry of idle_sites for the address of the innermost call, and that address's hash.
 */
static struct idle_site *find_idle_site(const struct placer *placer, uint64_t *hash)
{
    const struct loop_call *call = &placer->out->calls.items[0];
    struct location location = location_of(placer, call->frame);
    uint64_t identity[] = {placer->cache->binaries[location.binary].version,
                           location.offset * 2 + location.is_return};
    *hash = map_key_of_bytes(identity, sizeof identity).low;
    return &placer->out->idle_sites[*hash % PLACEMENT_IDLE_SITES];
}

/* Notes what a whole stack shows about its innermost call, for the sake of cut stacks. */
static void note_innermost_call(struct placer *placer, bool is_idle)
{
    uint64_t hash;
    struct idle_site *site = find_idle_site(placer, &hash);
    if (site->hash == hash)
        site->is_also_busy |= !is_idle;
    else if (is_idle)
        *site = (struct idle_site){hash};
}

/* Returns whether the innermost call is known to be entering or leaving the loop. Either whole
 * stacks have shown that for its address, or its frame is much smaller than the next call's. */
static bool is_innermost_call_idle(const struct placer *placer)
{
    const struct loop_call *calls = placer->out->calls.items;
    uint64_t hash;
    const struct idle_site *site = find_idle_site(placer, &hash);
    if (site->hash == hash)
        return !site->is_also_busy;
    if (calls[0].frame != placer->leaf)
        return false;
    if (location_of(placer, placer->leaf).offset ==
        placer->loops[calls[0].loop].code->parts[0].offset)
        return true;
    if (placer->out->calls.count == 1 || calls[1].loop != calls[0].loop ||
        calls[1].frame + 1 >= placer->positioned_end)
        return false;
    return sp_of(placer, placer->leaf + 1) - sp_of(placer, placer->leaf) <
           (sp_of(placer, calls[1].frame + 1) - sp_of(placer, calls[1].frame)) / 2;
}

/* Pairs groups with calls, starting from one end. Where the next two differ in their function, it
 * passes over the group if its function has too few calls left, and else over the call. */
static void pair_up(struct placer *placer, struct frame_group *groups, size_t group_count,
                    size_t first_call, bool from_root)
{
    const struct loop_call *calls = placer->out->calls.items;
    size_t call_count = placer->out->calls.count - first_call;
    for (size_t g = 0, c = 0; g < group_count && c < call_count;) {
        struct frame_group *group = &groups[from_root ? group_count - 1 - g : g];
        const struct loop_call *call = &calls[first_call + (from_root ? call_count - 1 - c : c)];
        if (group->loop == NO_LOOP) {
            g++;
            continue;
        }
        struct loop *loop = &placer->loops[group->loop];
        bool is_pair = call->loop == group->loop;
        bool takes_group = is_pair || loop->calls_left < loop->groups_left;
        if (is_pair)
            group->place = call->frame;
        if (takes_group) {
            loop->groups_left--;
            g++;
        }
        if (is_pair || !takes_group) {
            placer->loops[call->loop].calls_left--;
            c++;
        }
    }
}

/* Places a run of groups among the native frames from `first` to `end`. */
static void place_run(struct placer *placer, struct frame_group *groups, size_t count, size_t first,
                      size_t end)
{
    const struct loop *outermost = NULL;
    for (size_t i = 0; i < placer->loop_count; i++)
        placer->loops[i].calls_left = placer->loops[i].groups_left = 0;
    for (const struct frame_group *group = groups; group < groups + count; group++) {
        if (group->place == BEYOND && group->loop != NO_LOOP)
            first = MAX(first, placer->positioned_end);
        if (group->loop != NO_LOOP) {
            placer->loops[group->loop].groups_left++;
            outermost = &placer->loops[group->loop];
        }
    }
    if (!outermost)
        return;
    bool is_greenlet = find_calls(placer, first, end);
    bool is_anchored = end < placer->depth;
    /* The agent may leave the boundaries unknown that lie outside a fiber. The root of a fiber's
     * native stack often has no CFI that marks it, and then looks like bad data. */
    bool leaves_fiber = groups[count - 1].loop == NO_LOOP;
    bool has_root = is_greenlet || reaches_root(placer) ||
                    (leaves_fiber && placer->trace->ending == ENDING_BAD_DATA);
    bool is_whole = is_anchored || (has_root && !placer->sample->is_runtime_cut);
    /* In any other fiber, a group without a call may be that of the code that resumed it. */
    bool has_same_root = is_anchored || is_greenlet || leaves_fiber || starts_in_libc(placer);
    int64_t surplus = (int64_t)outermost->calls_left - outermost->groups_left;
    bool is_near = surplus == 0 || surplus == 1 || (surplus == -1 && has_same_root);
    if (is_whole && !is_near && starts_in_libc(placer))
        placer->is_contradicted = true;
    /* Only the innermost group can be idle, so a run that follows a place is paired from there. */
    bool from_root = is_whole && is_near && first == placer->leaf;
    if (placer->out->calls.count == 0)
        return;
    struct loop *innermost = &placer->loops[placer->out->calls.items[0].loop];
    if (from_root && innermost == outermost && placer->trace->ending == ENDING_COMPLETE)
        note_innermost_call(placer, surplus == 1);
    bool skips_first = !from_root && first == placer->leaf && is_innermost_call_idle(placer);
    innermost->calls_left -= skips_first;
    pair_up(placer, groups, count, skips_first, from_root);
}

static void place_by_function(struct placer *placer)
{
    struct frame_group *groups = placer->out->groups.items;
    size_t count = placer->out->groups.count, run_start = 0, first = placer->leaf;
    for (size_t i = 0; i <= count; i++) {
        if (i < count && groups[i].place >= BEYOND)
            continue;
        size_t end = i < count ? groups[i].place : placer->depth;
        if (i > run_start)
            place_run(placer, groups + run_start, i - run_start, first, end);
        run_start = i + 1;
        first = end + 1;
    }
}

/* Returns the place for the groups outside the last one that has a place. */
static uint32_t outer_place(const struct placer *placer, uint32_t last_place)
{
    if (placer->leaf == placer->depth || !reaches_root(placer))
        return (uint32_t)placer->depth;
    size_t inner = last_place < BEYOND ? last_place : placer->leaf;
    return (uint32_t)MIN(inner + 1, placer->depth - 1);
}

static void place_remaining(struct placer *placer)
{
    struct frame_group *groups = placer->out->groups.items;
    size_t end = placer->out->groups.count;
    while (end > 0 && groups[end - 1].place >= BEYOND)
        end--;
    if (end < placer->out->groups.count) {
        uint32_t place = outer_place(placer, end > 0 ? groups[end - 1].place : UNPLACED);
        for (size_t i = end; i < placer->out->groups.count; i++) {
            if (groups[i].place == BEYOND)
                place = MAX(place, (uint32_t)MIN(placer->positioned_end, placer->depth - 1));
            groups[i].place = place;
        }
    }
    /* If the innermost group's loop is not on the stack, the group calls none of the native frames.
     * But frame pointers skip the caller of a leaf that has no frame, and that may be the loop. */
    if (end > 1 && groups[0].place == UNPLACED && groups[0].loop != NO_LOOP &&
        groups[1].place < BEYOND) {
        size_t place = placer->leaf + (placer->trace->method == WIRE_METHOD_FP);
        groups[0].place = (uint32_t)MIN(place, groups[1].place);
    }
    for (size_t i = end; i-- > 1;)
        if (groups[i - 1].place >= BEYOND)
            groups[i - 1].place = groups[i].place;
}

bool runtime_frames_place(struct placement *placement, struct rule_cache *cache,
                          const struct sample_batch *batch, const struct decoded_sample *sample,
                          const struct trace *trace)
{
    struct placer placer = {.out = placement,
                            .cache = cache,
                            .batch = batch,
                            .sample = sample,
                            .trace = trace,
                            .depth = trace->locations.count};
    placement->groups.count = 0;
    find_user_frames(&placer);
    place_by_address(&placer);
    drop_stale_places(&placer);
    extend_by_function(&placer);
    if (placer.loop_count > 0)
        place_by_function(&placer);
    place_remaining(&placer);
    return trace->ending != ENDING_STITCHED || !placer.is_contradicted;
}
