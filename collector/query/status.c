#include "collector/query/status.h"

const char *const status_section_names[STATUS_SECTION_COUNT] = {"hosts", "losses", "stacks",
                                                                "binaries", "pending"};

void status_deinit(struct status *status)
{
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++)
        table_deinit(&status->sections[i]);
}

static const struct {
    const char *name;
    size_t offset;
} pending_counts[] = {
    {"parked_batches", offsetof(struct database_pending, parked_batches)},
    {"pending_binaries", offsetof(struct database_pending, pending_binaries)},
    {"sought_binaries", offsetof(struct database_pending, sought_binaries)},
    {"unnamed_binaries", offsetof(struct database_pending, unnamed_binaries)},
};

json_t *pending_to_json(const struct database_pending *pending)
{
    json_t *object = json_pack("{sb}", "has_collector", pending->has_collector);
    for (size_t i = 0; i < COUNT_OF(pending_counts); i++) {
        const int64_t *count = (const void *)((const char *)pending + pending_counts[i].offset);
        json_object_set_new(object, pending_counts[i].name, json_integer(*count));
    }
    return object;
}

bool pending_from_json(const json_t *object, struct database_pending *pending)
{
    for (size_t i = 0; i < COUNT_OF(pending_counts); i++) {
        int64_t *count = (void *)((char *)pending + pending_counts[i].offset);
        *count = json_integer_value(json_object_get(object, pending_counts[i].name));
    }
    const json_t *has_collector = json_object_get(object, "has_collector");
    pending->has_collector = json_is_true(has_collector);
    return json_is_boolean(has_collector);
}
