/* A decoded sample is large, so the resolver holds only one at a time, and reads the batch's
 * columns in up to four passes:
 *
 * 1. fetch_rules skims the samples, and fetches the unwind rules that they will need.
 * 2. resolve_samples unwinds each sample, and records its stack if its thread is in the history.
 * 3. record_newly_deep records the stacks of the threads that were not in the history, but turned
 *    out to have deep stacks.
 * 4. stitch_cut_stacks stitches the stacks that were cut off. It comes last, because a later sample
 *    of the batch may show that there is a second way to a frame.
 *
 * The last two passes run only when they have work to do. A thread whose stacks are shallow never
 * enters the history, and so costs nothing extra. */
#include "collector/unwind/resolver.h"

#include "collector/unwind/callchain.h"
#include "collector/unwind/generated_stack.h"
#include "collector/unwind/runtime_frames.h"
#include "collector/unwind/stitch.h"
#include "collector/unwind/taken_branches.h"
#include "shared/base/text.h"

/* A few bytes of input can describe a deep stack, so the total number of frames in a batch is
 * limited. Beyond the limit, stacks are cut to their leaf. */
#define MAX_BATCH_FRAMES (16 << 20)

/* Replaces the stack index of a sample whose stack is cut off and may still be stitched. */
#define UNRESOLVED UINT32_MAX

enum thread_state {
    THREAD_SHALLOW,
    THREAD_NEWLY_DEEP, /* The thread has a deep or cut stack, but no stitching history yet. */
    THREAD_IN_HISTORY, /* The stitching history has this thread from an earlier batch. */
};

struct resolver {
    struct rule_cache cache;
    struct history *history;

    /* The fields below describe the current batch. */
    struct decoded_batch *batch;
    ARRAY(uint32_t) location_of_slot; /* address * 2 + is_return -> location index plus one */
    struct map inferred_locations; /* a location outside the address table -> its index plus one */
    struct map stacks;             /* hash of a stack -> its index plus one */
    ARRAY(enum thread_state) thread_states; /* One for each thread of the batch. */
    bool any_newly_deep;
    bool has_jit_code;
    size_t unresolved_count;
    struct decoded_sample sample;  /* The current sample. */
    struct trace trace;            /* The current sample's stack. */
    struct decoded_sample stretch; /* Native frames between those of its generated code. */
    struct placement placement;    /* Where its runtime's frames go. */
};

struct resolver *resolver_create(struct inspector *inspector, size_t cache_bytes)
{
    struct resolver *resolver = NEW(struct resolver);
    resolver->cache = (struct rule_cache){.inspector = inspector, .max_bytes = cache_bytes / 4 * 3};
    resolver->history = history_create(cache_bytes / 4);
    return resolver;
}

void resolver_destroy(struct resolver *resolver)
{
    rule_cache_deinit(&resolver->cache);
    history_destroy(resolver->history);
    ARRAY_FREE(resolver->trace.frames);
    ARRAY_FREE(resolver->trace.locations);
    placement_deinit(&resolver->placement);
    ARRAY_FREE(resolver->location_of_slot);
    ARRAY_FREE(resolver->thread_states);
    map_deinit(&resolver->inferred_locations);
    map_deinit(&resolver->stacks);
    free(resolver);
}

bool resolver_validate(struct resolver *resolver, const struct decoded_batch *batch,
                       struct error *err)
{
    SCOPED(sample_reader) reader = sample_reader_over(batch);
    while (sample_reader_next(&reader, &resolver->sample))
        ;
    return sample_reader_finish(&reader, err);
}

static void fetch_rules(struct resolver *resolver, const struct decoded_batch *batch)
{
    SCOPED(sample_reader) reader = sample_reader_over(batch);
    reader.skips_stacks = true;
    struct decoded_sample *sample = &resolver->sample;
    bool any_dwarf = false;
    while (sample_reader_next(&reader, sample)) {
        const struct sampled_event *event = &batch->model.events.items[sample->model.event];
        callchain_request_sites(&resolver->cache, event, sample);
        if (sample->runtime_depth > 0)
            runtime_frames_fetch(&resolver->cache, sample);
        any_dwarf |= event->method == WIRE_METHOD_DWARF;
    }
    if (any_dwarf)
        rule_cache_request_returns(&resolver->cache);
    rule_cache_fetch(&resolver->cache);
}

