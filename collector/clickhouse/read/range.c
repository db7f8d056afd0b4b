/* A time bucket is in the range if it ends after --since, but the tables are sorted by the start of
 * the bucket. To use that order, a query must say where a bucket that contains --since can start.
 * A bucket starts at a multiple of its width, so each width gives one such time. */
#include "collector/clickhouse/read/range.h"

#include <inttypes.h>

#include "collector/clickhouse/client/tables.h"

enum {
    MAX_WIDTH_DAYS = 100,
    FEW_SAMPLES = 100000, /* Reading this many takes about as long as starting a query. */
};

static int64_t start_of(int64_t time, int64_t width)
{
    return time - (time % width + width) % width;
}

/* Appends the alternatives that find a bucket which contains `since` and starts before `first`, but
 * has no coverage of its own. Each costs a read for every host, so only usual widths are tried. */
static void append_uncovered_starts(struct buffer *sql, int64_t since, int64_t first)
{
    static const int64_t widths[] = {10, 60, 5 * 60L, CLICKHOUSE_HOUR_S, CLICKHOUSE_DAY_S};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        int64_t start = start_of(since, widths[i]);
        if (start >= first)
            continue;
        buffer_printf(sql, " OR hour = %" PRId64 " AND time = %" PRId64, start / CLICKHOUSE_HOUR_S,
                      start);
        first = start;
    }
}

static void append_overlap(struct buffer *sql, const struct filter *filter)
{
    buffer_append_string(sql, "1");
    if (filter->has_since)
        buffer_printf(sql, " AND time + duration > %" PRId64, filter->since);
    if (filter->has_until)
        buffer_printf(sql, " AND time < %" PRId64, filter->until);
    if (filter_fixes_samples(filter))
        buffer_printf(sql, " AND time < %" PRId64, filter->snapshot->until);
}

char *range_of_coverage(const struct filter *filter)
{
    struct buffer sql = {0};
    append_overlap(&sql, filter);
    if (filter->has_since) {
        int64_t day_before = filter->since - CLICKHOUSE_DAY_S;
        buffer_printf(&sql, " AND (time > %" PRId64 " OR time IN (%" PRId64, day_before,
                      day_before);
        for (int64_t days = 2; days <= MAX_WIDTH_DAYS; days++)
            buffer_printf(&sql, ", %" PRId64, start_of(filter->since, days * CLICKHOUSE_DAY_S));
        buffer_append_string(&sql, "))");
    }
    return buffer_take_string(&sql);
}

char *range_of_samples(const struct filter *filter, int64_t first_covered, uint32_t first_day)
{
    struct buffer sql = {0};
    append_overlap(&sql, filter);
    if (filter->has_until)
        buffer_printf(&sql, " AND hour <= %" PRId64, filter->until / CLICKHOUSE_HOUR_S);
    if (filter->has_since) {
        buffer_printf(&sql, " AND day >= %" PRId64,
                      MAX(MIN((int64_t)first_day, filter->since / CLICKHOUSE_DAY_S) - 1, 0));
        int64_t first = MIN(first_covered, filter->since);
        buffer_printf(&sql, " AND (hour >= %" PRId64 " AND time >= %" PRId64,
                      first / CLICKHOUSE_HOUR_S, first);
        append_uncovered_starts(&sql, filter->since, first);
        buffer_append_byte(&sql, ')');
    }
    return buffer_take_string(&sql);
}

char *range_select_samples(const struct filter *filter, int64_t first_covered, uint32_t first_day)
{
    AUTO_FREE char *condition = range_of_samples(filter, first_covered, first_day);
    /* The primary key also selects the rows around each possible start of a wide bucket. PREWHERE
     * rejects them before their labels are read. */
    if (filter->has_since)
        return string_format("_samples PREWHERE time + duration > %" PRId64 " WHERE %s",
                             filter->since, condition);
    return string_format("_samples WHERE %s", condition);
}

struct extent {
    int64_t first_time;
    uint64_t samples;
    uint32_t first_day, last_day;
};

static void read_extent(void *context, struct cursor *row)
{
    struct extent *extent = context;
    extent->first_time = (int64_t)cursor_u64(row);
    extent->samples = cursor_u64(row);
    extent->first_day = cursor_u32(row);
    extent->last_day = cursor_u32(row);
}

/* _series tells only the day on which a series occurred. Where pods come and go, a day has more
 * series than a few minutes have samples, so this chooses the table with fewer rows to read. */
char *range_find_series(struct clickhouse *client, const struct filter *filter)
{
    if (!filter_narrows_time(filter))
        return string_copy("_series WHERE 1");
    struct extent extent = {.first_time = INT64_MAX, .first_day = UINT32_MAX};
    AUTO_FREE char *on_coverage = range_of_coverage(filter);
    clickhouse_select(client, read_extent, &extent,
                      "SELECT min(time), sum(sampled), min(day), max(day) FROM _coverage WHERE %s "
                      "HAVING count() > 0",
                      on_coverage);
    AUTO_FREE char *of_days =
        string_format("_series WHERE day BETWEEN %u AND %u", extent.first_day, extent.last_day);
    if (extent.samples > FEW_SAMPLES &&
        extent.samples >
            clickhouse_number(client, "SELECT count() FROM `%s`.%s", client->database, of_days))
        return TAKE(of_days);
    return range_select_samples(filter, extent.first_time, extent.first_day);
}
