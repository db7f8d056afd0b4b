#include "collector/ingest/resolver.h"

#include "collector/ingest/sample_reader.h"

/* A few bytes can describe a deep stack, so the frames of a batch have a budget of their own. */
enum {
    MAX_BATCH_FRAMES = 16 << 20
};

struct resolver {
    struct rule_cache *cache;
    struct trace trace;
    ARRAY(uint32_t) location_of_slot; /* By address * 2 + is_return; the location plus one. */
    struct map stacks;                /* Hash of a stack -> its index plus one. */
    struct sample sample;
};

struct resolver *resolver_create(struct inspector *inspector, size_t cache_bytes)
{
    struct resolver *resolver = NEW(struct resolver);
    resolver->cache = rule_cache_create(inspector, cache_bytes);
    return resolver;
}

void resolver_destroy(struct resolver *resolver)
{
    if (!resolver)
        return;
    rule_cache_destroy(resolver->cache);
    ARRAY_FREE(resolver->trace.frames);
    ARRAY_FREE(resolver->location_of_slot);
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

static bool prefetch(struct resolver *resolver, const struct batch *batch, struct error *err)
{
    SCOPED(sample_reader) reader = {0};
    sample_reader_init(&reader, batch);
    struct sample *sample = &resolver->sample;
    while (sample_reader_next(&reader, sample))
        callchain_expect(resolver->cache, &batch->modes.items[sample->event], sample);
    if (!sample_reader_check(&reader, err))
        return false;
    rule_cache_fetch(resolver->cache);
    return true;
}

static uint32_t intern_location(struct resolver *resolver, struct batch *batch,
                                const struct trace_frame *frame)
{
    uint32_t *slot = &resolver->location_of_slot.items[frame->address * 2 + frame->is_return];
    if (!*slot) {
        const struct code_address *address = &batch->addresses.items[frame->address];
        ARRAY_PUSH(batch->unwound.locations,
                   (struct unwound_location){address->offset, address->binary, frame->is_return});
        *slot = (uint32_t)batch->unwound.locations.count;
    }
    return *slot - 1;
}

static uint32_t intern_stack(struct resolver *resolver, struct batch *batch)
{
    struct unwound_batch *out = &batch->unwound;
    struct trace *trace = &resolver->trace;
    if (out->frames.count + trace->frames.count > MAX_BATCH_FRAMES && trace->frames.count > 1) {
        trace->frames.count = 1;
        trace->ending = ENDING_TRUNCATED;
    }
    size_t first = out->frames.count, depth = trace->frames.count;
    ARRAY_RESERVE(out->frames, first + depth);
    for (size_t i = 0; i < depth; i++)
        out->frames.items[first + i] = intern_location(resolver, batch, &trace->frames.items[i]);

    struct map_key key = map_key_of_bytes(out->frames.items + first, depth * sizeof(uint32_t));
    key.low += trace->method * ENDING_COUNT + trace->ending;
    uint64_t *slot = map_slot(&resolver->stacks, key);
    if (!*slot) {
        out->frames.count += depth;
        ARRAY_PUSH(out->stacks, (struct unwound_stack){(uint32_t)first, (uint32_t)depth,
                                                       trace->method, trace->ending});
        *slot = out->stacks.count;
    }
    return (uint32_t)*slot - 1;
}

bool resolver_run(struct resolver *resolver, struct batch *batch,
                  const struct cache_binary *binaries, struct error *err)
{
    rule_cache_begin(resolver->cache, binaries, batch->addresses.items, batch->addresses.count);
    if (!prefetch(resolver, batch, err))
        return false;
    ARRAY_RESERVE(resolver->location_of_slot, 2 * batch->addresses.count + 1);
    memset(resolver->location_of_slot.items, 0, 2 * batch->addresses.count * sizeof(uint32_t));
    if (resolver->stacks.capacity > 8 * batch->sample_count)
        map_deinit(&resolver->stacks);
    map_clear(&resolver->stacks);
    ARRAY_RESERVE(batch->unwound.samples, batch->sample_count);

    SCOPED(sample_reader) reader = {0};
    sample_reader_init(&reader, batch);
    struct sample *sample = &resolver->sample;
    while (sample_reader_next(&reader, sample)) {
        callchain_merge(resolver->cache, &batch->modes.items[sample->event], sample,
                        &resolver->trace);
        ARRAY_PUSH(batch->unwound.samples, (struct unwound_sample){
                                               .weight = sample->weight,
                                               .second = sample->second,
                                               .thread = sample->thread,
                                               .event = sample->event,
                                               .stack = intern_stack(resolver, batch),
                                           });
    }
    return true;
}
