#include "agent/pipeline/batch.h"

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

void losses_deinit(struct losses *losses)
{
    ARRAY_FREE(losses->list);
}

const char *loss_reason_name(enum loss_reason reason)
{
    static const char *const names[] = {
        [LOSS_RING_FULL] = "ring_full", [LOSS_HARDWARE] = "hardware",
        [LOSS_MALFORMED] = "malformed", [LOSS_SPOOL_FULL] = "spool_full",
        [LOSS_REFUSED] = "refused",     [LOSS_STORE_GONE] = "store_gone",
    };
    return names[reason];
}

void batch_destroy(struct batch *batch)
{
    if (!batch)
        return;
    ARRAY_EACH (binary, batch->binaries)
        binary_release(*binary);
    ARRAY_FREE(batch->binaries);
    ARRAY_FREE(batch->samples_by_event);
    losses_deinit(&batch->losses);
    buffer_deinit(&batch->body);
    free(batch);
}

void batch_count_as_lost(const struct batch *batch, enum loss_reason reason, struct losses *losses)
{
    for (uint32_t event = 0; event < batch->samples_by_event.count; event++)
        losses_add(losses, (struct loss){event, reason, batch->start_s,
                                         batch->samples_by_event.items[event]});
    ARRAY_EACH (loss, batch->losses.list)
        losses_add(losses, *loss);
}
