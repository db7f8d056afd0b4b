#include "agent/encode/batch.h"

#include "shared/wire/framing.h"

static const char *const reason_names[] = {
    [LOSS_RING_FULL] = "ring_full",
    [LOSS_HARDWARE] = "hardware",
    [LOSS_MALFORMED] = "malformed",
    [LOSS_SPOOL_FULL] = "spool_full",
    [LOSS_REFUSED] = "refused",
    [LOSS_STORE_GONE] = "store_gone",
    [LOSS_SPOOL_DAMAGED] = "spool_damaged",
    [LOSS_TOO_MANY_THREADS] = "too_many_threads",
    [LOSS_THROTTLED] = "throttled",
};

void losses_add(struct losses *losses, struct loss loss)
{
    if (loss.count == 0)
        return;
    ARRAY_EACH (earlier, losses->list) {
        if (earlier->event == loss.event && earlier->reason == loss.reason) {
            earlier->count += loss.count;
            return;
        }
    }
    ARRAY_PUSH(losses->list, loss);
}

void losses_pack(const struct losses *losses, struct buffer *out)
{
    pack_string(out, "losses");
    pack_array(out, losses->list.count);
    ARRAY_EACH (loss, losses->list) {
        pack_array(out, 4);
        pack_uint(out, loss->event);
        pack_int(out, loss->second);
        pack_string(out, reason_names[loss->reason]);
        pack_uint(out, loss->count);
    }
}

enum loss_reason loss_reason_by_name(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(reason_names); i++)
        if (strcmp(name, reason_names[i]) == 0)
            return (enum loss_reason)i;
    return LOSS_MALFORMED;
}

void batch_destroy(struct batch *batch)
{
    if (!batch)
        return;
    ARRAY_EACH (binary, batch->binaries)
        binary_release(*binary);
    ARRAY_FREE(batch->binaries);
    ARRAY_FREE(batch->samples_by_event);
    ARRAY_FREE(batch->losses.list);
    buffer_deinit(&batch->body);
    buffer_deinit(&batch->plan);
    free(batch);
}

bool batch_has_same_plan(const struct batch *a, const struct batch *b)
{
    return a->plan.size == b->plan.size &&
           (!a->plan.size || memcmp(a->plan.data, b->plan.data, a->plan.size) == 0);
}

static void count_as_lost(const struct batch *batch, enum loss_reason reason, struct losses *losses)
{
    for (uint32_t event = 0; event < batch->samples_by_event.count; event++)
        losses_add(losses, (struct loss){event, reason, batch->start_s,
                                         batch->samples_by_event.items[event]});
    ARRAY_EACH (loss, batch->losses.list)
        losses_add(losses, *loss);
}

struct batch *batch_tombstone(const struct batch *batch, enum loss_reason reason,
                              const struct batch *absorbed)
{
    struct batch *tombstone = NEW(struct batch);
    *tombstone = (struct batch){.id = batch->id,
                                .is_tombstone = true,
                                .plan_keys = batch->plan_keys,
                                .start_s = batch->start_s,
                                .clock = batch->clock};
    buffer_append(&tombstone->plan, batch->plan.data, batch->plan.size);
    count_as_lost(batch, reason, &tombstone->losses);
    if (absorbed) {
        tombstone->absorbed = absorbed->id;
        count_as_lost(absorbed, reason, &tombstone->losses);
        /* The clock may have been set between the two batches. */
        ARRAY_EACH (loss, tombstone->losses.list)
            loss->second = batch->start_s;
    }
    /* The body has no "seconds" key, so that reports do not count this time as sampled. */
    SCOPED_BUFFER packed = {0};
    pack_map(&packed, tombstone->plan_keys + 2);
    buffer_append(&packed, tombstone->plan.data, tombstone->plan.size);
    pack_int_field(&packed, "start", tombstone->start_s);
    losses_pack(&tombstone->losses, &packed);
    ZSTD_CCtx *compressor = ZSTD_createCCtx();
    wire_compress(compressor, packed.data, packed.size, 1, &tombstone->body);
    ZSTD_freeCCtx(compressor);
    return tombstone;
}
