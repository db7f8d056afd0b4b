#include "collector/profile/snapshot.h"

#include <errno.h>
#include <inttypes.h>

#include "shared/base/text.h"
#include "shared/options/units.h"

#define MAX_TIME (INT64_C(1) << 40)

char *snapshot_format(const struct snapshot *snapshot)
{
    return string_format("%" PRId64 "-%" PRId64 "-%" PRId64 "-%" PRId64 "-%" PRId64 "-%" PRId64,
                         snapshot->time, snapshot->until, snapshot->last_block,
                         snapshot->last_location, snapshot->samples_check, snapshot->names_check);
}

bool snapshot_parse(const char *text, struct snapshot *snapshot, struct error *err)
{
    *snapshot = (struct snapshot){.last_block = INT64_MAX};
    int64_t *const numbers[] = {&snapshot->time,          &snapshot->until,
                                &snapshot->last_block,    &snapshot->last_location,
                                &snapshot->samples_check, &snapshot->names_check};
    AUTO_FREE char *copy = string_copy(text);
    char *rest = copy;
    size_t count = 0;
    bool is_valid = true;
    while (is_valid && rest && count < COUNT_OF(numbers)) {
        uint64_t number = 0;
        is_valid = units_parse_count(strsep(&rest, "-"), 0, INT64_MAX, &number, err);
        *numbers[count++] = (int64_t)number;
    }
    snapshot->fixes_samples = count > 1;
    snapshot->is_checked = count == COUNT_OF(numbers);
    if (!is_valid || rest || snapshot->time > MAX_TIME || (count > 2 && !snapshot->is_checked))
        return error_set(err, ERROR_USAGE, "'%s' is not from the report 'snapshot'", text);
    return true;
}

bool snapshot_fail_changed(struct error *err)
{
    error_set(err, ERROR_INPUT,
              "the stored samples or their names have changed since the snapshot; take a new one");
    err->errno_value = ESTALE;
    return false;
}

void snapshot_summarize(const struct snapshot *snapshot, json_t *summary)
{
    if (!snapshot || !snapshot->is_checked || !snapshot->selection)
        return;
    AUTO_FREE char *selection = string_format("%" PRIx64, snapshot->selection);
    json_auto_t *addition =
        json_pack("{s{so}}", "digests", selection, json_sprintf("%" PRIx64, snapshot->digest));
    json_object_update_recursive(summary, addition);
}