/* Returns the index of a code address among the batch's locations, and adds it if it is new. */
static inline uint32_t intern_address(struct resolver *resolver, uint32_t address, bool is_return)
{
    uint32_t *slot = &resolver->location_of_slot.items[address * 2 + is_return];
    if (!*slot) {
        struct location location = resolver->batch->addresses.items[address];
        location.is_return = is_return;
        ARRAY_PUSH(resolver->batch->model.locations, location);
        *slot = (uint32_t)resolver->batch->model.locations.count;
    }
    return *slot - 1;
}

/* With -X perf, Python calls its loop through trampolines, which a perf map names after the same
 * functions that the trace has from the runtime. This removes them. One whose name has not come yet
 * is known by its place: it calls the native frame that runs Python's frames. */
static void remove_python_trampolines(const struct sample_batch *batch, struct trace *trace)
{
    enum code_kind callee = CODE_UNKNOWN, callees_callee = CODE_UNKNOWN;
    size_t kept = 0;
    ARRAY_EACH (location, trace->locations) {
        const struct binary_ref *binary =
            &batch->binaries.items[batch->locations.items[*location].binary];
        bool is_trampoline = binary->kind == CODE_JIT_FUNCTION
                                 ? text_starts_with(binary->name, "py::")
                                 : binary->kind == CODE_ANONYMOUS && callee == CODE_ELF &&
                                       callees_callee == CODE_PYTHON;
        if (!is_trampoline)
            trace->locations.items[kept++] = *location;
        callees_callee = callee;
        callee = binary->kind;
    }
    trace->locations.count = kept ?: trace->locations.count;
}

static bool has_jit_code(const struct sample_batch *batch)
{
    ARRAY_EACH (binary, batch->binaries)
        if (code_kind_has(binary->kind, CODE_IS_JIT))
            return true;
    return false;
}

/* Inserts the frames of the current sample's runtime into the trace's locations. Returns false, and
 * changes nothing, if they show that the trace was stitched wrongly. */
static bool add_runtime_frames(struct resolver *resolver)
{
    const struct decoded_sample *sample = &resolver->sample;
    struct trace *trace = &resolver->trace;
    if (!runtime_frames_place(&resolver->placement, &resolver->cache, &resolver->batch->model,
                              sample, trace))
        return false;
    size_t native_count = trace->locations.count;
    for (size_t i = 0; i < sample->runtime_depth; i++)
        trace->locations.count += sample->runtime_stack[i].kind == WIRE_ITEM_FRAME;
    ARRAY_RESERVE(trace->locations, trace->locations.count);
    uint32_t *out = trace->locations.items + trace->locations.count;
    const struct frame_group *groups = resolver->placement.groups.items;
    for (size_t g = resolver->placement.groups.count; g-- > 0;) {
        while (native_count > groups[g].place)
            *--out = trace->locations.items[--native_count];
        for (size_t i = groups[g].end, first = g > 0 ? groups[g - 1].end : 0; i-- > first;)
            if (sample->runtime_stack[i].kind == WIRE_ITEM_FRAME)
                *--out = intern_address(resolver, sample->runtime_stack[i].address, false);
    }
    if (resolver->has_jit_code && !sample->is_runtime_cut)
        remove_python_trampolines(&resolver->batch->model, trace);
    if (sample->is_runtime_cut &&
        (trace->ending == ENDING_COMPLETE || trace->ending == ENDING_STITCHED))
        trace->ending = ENDING_TRUNCATED;
    return true;
}

/* Returns the index of the current sample's stack among the batch's stacks, and adds it if it is
 * new. Returns UNRESOLVED if the sample's runtime refutes a stitch. */
static uint32_t intern_stack(struct resolver *resolver)
{
    if (resolver->sample.runtime_depth > 0 && !generated_stack_is_in(&resolver->sample) &&
        !add_runtime_frames(resolver))
        return UNRESOLVED;
    struct sample_batch *model = &resolver->batch->model;
    enum wire_method method = resolver->trace.method;
    enum stack_ending ending = resolver->trace.ending;
    const uint32_t *locations = resolver->trace.locations.items;
    size_t first = model->stack_locations.count, depth = resolver->trace.locations.count;
    if (first + depth > MAX_BATCH_FRAMES && depth > 1) {
        depth = 1;
        ending = ENDING_TRUNCATED;
    }
    struct map_key key = map_key_of_bytes(locations, depth * sizeof *locations);
    key.low += method * ENDING_COUNT + ending;
    uint64_t *slot = map_slot(&resolver->stacks, key);
    if (!*slot) {
        ARRAY_RESERVE(model->stack_locations, first + depth);
        memcpy(model->stack_locations.items + first, locations, depth * sizeof *locations);
        model->stack_locations.count += depth;
        ARRAY_PUSH(model->stacks, (struct stack){(uint32_t)first, (uint32_t)depth, method, ending});
        *slot = model->stacks.count;
    }
    return (uint32_t)*slot - 1;
}

