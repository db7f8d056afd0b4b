#include "collector/clickhouse/client/settings.h"

#include <jansson.h>

static const struct clickhouse_setting for_reading[] = {
    /* These change what a query means, and some change the types of a view's columns. */
    {"dialect", "clickhouse"},
    {"join_use_nulls", "0", .affects_ddl = true},
    {"group_by_use_nulls", "0", .affects_ddl = true},
    {"any_join_distinct_right_table_keys", "0"},
    {"aggregate_functions_null_for_empty", "0", .affects_ddl = true},
    {"empty_result_for_aggregation_by_empty_set", "0"},
    {"prefer_column_name_to_alias", "0", .affects_ddl = true},
    {"transform_null_in", "0", .affects_ddl = true},
    {"cast_keep_nullable", "0"},
    {"count_distinct_implementation", "uniqExact"},
    {"asterisk_include_virtual_columns", "0", .affects_ddl = true},
    {"final", "0", SETTING_OPTIONAL},

    /* These leave rows out, or add some. */
    {"limit", "0"},
    {"offset", "0"},
    {"additional_result_filter", ""},
    {"additional_table_filters", "{}"},
    {"extremes", "0"},
    {"use_query_cache", "0"},

    /* A profile's limits still apply, but a query that reaches one must fail, not end early. */
    {"read_overflow_mode", "throw"},
    {"read_overflow_mode_leaf", "throw"},
    {"timeout_overflow_mode", "throw"},
    {"timeout_overflow_mode_leaf", "throw"},
    {"group_by_overflow_mode", "throw"},
    {"sort_overflow_mode", "throw"},
    {"result_overflow_mode", "throw"},
    {"set_overflow_mode", "throw"},
    {"join_overflow_mode", "throw"},
    {"transfer_overflow_mode", "throw"},
    {"distinct_overflow_mode", "throw"},

    /* A result must have the merged rows of all shards. A row is not always on the shard that its
     * key names, because shards can be added. */
    {"skip_unavailable_shards", "0", SETTING_REQUIRED_IN_CLUSTER},
    {"optimize_skip_unused_shards", "0", SETTING_REQUIRED_IN_CLUSTER},
    {"force_optimize_skip_unused_shards", "0", SETTING_OPTIONAL},
    {"distributed_group_by_no_merge", "0", SETTING_REQUIRED_IN_CLUSTER},
    {"allow_experimental_parallel_reading_from_replicas", "0"},

    /* These change how the result of a user's query is written. */
    {"output_format_json_quote_64bit_floats", "0", SETTING_OPTIONAL},
    {"output_format_json_quote_decimals", "0", SETTING_OPTIONAL},
    {"output_format_json_quote_denormals", "0", SETTING_OPTIONAL},
    {0},
};

static const struct clickhouse_setting for_writing[] = {
    /* An insert may succeed only once every row is in a table, on the shard that its key names.
     * Either of the first two settings is enough, and loses_inserts checks that one is left. */
    {"async_insert", "0", SETTING_OPTIONAL},
    {"wait_for_async_insert", "1", SETTING_OPTIONAL},
    {"insert_distributed_sync", "1"},
    {"insert_shard_id", "0", SETTING_REQUIRED_IN_CLUSTER},
    {"input_format_allow_errors_num", "0"},
    {"input_format_allow_errors_ratio", "0"},

    /* A block that equals an earlier one is not a repeat: the earlier may have been dropped. */
    {"insert_deduplicate", "0", SETTING_OPTIONAL},
    {"deduplicate_insert", "disable", SETTING_OPTIONAL},
    {"insert_deduplication_token", ""},

    /* A table must have the types that the schema gives it. */
    {"data_type_default_nullable", "0", .affects_ddl = true},

    /* A change of a table may succeed only once every node has made it. */
    {"mutations_sync", "1", SETTING_OPTIONAL, .affects_ddl = true},
    {"distributed_ddl_output_mode", "throw", SETTING_REQUIRED_IN_CLUSTER},
    {"distributed_ddl_task_timeout", "180", SETTING_OPTIONAL},

    /* A migration replaces views that other views use, and a day can exceed 50 GB. */
    {"check_referential_table_dependencies", "0", SETTING_OPTIONAL, .affects_ddl = true},
    {"max_partition_size_to_drop", "0", SETTING_OPTIONAL, .affects_ddl = true},
    {0},
};

