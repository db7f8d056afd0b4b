#include "collector/ingest/processor.h"

/* A smaller clock offset is measuring noise, and correcting it would only blur time buckets. */
#define MIN_CORRECTED_SKEW_MS 5000

void processor_init(struct processor *processor, struct catalog *catalog,
                    struct inspector *inspector, size_t cache_bytes)
{
    *processor =
        (struct processor){catalog, ZSTD_createDCtx(), resolver_create(inspector, cache_bytes)};
}

void processor_deinit(struct processor *processor)
{
    resolver_destroy(processor->resolver);
    ZSTD_freeDCtx(processor->zstd);
    ARRAY_FREE(processor->snapshots);
}

void process_output_deinit(struct process_output *output)
{
    decoded_batch_deinit(&output->batch);
    ARRAY_FREE(output->missing);
}

static void add_jit_table(struct binary_snapshot *snapshot, struct jit_unwind_table table)
{
    snapshot->jit_table = table;
    /* The catalog counts its versions up from 1, so they never have the high bit that is set here.
     */
    if (table.eh_frame.left > 0)
        snapshot->version =
            (map_key_of_bytes(table.eh_frame.at, table.eh_frame.left).low + table.elf_machine) >>
                2 |
            UINT64_C(1) << 62;
}

/* Copies what the catalog knows about each binary of the batch into `snapshots`, and lists the
 * missing binaries in the output. Returns whether unwinding needs any of the missing ones. */
static bool lookup_binaries(struct catalog *catalog, bool accepts_offers,
                            struct binary_snapshot *snapshots, struct process_output *output)
{
    const struct decoded_batch *batch = &output->batch;
    bool has_precise_event = false, any_required = false;
    ARRAY_EACH (event, batch->model.events)
        has_precise_event |= event->flags & WIRE_EVENT_PRECISE;
    for (size_t i = 0; i < batch->model.binaries.count; i++) {
        struct binary_ref *binary = &batch->model.binaries.items[i];
        bool is_offered = accepts_offers && batch->is_offered.items[i];
        catalog_announce(catalog, binary, is_offered, &snapshots[i]);
        add_jit_table(&snapshots[i], i < batch->unwind_tables.count ? batch->unwind_tables.items[i]
                                                                    : (struct jit_unwind_table){0});
        if (!snapshots[i].record.pending)
            continue;
        /* Kernel frames need no unwinding. But correcting the skid of a precise sample needs to
         * know where the kernel's functions start. */
        bool is_required = code_kind_has(binary->kind, CODE_NEEDS_FILE_TO_UNWIND) ||
                           (has_precise_event && code_kind_has(binary->kind, CODE_IN_KERNEL));
        ARRAY_PUSH(output->missing, (struct missing_binary){*binary, is_offered, is_required});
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

/* Adds all the samples of a valid batch to its losses. */
static void count_samples_as_lost(struct decoded_batch *batch)
{
    struct sample_batch *model = &batch->model;
    SCOPED(sample_reader) reader = sample_reader_over(batch);
    reader.skips_stacks = true;
    AUTO_FREE struct decoded_sample *sample = NEW(struct decoded_sample);
    SCOPED(map) counts = {0};
    while (sample_reader_next(&reader, sample))
        ++*map_slot(&counts, MAP_KEY(sample->model.second, sample->model.event));
    MAP_EACH (item, &counts)
        ARRAY_PUSH(model->losses,
                   (struct sample_loss){.time = model->start_time + (int64_t)item->key.high,
                                        .event = (uint32_t)item->key.low,
                                        .reason = "parked_damaged",
                                        .count = item->value});
}

enum process_status processor_run(struct processor *processor, const struct raw_batch *raw,
                                  const struct process_options *options,
                                  struct process_output *output, struct error *err)
{
    struct decoded_batch *batch = &output->batch;
    struct sample_batch *model = &batch->model;
    struct cursor body = cursor_over(raw->body.data, raw->body.size);
    if (!decoded_batch_decompress(batch, processor->zstd, body, err))
        return PROCESS_INVALID;
    if (options->required_host && strcasecmp(model->host.name, options->required_host) != 0) {
        error_set(err, ERROR_USAGE,
                  "the batch is from the host '%s', but the client certificate binds '%s'",
                  model->host.name, options->required_host);
        return PROCESS_INVALID;
    }
    model->arrival_time = raw->arrival_time;
    /* The body's size serves as an estimate for the tables and strings that were copied out of
     * it. */
    output->memory_bytes = 16 * KIB + batch->body.size;

    ARRAY_RESERVE(processor->snapshots, model->binaries.count);
    struct binary_snapshot *snapshots = processor->snapshots.items;
    bool requires_binary =
        lookup_binaries(processor->catalog, options->accepts_offers, snapshots, output);
    if (requires_binary && options->may_wait) {
        /* A batch is acknowledged before it waits for binaries, so it must be validated now. */
        if (!resolver_validate(processor->resolver, batch, err))
            return PROCESS_INVALID;
        count_samples_as_lost(batch);
        decoded_batch_free_columns(batch);
        correct_clock(model, raw->skew_ms);
        return PROCESS_MUST_WAIT;
    }
    if (!resolver_run(processor->resolver, batch, snapshots, err))
        return err->kind == ERROR_INPUT ? PROCESS_INVALID : PROCESS_FAILED;
    decoded_batch_free_columns(batch);
    correct_clock(model, raw->skew_ms);
    output->memory_bytes += model->stack_locations.capacity * sizeof *model->stack_locations.items +
                            model->samples.capacity * sizeof *model->samples.items +
                            model->branches.capacity * sizeof *model->branches.items +
                            model->locations.capacity * sizeof *model->locations.items;
    return PROCESS_DONE;
}
