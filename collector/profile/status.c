#include "collector/profile/status.h"

const char *const status_section_names[STATUS_SECTION_COUNT] = {"hosts", "losses", "stacks",
                                                                "binaries", "pending"};

enum {
    HOST_STATE_COLUMN = 1,
    LOSS_COUNT_COLUMN = 3,
    MOST_COLUMNS = 11,
};

static const struct status_column {
    const char *name, *heading;
    enum column_style style;
} columns[STATUS_SECTION_COUNT][MOST_COLUMNS] = {
    [STATUS_HOSTS] = {{"host", "host"},
                      {"state", "state"},
                      {"last_seen", "last seen", COLUMN_MOMENT},
                      {"sampled", "sampled"},
                      {"lost", "lost"},
                      {"clock_skew", "skew (s)", COLUMN_DECIMAL},
                      {"arch", "arch"},
                      {"cpus"},
                      {"kernel"},
                      {"cpu_model"},
                      {"agent_version"}},
    [STATUS_LOSSES] = {{"host", "host"},
                       {"event", "event"},
                       {"reason", "reason"},
                       {"count", "samples"},
                       {"last_time", "last", COLUMN_MOMENT}},
    [STATUS_STACKS] = {{"event", "event"},
                       {"method", "method"},
                       {"ending", "ending"},
                       {"count", "samples"},
                       {"percent", "percent", COLUMN_PERCENT}},
    [STATUS_BINARIES] = {{"state", "state"}, {"count", "count"}},
    [STATUS_PENDING] = {{"work", "work"}, {"count", "count"}},
};

void status_add_columns(struct status *status)
{
    for (size_t section = 0; section < STATUS_SECTION_COUNT; section++)
        for (const struct status_column *column = columns[section];
             column < columns[section] + MOST_COLUMNS && column->name; column++)
            table_add_column(&status->sections[section], column->name, column->heading,
                             column->style);
}

int64_t status_silent_hosts(const struct status *status)
{
    const struct table *hosts = &status->sections[STATUS_HOSTS];
    int64_t count = 0;
    for (size_t row = 0; row < table_row_count(hosts); row++)
        count +=
            strcmp(table_text(hosts, table_cell(hosts, row, HOST_STATE_COLUMN)), "silent") == 0;
    return count;
}

int64_t status_lost_samples(const struct status *status)
{
    const struct table *losses = &status->sections[STATUS_LOSSES];
    int64_t sum = 0;
    for (size_t row = 0; row < table_row_count(losses); row++)
        if (__builtin_add_overflow(sum, table_cell(losses, row, LOSS_COUNT_COLUMN)->integer, &sum))
            return INT64_MAX;
    return sum;
}

void status_deinit(struct status *status)
{
    free(status->forwarding_error);
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++)
        table_deinit(&status->sections[i]);
}

static const struct {
    const char *name;
    size_t offset;
} pending_counts[] = {
    {"parked_batches", offsetof(struct pending_work, parked_batches)},
    {"pending_binaries", offsetof(struct pending_work, pending_binaries)},
    {"sought_binaries", offsetof(struct pending_work, sought_binaries)},
    {"unsent_parts", offsetof(struct pending_work, unsent_parts)},
    {"failing_sends", offsetof(struct pending_work, failing_sends)},
    {"dropped_unsent_samples", offsetof(struct pending_work, dropped_unsent_samples)},
    {"unnamed_binaries", offsetof(struct pending_work, unnamed_binaries)},
};

json_t *pending_to_json(const struct pending_work *pending)
{
    json_t *object = json_pack("{sb}", "has_collector", pending->has_collector);
    for (size_t i = 0; i < COUNT_OF(pending_counts); i++) {
        const int64_t *count = (const void *)((const char *)pending + pending_counts[i].offset);
        json_object_set_new(object, pending_counts[i].name, json_integer(*count));
    }
    return object;
}

bool pending_from_json(const json_t *object, struct pending_work *pending)
{
    for (size_t i = 0; i < COUNT_OF(pending_counts); i++) {
        int64_t *count = (void *)((char *)pending + pending_counts[i].offset);
        *count = json_integer_value(json_object_get(object, pending_counts[i].name));
    }
    const json_t *has_collector = json_object_get(object, "has_collector");
    pending->has_collector = json_is_true(has_collector);
    return json_is_boolean(has_collector);
}
