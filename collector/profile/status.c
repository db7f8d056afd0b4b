#include "collector/profile/status.h"

#include "collector/model/sample.h"
#include "collector/profile/source.h"
#include "shared/base/clock.h"

const char *const status_section_names[STATUS_SECTION_COUNT] = {
    "hosts", "losses", "stacks", "binaries", "pending", "unnamed_code", "runtimes"};

enum {
    HOST_STATE_COLUMN = 1,
    LOSS_REASON_COLUMN = 2,
    LOSS_COUNT_COLUMN = 3,
    MAX_COLUMNS = 11,
    RECENT_RUNTIMES_S = 3600,
};

static const struct status_column {
    const char *name, *heading;
    enum column_style style;
} columns[STATUS_SECTION_COUNT][MAX_COLUMNS + 1] = {
    [STATUS_HOSTS] = {{"host", "host"},
                      {"state", "state"},
                      {"last_seen", "last seen", COLUMN_TIME},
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
                       {"last_time", "last", COLUMN_TIME}},
    [STATUS_STACKS] = {{"event", "event"},
                       {"method", "method"},
                       {"ending", "ending"},
                       {"count", "samples"},
                       {"percent", "percent", COLUMN_PERCENT}},
    [STATUS_BINARIES] = {{"state", "state"}, {"count", "count"}},
    [STATUS_PENDING] = {{"work", "work"}, {"count", "count"}},
    [STATUS_UNNAMED_CODE] = {{"program", "program"},
                             {"path"},
                             {"event"},
                             {"since", "since", COLUMN_TIME},
                             {"self_count"},
                             {"count", "samples"},
                             {"percent", "percent", COLUMN_PERCENT},
                             {"hosts", "hosts", COLUMN_LIST},
                             {"advice", "to name it"}},
    [STATUS_RUNTIMES] = {{"runtime", "runtime"},
                         {"versions", "versions", COLUMN_LIST},
                         {"paths", NULL, COLUMN_LIST},
                         {"hosts", "hosts", COLUMN_LIST},
                         {"sampled", "samples"},
                         {"unread"},
                         {"read_percent", "read", COLUMN_PERCENT},
                         {"problem", "problem"}},
};

static void status_facts_deinit(struct status_facts *facts)
{
    names_deinit(&facts->strings);
    ARRAY_FREE(facts->hosts);
    ARRAY_FREE(facts->runtimes);
    ARRAY_FREE(facts->losses);
    ARRAY_FREE(facts->stacks);
    ARRAY_FREE(facts->binary_states);
}

static void add_integer_or_null(struct table *table, int64_t value)
{
    if (value != 0)
        table_add_integer(table, value);
    else
        table_add_null(table);
}