/* Reads an array of names with their values into a JSON object. */
static void read_server_settings(void *settings, struct cursor *row)
{
    SCOPED_BUFFER name = {0};
    SCOPED_BUFFER value = {0};
    for (uint64_t count = cursor_varint(row); count > 0 && !row->failed; count--) {
        row_text(row_take_text(row), &name);
        row_text(row_take_text(row), &value);
        if (!row->failed)
            json_object_set_new(settings, buffer_string(&name), json_string(buffer_string(&value)));
    }
}

/* Fetches the values that the pinned settings have on the server, and that of `readonly`. They come
 * as one row, so that a profile's `limit` cannot hide some of them. */
static void fetch_server_settings(struct clickhouse *client, const char *names, json_t *settings)
{
    AUTO_FREE char *sql = string_format("SELECT groupArray((name, value)) FROM system.settings "
                                        "WHERE name IN ('readonly'%s)",
                                        names);
    clickhouse_run(client, &(struct clickhouse_request){sql, .needs_no_database = true,
                                                        .read_row = read_server_settings,
                                                        .context = settings});
    if (!json_object_get(settings, "readonly"))
        clickhouse_fail(
            client, 0,
            "the user's settings profile hides rows of system.settings; remove `offset` "
            "and any filters from it");
}

static const char *value_of(const json_t *settings, const char *name)
{
    return json_string_value(json_object_get(settings, name));
}

/* If the last statement failed because the user may not change a setting that we can do without,
 * stops sending that setting, forgets the failure and returns true. */
static bool give_up_locked_setting(struct clickhouse *client)
{
    if (!client->failed ||
        (client->code != CLICKHOUSE_SETTING_CONSTRAINT && client->code != CLICKHOUSE_READONLY))
        return false;
    ARRAY_EACH (setting, client->pinned) {
        AUTO_FREE char *in_constraint_error = string_format("Setting %s ", setting->name);
        AUTO_FREE char *in_readonly_error = string_format("'%s'", setting->name);
        if (setting->need == SETTING_REQUIRED ||
            (!strstr(client->error.text, in_constraint_error) &&
             !strstr(client->error.text, in_readonly_error)))
            continue;
        if (setting->need == SETTING_REQUIRED_IN_CLUSTER)
            client->locked_cluster_setting = setting->name;
        *setting = client->pinned.items[--client->pinned.count];
        client->failed = false;
        return true;
    }
    return false;
}

static void fetch_without_locked_settings(struct clickhouse *client, const char *names,
                                          json_t *settings)
{
    do
        fetch_server_settings(client, names, settings);
    while (give_up_locked_setting(client));
}

/* Returns whether the server would acknowledge rows that it has only in memory. */
static bool loses_inserts(const json_t *settings)
{
    return strcmp(value_of(settings, "async_insert") ?: "0", "0") != 0 &&
           strcmp(value_of(settings, "wait_for_async_insert") ?: "1", "0") == 0;
}

