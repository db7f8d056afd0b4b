#include "collector/ingest/failures.h"

#include "shared/base/clock.h"

enum {
    MIN_FAILURES = 3,
    /* An agent retries sooner than this, so no batch is waiting any more. */
    FORGET_MS = 2 * 60 * 1000,
};

static bool is_cause_known(const struct batch_failures *failures)
{
    for (enum warning_kind kind = 0; kind < WARNING_KIND_COUNT; kind++)
        if (kind != WARNING_BATCHES_FAILING && warning_types[kind].stops == DUTY_STORING &&
            warnings_has(failures->warnings, kind))
            return true;
    return false;
}

bool batch_failures_add(struct batch_failures *failures, const struct batch_id *id,
                        const struct error *err)
{
    if (is_cause_known(failures))
        return false;
    if (failures->count++ == 0)
        failures->first = *id;
    failures->has_other_batch |= memcmp(id, &failures->first, sizeof *id) != 0;
    failures->last_ms = clock_monotonic_ms();
    if (failures->count >= MIN_FAILURES && failures->has_other_batch &&
        !warnings_has(failures->warnings, WARNING_BATCHES_FAILING))
        warnings_set(failures->warnings, WARNING_BATCHES_FAILING,
                     "one batch after another cannot be stored, so agents have to keep their "
                     "samples: %s",
                     err->text);
    return failures->count >= MIN_FAILURES;
}

void batch_failures_reset(struct batch_failures *failures)
{
    if (failures->count > 0)
        warnings_clear(failures->warnings, WARNING_BATCHES_FAILING);
    *failures = (struct batch_failures){failures->warnings};
}

void batch_failures_tend(struct batch_failures *failures)
{
    if (failures->count > 0 &&
        (clock_monotonic_ms() - failures->last_ms >= FORGET_MS || is_cause_known(failures)))
        batch_failures_reset(failures);
}
