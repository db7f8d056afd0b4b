#include "collector/query/reports/snapshot.h"

#include "shared/base/clock.h"

bool handle_snapshot(struct report_context *context, struct error *err)
{
    struct snapshot snapshot = {.time = clock_wall_s(), .fixes_samples = true};
    if (!context->source->methods->take_snapshot(context->source, &snapshot, err))
        return false;
    AUTO_FREE char *text = snapshot_format(&snapshot);
    json_auto_t *body = json_pack("{ss sI sI}", "snapshot", text, "time", (json_int_t)snapshot.time,
                                  "end", (json_int_t)MIN(snapshot.until, snapshot.time));
    json_dumpf(body, context->output->out, 0);
    fputc('\n', context->output->out);
    return true;
}