static struct map_key thread_key(const struct decoded_batch *batch, size_t thread_index)
{
    const struct thread_identity *thread = &batch->threads.items[thread_index];
    const struct sample_batch *model = &batch->model;
    uint32_t pid = model->processes.items[model->threads.items[thread_index].process].pid;
    uint64_t host = map_key_of_string(model->host.name).low;
    uint64_t identity[] = {host, pid, thread->instance, thread->tid};
    return map_key_of_bytes(identity, sizeof identity);
}

static struct thread_history *history_of_sample(struct resolver *resolver)
{
    struct map_key key = thread_key(resolver->batch, resolver->sample.model.thread);
    return history_thread(resolver->history, key);
}

/* Returns the location's index in the batch, and adds it if it is new. */
static uint32_t intern_inferred(struct resolver *resolver, struct location location)
{
    struct sample_batch *model = &resolver->batch->model;
    struct map_key key =
        MAP_KEY((uint64_t)location.binary * 2 + location.is_return, location.offset);
    uint64_t *slot = map_slot(&resolver->inferred_locations, key);
    if (!*slot) {
        ARRAY_PUSH(model->locations, location);
        *slot = model->locations.count;
    }
    return (uint32_t)*slot - 1;
}

/* Unwinds the current sample into resolver->trace, and adds its new locations to the batch. */
static void merge_sample(struct resolver *resolver)
{
    struct sample_batch *model = &resolver->batch->model;
    struct trace *trace = &resolver->trace;
    callchain_merge(&resolver->cache, &model->events.items[resolver->sample.model.event],
                    &resolver->sample, trace);
    if (generated_stack_is_in(&resolver->sample))
        generated_stack_extend(&resolver->cache, resolver->batch, &resolver->sample,
                               &resolver->stretch, trace);
    ARRAY_RESERVE(trace->locations, trace->frames.count);
    trace->locations.count = trace->frames.count;
    const struct location *inferred = trace->inferred;
    for (size_t i = 0; i < trace->frames.count; i++) {
        const struct trace_frame *frame = &trace->frames.items[i];
        if (frame->address == NOT_CODE) {
            trace->locations.items[i] = intern_inferred(resolver, *inferred++);
            continue;
        }
        trace->locations.items[i] = intern_address(resolver, frame->address, frame->is_return);
    }
}

/* Returns whether the current sample's stack is of a kind that is stitched. */
static bool takes_part_in_stitching(const struct resolver *resolver)
{
    const struct sampled_event *event =
        &resolver->batch->model.events.items[resolver->sample.model.event];
    const struct trace *trace = &resolver->trace;
    if (trace->ending == ENDING_BAD_DATA || generated_stack_is_in(&resolver->sample))
        return false;
    if (trace->method == WIRE_METHOD_DWARF)
        return !trace->has_unverified_step;
    return trace->method == WIRE_METHOD_LBR && event->flags & WIRE_EVENT_STITCH_LBR;
}

static void record_sample(struct resolver *resolver)
{
    struct thread_history *thread = history_of_sample(resolver);
    if (thread)
        stitch_record(thread, &resolver->trace);
}

/* Returns the index of the current sample's stack, or UNRESOLVED if it is cut off. */
static uint32_t resolve_sample(struct resolver *resolver, struct decoded_batch *batch)
{
    const struct decoded_sample *sample = &resolver->sample;
    const struct sampled_event *event = &batch->model.events.items[sample->model.event];
    enum thread_state *state = &resolver->thread_states.items[sample->model.thread];
    struct trace *trace = &resolver->trace;
    merge_sample(resolver);
    if (!takes_part_in_stitching(resolver))
        return intern_stack(resolver);

    bool is_lbr = trace->method == WIRE_METHOD_LBR;
    bool is_cut =
        is_lbr ? sample->branch_count == event->lbr_depth : trace->ending == ENDING_TRUNCATED;
    if (*state == THREAD_IN_HISTORY) {
        record_sample(resolver);
    } else if (is_lbr || is_cut || stitch_is_deep(trace)) {
        *state = THREAD_NEWLY_DEEP;
        resolver->any_newly_deep = true;
    }
    resolver->unresolved_count += is_cut;
    return is_cut ? UNRESOLVED : intern_stack(resolver);
}

