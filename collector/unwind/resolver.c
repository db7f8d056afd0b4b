/* A first look at the samples, without their stacks, fetches the rules that they will need. They
 * are then unwound, and truncated ones are stitched to what came before. A thread that goes deep
 * for the first time is read again for that. If truncated samples are left, a last pass stitches
 * them to what came after. Shallow threads pay nothing for stitching. */
#include "collector/unwind/resolver.h"

#include "collector/unwind/lbr_stitch.h"
#include "collector/unwind/sample_reader.h"
#include "collector/unwind/stack_stitch.h"

/* A few bytes can describe a deep stack, so the frames of a batch have a budget of their own. */
enum {
    MAX_BATCH_FRAMES = 16 << 20
};

#define UNRESOLVED UINT32_MAX

enum thread_depth {
    THREAD_SHALLOW,
    THREAD_NEWLY_DEEP,
    THREAD_KNOWN, /* To the history, from an earlier batch. */
};

struct resolver {
    struct rule_cache *cache;
    struct history *history;
    struct trace trace;
    struct location_list stack;
    ARRAY(uint32_t) location_of_slot; /* By address * 2 + is_return; the location plus one. */
    struct map stacks;                /* Hash of a stack -> its index plus one. */
    ARRAY(enum thread_depth) depths;  /* By thread. */
    bool any_newly_deep;
    size_t unresolved_count;
    struct decoded_sample sample;
};

struct resolver *resolver_create(struct inspector *inspector, size_t cache_bytes)
{
    struct resolver *resolver = NEW(struct resolver);
    resolver->cache = rule_cache_create(inspector, cache_bytes / 4 * 3);
    resolver->history = history_create(cache_bytes / 4);
    return resolver;
}

void resolver_destroy(struct resolver *resolver)
{
    if (!resolver)
        return;
    rule_cache_destroy(resolver->cache);
    history_destroy(resolver->history);
    ARRAY_FREE(resolver->trace.frames);
    ARRAY_FREE(resolver->stack.locations);
    ARRAY_FREE(resolver->location_of_slot);
    ARRAY_FREE(resolver->depths);
    map_deinit(&resolver->stacks);
    free(resolver);
}

bool resolver_check(struct resolver *resolver, const struct batch *batch, struct error *err)
{
    SCOPED(sample_reader) reader = {0};
    sample_reader_init(&reader, batch);
    while (sample_reader_next(&reader, &resolver->sample))
        ;
    return sample_reader_check(&reader, err);
}

static void prefetch(struct resolver *resolver, const struct batch *batch)
{
    SCOPED(sample_reader) reader = {0};
    sample_reader_init(&reader, batch);
    reader.skips_stacks = true;
    struct decoded_sample *sample = &resolver->sample;
    bool any_unwinds = false;
    while (sample_reader_next(&reader, sample)) {
        const struct sampled_event *mode = &batch->unwound.events.items[sample->event];
        callchain_expect(resolver->cache, mode, sample);
        any_unwinds |= mode->method == WIRE_METHOD_DWARF;
    }
    if (any_unwinds)
        rule_cache_expect_returns(resolver->cache);
    rule_cache_fetch(resolver->cache);
}

static uint32_t intern_location(struct resolver *resolver, struct batch *batch,
                                const struct trace_frame *frame)
{
    uint32_t *slot = &resolver->location_of_slot.items[frame->address * 2 + frame->is_return];
    if (!*slot) {
        const struct location *address = &batch->addresses.items[frame->address];
        ARRAY_PUSH(batch->unwound.locations,
                   (struct location){address->offset, address->binary, frame->is_return});
        *slot = (uint32_t)batch->unwound.locations.count;
    }
    return *slot - 1;
}

