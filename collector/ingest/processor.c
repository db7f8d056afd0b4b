#include "collector/ingest/processor.h"

#include "collector/unwind/resolver.h"

enum {
    /* A smaller skew is measuring noise, and correcting it would only blur bucket boundaries. */
    MIN_CORRECTED_SKEW_MS = 5000,
};

struct processor {
    struct processor_settings settings;
    ZSTD_DCtx *zstd;
    struct resolver *resolver;
    ARRAY(struct binary_snapshot) snapshots; /* One for each binary of the current batch. */
};

struct processor *processor_create(const struct processor_settings *settings)
{
    struct processor *processor = NEW(struct processor);
    processor->settings = *settings;
    processor->zstd = ZSTD_createDCtx();
    processor->resolver = resolver_create(settings->inspector, settings->cache_bytes);
    return processor;
}

void processor_destroy(struct processor *processor)
{
    if (!processor)
        return;
    resolver_destroy(processor->resolver);
    ZSTD_freeDCtx(processor->zstd);
    ARRAY_FREE(processor->snapshots);
    free(processor);
}

void process_output_deinit(struct process_output *output)
{
    if (output->storage)
        decoded_batch_deinit(output->storage);
    free(output->storage);
    ARRAY_FREE(output->missing);
}

static bool check_host(const char *host, const char *required_host, struct error *err)
{
    if (!required_host || strcasecmp(host, required_host) == 0)
        return true;
    return error_set(err, ERROR_USAGE,
                     "the batch is from the host '%s', but the client certificate binds '%s'", host,
                     required_host);
}

/* Takes a snapshot of each binary of the batch, and lists the missing ones in the output. Returns
 * whether the batch requires any missing binary. */
static bool lookup_binaries(struct processor *processor, const struct decoded_batch *batch,
                            bool accepts_offers, struct process_output *output)
{
    bool has_precise_event = false, any_required = false;
    ARRAY_EACH (event, batch->model.events)
        has_precise_event |= event->flags & WIRE_EVENT_PRECISE;
    ARRAY_RESERVE(processor->snapshots, batch->model.binaries.count);
    for (size_t i = 0; i < batch->model.binaries.count; i++) {
        const struct binary_ref *binary = &batch->model.binaries.items[i];
        struct binary_snapshot *snapshot = &processor->snapshots.items[i];
        bool is_offered = accepts_offers && batch->is_offered.items[i];
        processor->settings.lookup_binary(processor->settings.context, binary, is_offered,
                                          snapshot);
        if (!snapshot->record.pending)
            continue;
        /* Kernel frames need no unwinding. But correcting the skid of a precise sample needs to
         * know where the kernel's functions start. */
        bool is_required = code_kind_has(binary->kind, CODE_NEEDS_FILE_TO_UNWIND) ||
                           (has_precise_event && code_kind_has(binary->kind, CODE_IN_KERNEL));
        ARRAY_PUSH(output->missing, (struct missing_binary){
                                        .id = binary->id,
                                        .kind = binary->kind,
                                        .name = binary->name,
                                        .is_offered = is_offered,
                                        .is_required = is_required,
                                    });
        any_required |= is_required;
    }
    return any_required;
}

/* Shifts the batch onto the collector's clock. An imported recording keeps its own times. */
static void correct_clock(struct sample_batch *batch, int64_t skew_ms)
{
    if (batch->imported)
        return;
    batch->host.skew_ms = skew_ms;
    if (llabs(skew_ms) < MIN_CORRECTED_SKEW_MS)
        return;
    int64_t skew_s = (skew_ms + (skew_ms < 0 ? -500 : 500)) / 1000;
    batch->start_time = MAX(batch->start_time - skew_s, 0);
    ARRAY_EACH (loss, batch->losses)
        loss->time = MAX(loss->time - skew_s, 0);
}

static void describe_samples(struct process_output *output, const struct sample_batch *batch)
{
    output->samples = batch;
    output->sample_count = batch->samples.count;
    ARRAY_EACH (loss, batch->losses)
        output->lost_count += loss->count;
    output->memory_bytes += batch->stack_locations.capacity * sizeof *batch->stack_locations.items +
                            batch->samples.capacity * sizeof *batch->samples.items +
                            batch->locations.capacity * sizeof *batch->locations.items;
}

enum process_status processor_run(struct processor *processor, const struct raw_batch *raw,
                                  const struct process_options *options,
                                  struct process_output *output, struct error *err)
{
    struct decoded_batch *batch = NEW(struct decoded_batch);
    output->storage = batch;
    struct cursor body = cursor_over(raw->body.data, raw->body.size);
    if (!decoded_batch_decompress(batch, processor->zstd, body, err) ||
        !check_host(batch->model.host.name, options->required_host, err))
        return PROCESS_INVALID;
    output->host = batch->model.host.name;
    /* The size of the body stands in for the tables and strings that were copied out of it. */
    output->memory_bytes = 16 * KIB + batch->body.size;

    bool requires_binary = lookup_binaries(processor, batch, options->accepts_offers, output);
    if (requires_binary && options->may_wait) {
        /* A waiting batch is acknowledged, so this is the last chance to refuse it. */
        if (!resolver_validate(processor->resolver, batch, err))
            return PROCESS_INVALID;
        decoded_batch_free_columns(batch);
        return PROCESS_MUST_WAIT;
    }
    if (!resolver_run(processor->resolver, batch, processor->snapshots.items, err))
        return err->kind == ERROR_INPUT ? PROCESS_INVALID : PROCESS_FAILED;
    decoded_batch_free_columns(batch);
    batch->model.arrival_time = raw->arrival_time;
    correct_clock(&batch->model, raw->skew_ms);
    describe_samples(output, &batch->model);
    return PROCESS_DONE;
}