static bool resolve_samples(struct resolver *resolver, struct decoded_batch *batch,
                            struct error *err)
{
    SCOPED(sample_reader) reader = sample_reader_over(batch);
    struct decoded_sample *sample = &resolver->sample;
    while (sample_reader_next(&reader, sample)) {
        sample->model.stack = resolve_sample(resolver, batch);
        taken_branches_add(batch, sample);
        ARRAY_PUSH(batch->model.samples, sample->model);
    }
    return sample_reader_finish(&reader, err);
}

static void record_newly_deep(struct resolver *resolver, struct decoded_batch *batch)
{
    SCOPED(sample_reader) reader = sample_reader_over(batch);
    while (sample_reader_next(&reader, &resolver->sample)) {
        if (resolver->thread_states.items[resolver->sample.model.thread] != THREAD_NEWLY_DEEP)
            continue;
        merge_sample(resolver);
        if (takes_part_in_stitching(resolver))
            record_sample(resolver);
    }
}

static void stitch_cut_stacks(struct resolver *resolver, struct decoded_batch *batch)
{
    SCOPED(sample_reader) reader = sample_reader_over(batch);
    while (resolver->unresolved_count > 0 && sample_reader_next(&reader, &resolver->sample)) {
        uint32_t *stack = &batch->model.samples.items[reader.position - 1].stack;
        if (*stack != UNRESOLVED)
            continue;
        merge_sample(resolver);
        struct thread_history *thread = history_of_sample(resolver);
        if (thread && stitch_extend(thread, &resolver->trace))
            resolver->trace.ending = ENDING_STITCHED;
        *stack = intern_stack(resolver);
        if (*stack == UNRESOLVED) {
            merge_sample(resolver);
            *stack = intern_stack(resolver);
        }
        resolver->unresolved_count--;
    }
}

static void begin_batch(struct resolver *resolver, struct decoded_batch *batch)
{
    ARRAY_RESERVE(resolver->location_of_slot, 2 * batch->addresses.count + 1);
    memset(resolver->location_of_slot.items, 0, 2 * batch->addresses.count * sizeof(uint32_t));
    /* Clearing a map costs time in proportion to its capacity, so an oversized one is freed. */
    if (resolver->stacks.capacity > 8 * batch->sample_count)
        map_deinit(&resolver->stacks);
    map_clear(&resolver->stacks);
    map_deinit(&resolver->inferred_locations);
    ARRAY_RESERVE(batch->model.samples, batch->sample_count);

    resolver->batch = batch;
    history_begin(resolver->history, &batch->model);
    resolver->thread_states.count = 0;
    resolver->unresolved_count = 0;
    resolver->any_newly_deep = false;
    resolver->has_jit_code = has_jit_code(&batch->model);
    for (size_t i = 0; i < batch->threads.count; i++) {
        bool is_known = history_has_thread(resolver->history, thread_key(batch, i));
        ARRAY_PUSH(resolver->thread_states, is_known ? THREAD_IN_HISTORY : THREAD_SHALLOW);
    }
}

bool resolver_run(struct resolver *resolver, struct decoded_batch *batch,
                  const struct binary_snapshot *binaries, struct error *err)
{
    const struct error *failure = &resolver->cache.failure;
    rule_cache_begin(&resolver->cache, binaries, batch->addresses.items, batch->addresses.count);
    fetch_rules(resolver, batch);
    begin_batch(resolver, batch);
    bool is_valid = failure->kind == ERROR_NONE && resolve_samples(resolver, batch, err);
    if (is_valid && resolver->any_newly_deep)
        record_newly_deep(resolver, batch);
    if (is_valid)
        stitch_cut_stacks(resolver, batch);
    /* Unwinding fetches any rules that fetch_rules did not foresee, and that can fail too. */
    if (failure->kind == ERROR_NONE)
        return is_valid;
    history_discard_batch(resolver->history);
    *err = *failure;
    return false;
}