void clickhouse_pin_settings(struct clickhouse *client, enum clickhouse_use use)
{
    client->locked_cluster_setting = NULL;
    client->pinned.count = 0;
    for (const struct clickhouse_setting *each = for_reading; each->name; each++)
        ARRAY_PUSH(client->pinned, *each);
    for (const struct clickhouse_setting *each = for_writing;
         use == CLICKHOUSE_WRITING && each->name; each++)
        ARRAY_PUSH(client->pinned, *each);
    SCOPED_BUFFER names = {0};
    ARRAY_EACH (setting, client->pinned)
        buffer_printf(&names, ", '%s'", setting->name);

    /* The question itself is asked with all the settings, since a profile can spoil its answer too.
     * If the server lacks one, or the user may not change one, it is asked again without them. */
    json_auto_t *server = json_object();
    fetch_without_locked_settings(client, buffer_string(&names), server);
    size_t wanted_count = client->pinned.count;
    bool was_rejected = client->failed && (client->code == CLICKHOUSE_UNKNOWN_SETTING ||
                                           client->code == CLICKHOUSE_READONLY);
    if (was_rejected) {
        client->failed = false;
        client->pinned.count = 0;
        fetch_server_settings(client, buffer_string(&names), server);
    }
    if (client->failed)
        return;

    client->readonly = (int)strtol(value_of(server, "readonly"), NULL, 10);
    client->pinned.count = 0;
    for (size_t i = 0; i < wanted_count; i++) {
        struct clickhouse_setting wanted = client->pinned.items[i];
        const char *value = value_of(server, wanted.name);
        /* With readonly=1, an older server refuses even a setting that would change nothing. */
        if (value && (client->readonly != 1 || strcmp(value, wanted.value) != 0))
            client->pinned.items[client->pinned.count++] = wanted;
    }
    if (use == CLICKHOUSE_WRITING && client->readonly)
        clickhouse_fail(client, 0, "the user %s has readonly=%d, but a collector has to write",
                        client->credentials.user, client->readonly);
    /* Only now can an older server tell which of its settings are locked. */
    if (was_rejected && !client->failed)
        fetch_without_locked_settings(client, buffer_string(&names), server);
    if (loses_inserts(server))
        clickhouse_fail(client, 0,
                        "async_insert=1 with wait_for_async_insert=0 can lose rows; let farstack "
                        "change one of them in the user's settings profile");
}

static void append_pairs(struct buffer *sql, const struct clickhouse_setting *settings)
{
    for (; settings->name; settings++)
        if (settings->need != SETTING_OPTIONAL)
            buffer_printf(sql, " OR name = '%s' AND value != '%s'", settings->name,
                          settings->value);
}

/* A server passes a setting on to the other nodes only if the statement or its user's profile has
 * changed it there. For any other, a node follows the profile of the user in remote_servers. */
void clickhouse_check_node_settings(struct clickhouse *client, enum clickhouse_use use)
{
    /* A node sets `limit` and `offset` to 0 once it has added them to the query, so they show only
     * by being changed there and not on the first server. */
    SCOPED_BUFFER is_wrong = {0};
    buffer_append_string(&is_wrong, "name IN ('limit', 'offset') AND changed AND NOT has((SELECT "
                                    "groupArray(name) FROM system.settings WHERE changed), name)");
    append_pairs(&is_wrong, for_reading);
    if (use == CLICKHOUSE_WRITING)
        append_pairs(&is_wrong, for_writing);
    SCOPED(names) wrong = {0};
    clickhouse_select(client, clickhouse_read_name, &wrong,
                      "SELECT arrayStringConcat(arraySort(groupUniqArray(name)), ', ') "
                      "FROM _node_settings WHERE %s HAVING count() > 0",
                      buffer_string(&is_wrong));
    if (use == CLICKHOUSE_WRITING && wrong.list.count == 0)
        clickhouse_select(client, clickhouse_read_name, &wrong,
                          "SELECT max(name) FROM _node_settings "
                          "WHERE name = 'async_insert' AND value != '0' "
                          "OR name = 'wait_for_async_insert' AND value = '0' "
                          "HAVING uniqExact(name) = 2");
    if (wrong.list.count > 0)
        clickhouse_fail(client, 0,
                        "a node's settings profile for the user in remote_servers could change "
                        "results or lose rows; remove from it %s",
                        names_text(&wrong, 0));
}