/* Compares two structs whose first member is a string: a host's name, or a state of binaries. */
static int compare_first_strings(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static const char *host_state(const struct host_facts *host, const struct status_request *request)
{
    if (host->is_imported)
        return "imported";
    if (host->running_seen == 0)
        return "finished";
    if (host->running_seen >= request->silent_before)
        return "ok";
    if (host->running_seen >= request->retired_before)
        return "silent";
    return host->last_seen > host->running_seen ? "finished" : "retired";
}

static void add_hosts(struct table *table, struct status_facts *facts,
                      const struct status_request *request)
{
    ARRAY_SORT(facts->hosts, compare_first_strings);
    ARRAY_EACH (host, facts->hosts) {
        table_add_text(table, host->name);
        table_add_text(table, host_state(host, request));
        table_add_integer(table, host->last_seen);
        table_add_integer(table, host->sampled);
        table_add_integer(table, host->lost);
        table_add_real(table, host->clock_skew_s);
        table_add_text_or_null(table, host->arch);
        add_integer_or_null(table, host->cpus);
        table_add_text_or_null(table, host->kernel);
        table_add_text_or_null(table, host->cpu_model);
        table_add_text_or_null(table, host->agent_version);
    }
}

static int compare_losses(const void *left, const void *right)
{
    const struct loss_facts *a = left, *b = right;
    if (a->count != b->count)
        return COMPARE(b->count, a->count);
    int order = strcmp(a->host, b->host);
    if (order == 0)
        order = strcmp(a->event, b->event);
    return order != 0 ? order : strcmp(a->reason, b->reason);
}

static void add_losses(struct table *table, struct status_facts *facts)
{
    ARRAY_SORT(facts->losses, compare_losses);
    ARRAY_EACH (loss, facts->losses) {
        table_add_text(table, loss->host);
        table_add_text(table, loss->event);
        table_add_text(table, loss->reason);
        table_add_integer(table, loss->count);
        table_add_integer(table, loss->last_time);
    }
}

/* The next two functions return "" for an enum value that a later release of farstack stored. */
static const char *method_name(const struct stack_facts *row)
{
    return row->method < COUNT_OF(profile_method_names) ? profile_method_names[row->method] : "";
}

static const char *ending_name(const struct stack_facts *row)
{
    return row->ending < ENDING_COUNT ? profile_ending_names[row->ending] : "";
}

static int compare_stacks(const void *left, const void *right)
{
    const struct stack_facts *a = left, *b = right;
    int order = strcmp(a->event, b->event);
    if (order == 0)
        order = COMPARE(b->count, a->count);
    if (order == 0)
        order = strcmp(method_name(a), method_name(b));
    return order != 0 ? order : strcmp(ending_name(a), ending_name(b));
}

static void add_stacks(struct table *table, struct status_facts *facts)
{
    ARRAY_SORT(facts->stacks, compare_stacks);
    ARRAY_EACH (stacks, facts->stacks) {
        double event_count = 0;
        ARRAY_EACH (other, facts->stacks)
            if (strcmp(other->event, stacks->event) == 0)
                event_count += (double)other->count;
        table_add_text(table, stacks->event);
        table_add_text_or_null(table, method_name(stacks));
        table_add_text_or_null(table, ending_name(stacks));
        table_add_integer(table, stacks->count);
        table_add_real(table, event_count > 0 ? 100.0 * (double)stacks->count / event_count : 0);
    }
}

static void add_count(struct table *table, const char *label, int64_t count)
{
    if (count == 0)
        return;
    table_add_text(table, label);
    table_add_integer(table, count);
}

/* Without --since, the runtimes are those of the last hour in which any agent sent a batch. */
static int64_t runtimes_since(const struct status_facts *facts,
                              const struct status_request *request)
{
    if (request->losses_since != INT64_MIN)
        return request->losses_since;
    int64_t last_seen = 0;
    ARRAY_EACH (host, facts->hosts)
        if (!host->is_imported)
            last_seen = MAX(last_seen, host->last_seen);
    /* One collector's clock may be far ahead. */
    return MIN(last_seen, clock_wall_s()) - RECENT_RUNTIMES_S;
}

bool source_status(struct source *source, const struct status_request *request,
                   struct status *status, struct error *err)
{
    SCOPED(status_facts) facts = {0};
    if (!source->methods->status_facts(source, request->losses_since, &facts, err))
        return false;
    struct table *sections = status->sections;
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++)
        for (const struct status_column *column = columns[i]; column->name; column++)
            table_add_column(&sections[i], column->name, column->heading, column->style);
    add_hosts(&sections[STATUS_HOSTS], &facts, request);
    add_losses(&sections[STATUS_LOSSES], &facts);
    add_stacks(&sections[STATUS_STACKS], &facts);
    ARRAY_SORT(facts.binary_states, compare_first_strings);
    ARRAY_EACH (binaries, facts.binary_states)
        add_count(&sections[STATUS_BINARIES], binaries->state, binaries->count);

    struct table *work = &sections[STATUS_PENDING];
    add_count(work, "batches that wait for a binary", facts.pending.parked_batches);
    add_count(work, "binaries to fetch", facts.pending.pending_binaries);
    add_count(work, "binaries to look up", facts.pending.binaries_to_look_up);
    add_count(work, "binaries to name", facts.pending.unnamed_binaries);
    add_count(work, "parts to forward to ClickHouse", facts.pending.unsent_parts);
    add_count(work, "samples dropped before they were forwarded",
              facts.pending.dropped_unsent_samples);
    runtime_groups_fill(&status->runtimes, &facts.runtimes, runtimes_since(&facts, request));
    status->has_anonymous_code = facts.has_anonymous_code;
    string_replace(&status->forwarding_error, facts.forwarding_error);
    return true;
}

void binary_list_deinit(struct binary_list *list)
{
    names_deinit(&list->strings);
    ARRAY_FREE(list->binaries);
    ARRAY_FREE(list->paths);
    ARRAY_FREE(list->distributions);
}

static int compare_binaries(const void *left, const void *right)
{
    const struct binary_facts *a = left, *b = right;
    int order = COMPARE(*a->name == '\0', *b->name == '\0');
    if (order == 0)
        order = strcmp(a->name, b->name);
    return order != 0 ? order : strcmp(a->build_id, b->build_id);
}

bool source_binaries(struct source *source, struct binary_list *list, struct error *err)
{
    if (!source->methods->binary_list(source, list, err))
        return false;
    ARRAY_SORT(list->binaries, compare_binaries);
    return true;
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

static int64_t sum_losses(const struct status *status, bool wants_surplus)
{
    const struct table *losses = &status->sections[STATUS_LOSSES];
    int64_t sum = 0;
    for (size_t row = 0; row < table_row_count(losses); row++) {
        const char *reason = table_text(losses, table_cell(losses, row, LOSS_REASON_COLUMN));
        if ((strcmp(reason, LOSS_SAMPLED_TWICE) == 0) == wants_surplus &&
            __builtin_add_overflow(sum, table_cell(losses, row, LOSS_COUNT_COLUMN)->integer, &sum))
            return INT64_MAX;
    }
    return sum;
}

int64_t status_lost_samples(const struct status *status)
{
    return sum_losses(status, false);
}

int64_t status_surplus_samples(const struct status *status)
{
    return sum_losses(status, true);
}

void status_deinit(struct status *status)
{
    free(status->forwarding_error);
    runtime_groups_deinit(&status->runtimes);
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++)
        table_deinit(&status->sections[i]);
}

/* The names are keys of the HTTP API, so they must not change. */
static const struct {
    const char *name;
    size_t offset;
} pending_counts[] = {
    {"parked_batches", offsetof(struct pending_work, parked_batches)},
    {"pending_binaries", offsetof(struct pending_work, pending_binaries)},
    {"sought_binaries", offsetof(struct pending_work, binaries_to_look_up)},
    {"unsent_parts", offsetof(struct pending_work, unsent_parts)},
    {"failing_sends", offsetof(struct pending_work, failing_sends)},
    {"dropped_unsent_samples", offsetof(struct pending_work, dropped_unsent_samples)},
    {"unnamed_binaries", offsetof(struct pending_work, unnamed_binaries)},
    {"last_change", offsetof(struct pending_work, last_change)},
    {"summarized_change", offsetof(struct pending_work, summarized_change)},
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