static uint32_t intern_stack(struct resolver *resolver, struct sample_batch *out,
                             enum wire_method method, enum stack_ending ending)
{
    const uint32_t *locations = resolver->stack.locations.items;
    size_t first = out->stack_locations.count, depth = resolver->stack.locations.count;
    if (first + depth > MAX_BATCH_FRAMES && depth > 1) {
        depth = 1;
        ending = ENDING_TRUNCATED;
    }
    struct map_key key = map_key_of_bytes(locations, depth * sizeof *locations);
    key.low += method * ENDING_COUNT + ending;
    uint64_t *slot = map_slot(&resolver->stacks, key);
    if (!*slot) {
        ARRAY_RESERVE(out->stack_locations, first + depth);
        memcpy(out->stack_locations.items + first, locations, depth * sizeof *locations);
        out->stack_locations.count += depth;
        ARRAY_PUSH(out->stacks, (struct stack){(uint32_t)first, (uint32_t)depth, method, ending});
        *slot = out->stacks.count;
    }
    return (uint32_t)*slot - 1;
}

static struct map_key thread_key(const struct batch *batch, size_t thread_index)
{
    const struct batch_thread *thread = &batch->threads.items[thread_index];
    const struct sample_batch *unwound = &batch->unwound;
    uint64_t identity[] = {
        map_key_of_string(unwound->host.name).low,
        unwound->processes.items[unwound->threads.items[thread_index].process].pid,
        thread->instance,
        thread->tid,
    };
    return map_key_of_bytes(identity, sizeof identity);
}

static struct thread_history *history_of_sample(struct resolver *resolver,
                                                const struct batch *batch)
{
    return history_thread(resolver->history, thread_key(batch, resolver->sample.thread));
}

/* Fills the trace and the stack from the current sample. */
static void merge_sample(struct resolver *resolver, struct batch *batch)
{
    struct trace *trace = &resolver->trace;
    struct location_list *stack = &resolver->stack;
    callchain_merge(resolver->cache, &batch->unwound.events.items[resolver->sample.event],
                    &resolver->sample, trace);
    ARRAY_RESERVE(stack->locations, trace->frames.count);
    stack->locations.count = trace->frames.count;
    for (size_t i = 0; i < trace->frames.count; i++)
        stack->locations.items[i] = intern_location(resolver, batch, &trace->frames.items[i]);
}

/* Has the history learn the merged sample if that is whole, or complete it if it is unresolved. */
static void stitch_sample(struct resolver *resolver, struct batch *batch, uint32_t *stack)
{
    const struct trace *trace = &resolver->trace;
    struct thread_history *thread = history_of_sample(resolver, batch);
    if (!thread)
        return;
    if (*stack != UNRESOLVED) {
        if (trace->ending == ENDING_COMPLETE)
            stack_stitch_remember(resolver->history, thread, trace, &resolver->stack);
    } else if (stack_stitch_extend(resolver->history, thread, trace, &resolver->stack)) {
        *stack = intern_stack(resolver, &batch->unwound, trace->method, ENDING_STITCHED);
        resolver->unresolved_count--;
    }
}

/* Returns the index of the current sample's stack, or UNRESOLVED if it may yet be stitched. */
static uint32_t resolve_sample(struct resolver *resolver, struct batch *batch)
{
    const struct decoded_sample *sample = &resolver->sample;
    const struct sampled_event *mode = &batch->unwound.events.items[sample->event];
    enum thread_depth *depth = &resolver->depths.items[sample->thread];
    struct trace *trace = &resolver->trace;
    merge_sample(resolver, batch);
    if (trace->method == WIRE_METHOD_LBR && mode->flags & WIRE_EVENT_STITCH_LBR) {
        struct thread_history *thread = history_of_sample(resolver, batch);
        if (thread &&
            lbr_stitch(resolver->history, thread, sample, mode->lbr_depth, &resolver->stack))
            trace->ending = ENDING_STITCHED;
    }
    if (trace->method != WIRE_METHOD_DWARF)
        return intern_stack(resolver, &batch->unwound, trace->method, trace->ending);

    bool truncated = trace->ending == ENDING_TRUNCATED;
    uint32_t stack = truncated
                         ? UNRESOLVED
                         : intern_stack(resolver, &batch->unwound, trace->method, trace->ending);
    resolver->unresolved_count += truncated;
    if (*depth == THREAD_KNOWN) {
        stitch_sample(resolver, batch, &stack);
    } else if (truncated || stack_stitch_is_deep(trace)) {
        *depth = THREAD_NEWLY_DEEP;
        resolver->any_newly_deep = true;
    }
    return stack;
}

static bool resolve_samples(struct resolver *resolver, struct batch *batch, struct error *err)
{
    SCOPED(sample_reader) reader = {0};
    sample_reader_init(&reader, batch);
    struct decoded_sample *sample = &resolver->sample;
    while (sample_reader_next(&reader, sample))
        ARRAY_PUSH(batch->unwound.samples, (struct sample){
                                               .weight = sample->weight,
                                               .second = sample->second,
                                               .thread = sample->thread,
                                               .event = sample->event,
                                               .stack = resolve_sample(resolver, batch),
                                           });
    return sample_reader_check(&reader, err);
}

static void stitch_newly_deep(struct resolver *resolver, struct batch *batch)
{
    SCOPED(sample_reader) reader = {0};
    sample_reader_init(&reader, batch);
    while (sample_reader_next(&reader, &resolver->sample)) {
        if (resolver->depths.items[resolver->sample.thread] != THREAD_NEWLY_DEEP)
            continue;
        merge_sample(resolver, batch);
        stitch_sample(resolver, batch, &batch->unwound.samples.items[reader.position - 1].stack);
    }
}

/* Leaves none unresolved. */
static void stitch_rest(struct resolver *resolver, struct batch *batch)
{
    SCOPED(sample_reader) reader = {0};
    sample_reader_init(&reader, batch);
    const struct trace *trace = &resolver->trace;
    while (resolver->unresolved_count > 0 && sample_reader_next(&reader, &resolver->sample)) {
        uint32_t *stack = &batch->unwound.samples.items[reader.position - 1].stack;
        if (*stack != UNRESOLVED)
            continue;
        merge_sample(resolver, batch);
        stitch_sample(resolver, batch, stack);
        if (*stack == UNRESOLVED) {
            *stack = intern_stack(resolver, &batch->unwound, trace->method, trace->ending);
            resolver->unresolved_count--;
        }
    }
}

static void begin_batch(struct resolver *resolver, struct batch *batch)
{
    ARRAY_RESERVE(resolver->location_of_slot, 2 * batch->addresses.count + 1);
    memset(resolver->location_of_slot.items, 0, 2 * batch->addresses.count * sizeof(uint32_t));
    if (resolver->stacks.capacity > 8 * batch->sample_count)
        map_deinit(&resolver->stacks);
    map_clear(&resolver->stacks);
    ARRAY_RESERVE(batch->unwound.samples, batch->sample_count);

    history_begin(resolver->history, &batch->unwound);
    resolver->depths.count = resolver->unresolved_count = 0;
    resolver->any_newly_deep = false;
    for (size_t i = 0; i < batch->threads.count; i++) {
        bool is_known = history_knows(resolver->history, thread_key(batch, i));
        ARRAY_PUSH(resolver->depths, is_known ? THREAD_KNOWN : THREAD_SHALLOW);
    }
}

bool resolver_run(struct resolver *resolver, struct batch *batch,
                  const struct binary_snapshot *binaries, struct error *err)
{
    rule_cache_begin(resolver->cache, binaries, batch->addresses.items, batch->addresses.count);
    prefetch(resolver, batch);
    begin_batch(resolver, batch);
    if (!resolve_samples(resolver, batch, err))
        return false;
    if (resolver->any_newly_deep)
        stitch_newly_deep(resolver, batch);
    stitch_rest(resolver, batch);
    return true;
}
