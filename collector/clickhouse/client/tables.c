/* The view _schema_N records that a node has run migration N. A view is used instead of a row in a
 * table, because it can be created on every node in the same way as the tables. A migration that
 * older releases cannot work with also creates the view _needs_schema_N. */
#include "collector/clickhouse/client/tables.h"

#include <inttypes.h>

#include "collector/model/event.h"
#include "collector/profile/profile.h"
#include "shared/base/log.h"

extern const char *const clickhouse_migrations[];

enum {
    CODE_NOT_CONFIGURED = 139,
    CODE_NO_ZOOKEEPER = 225,
    CODE_PROHIBITED = 392,
};

/* Returns an SQL expression that reads a system table from one replica of every shard, or from all
 * replicas. The caller frees it. */
static char *system_table(const char *cluster, bool from_all_replicas, const char *name)
{
    if (!cluster)
        return string_format("system.%s", name);
    AUTO_FREE char *literal = sql_copy_literal(cluster);
    return string_format("%s(%s, system.%s)", from_all_replicas ? "clusterAllReplicas" : "cluster",
                         literal, name);
}

static void append_array(struct buffer *out, const char *const *texts, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        buffer_append_string(out, i == 0 ? "[" : ", ");
        sql_append_literal(out, texts[i]);
    }
    buffer_append_byte(out, ']');
}

/* Appends an array of the languages' names, which starts with that of the number 1. */
static void append_languages(struct buffer *out)
{
    const char *names[LANGUAGE_COUNT];
    for (enum language language = 1; language < LANGUAGE_COUNT; language++)
        names[language] = language_name(language);
    append_array(out, names + 1, LANGUAGE_COUNT - 1);
}

/* Appends the value of a placeholder such as {db}. `name` points just after the opening brace. */
static void append_placeholder(struct buffer *out, const char *name, const char *database,
                               const char *cluster, bool is_on_cluster)
{
    if (text_starts_with(name, "db}"))
        buffer_printf(out, "`%s`", database);
    else if (text_starts_with(name, "db_text}"))
        sql_append_literal(out, database);
    else if (text_starts_with(name, "local}") && cluster)
        buffer_append_string(out, "_local");
    else if (text_starts_with(name, "cluster}") && cluster)
        sql_append_literal(out, cluster);
    else if (text_starts_with(name, "on}") && is_on_cluster)
        buffer_printf(out, "ON CLUSTER `%s`", cluster);
    else if (text_starts_with(name, "default_event}"))
        sql_append_literal(out, DEFAULT_EVENT);
    else if (text_starts_with(name, "method_names}"))
        append_array(out, profile_method_names, COUNT_OF(profile_method_names));
    else if (text_starts_with(name, "ending_names}"))
        append_array(out, profile_ending_names, COUNT_OF(profile_ending_names));
    else if (text_starts_with(name, "language_names}"))
        append_languages(out);
}

/* Splits a script into statements, each of which ends with a NUL, and fills in the placeholders
 * that are described at the top of the files in schema/clickhouse/. */
static void expand(const char *script, const char *database, const char *cluster,
                   bool is_on_cluster, struct buffer *statements)
{
    SCOPED_BUFFER sql = {0};
    bool needs_cluster = false;
    AUTO_FREE char *with_kinds = code_kind_expand_sql(script);
    for (const char *at = with_kinds; *at; at++) {
        if (text_starts_with(at, "--")) {
            at += strcspn(at, "\n") - 1;
        } else if (*at == '{') {
            needs_cluster |=
                text_starts_with(at, "{cluster}") || text_starts_with(at, "{in_cluster}");
            append_placeholder(&sql, at + 1, database, cluster, is_on_cluster);
            at += strcspn(at, "}");
        } else if (text_starts_with(at, ";\n")) {
            if (cluster || !needs_cluster)
                buffer_append(statements, buffer_string(&sql), sql.size + 1);
            sql.size = 0;
            needs_cluster = false;
        } else {
            buffer_append_byte(&sql, (uint8_t)*at);
        }
    }
}

/* Forgets the failure of a statement that adds a column, if the column is there already. The text
 * is compared, because the error's code depends on the version and on ON CLUSTER. */
static void allow_existing_column(struct clickhouse *client, const char *sql)
{
    if (client->failed && strstr(sql, " ADD COLUMN ") &&
        strstr(client->error.text, "already exists"))
        client->failed = false;
}

/* Runs each statement on all nodes before the next, so that a Distributed table never has a column
 * that one of its shards lacks. */
static void run_on_each_node(struct clickhouse *client, const char *cluster, const char *script)
{
    AUTO_FREE char *literal = sql_copy_literal(cluster);
    AUTO_FREE char *sql = string_format("SELECT DISTINCT concat(toString(port), ' ', host_name) "
                                        "FROM system.clusters WHERE cluster = %s",
                                        literal);
    SCOPED(names) nodes = {0};
    SCOPED_BUFFER statements = {0};
    clickhouse_select_names(client, sql, &nodes);
    expand(script, client->database, cluster, false, &statements);
    for (char *next = buffer_string(&statements); *next; next += strlen(next) + 1) {
        ARRAY_EACH (node, nodes.list) {
            if (client->failed)
                return;
            char *host;
            unsigned port = (unsigned)strtoul(*node, &host, 10);
            clickhouse_run_on_node(client, text_trim(host), port, next);
            allow_existing_column(client, next);
        }
    }
}

static void run_everywhere(struct clickhouse *client, const char *cluster, const char *script)
{
    if (client->failed)
        return;
    SCOPED_BUFFER statements = {0};
    SCOPED_BUFFER ignored = {0};
    expand(script, client->database, cluster, cluster != NULL, &statements);
    for (char *sql = buffer_string(&statements); *sql && !client->failed; sql += strlen(sql) + 1) {
        clickhouse_run(client, &(struct clickhouse_request){sql, .needs_no_database = true,
                                                            .output = &ignored});
        allow_existing_column(client, sql);
    }
    /* ON CLUSTER does not work in a cluster that has neither ZooKeeper nor Keeper, and it can be
     * turned off in any. */
    bool lacks_on_cluster = client->code == CODE_NOT_CONFIGURED ||
                            client->code == CODE_NO_ZOOKEEPER || client->code == CODE_PROHIBITED ||
                            strstr(client->error.text, "DDL background thread is not initialized");
    if (cluster && client->failed && lacks_on_cluster) {
        client->failed = false;
        run_on_each_node(client, cluster, script);
    }
}

static void read_layout(void *context, struct cursor *row)
{
    struct tables_layout *layout = context;
    layout->schema = cursor_u64(row);
    layout->needed_schema = cursor_u64(row);
    layout->has_samples = cursor_u64(row) > 0;
    SCOPED(names) scratch = {0};
    string_replace(&layout->cluster, clickhouse_take_name(row, &scratch));
}

void tables_layout_deinit(struct tables_layout *layout)
{
    free(layout->cluster);
}

void tables_read_layout(struct clickhouse *client, struct tables_layout *layout)
{
    AUTO_FREE char *sql = string_format(
        "SELECT max(toUInt64OrZero(extract(name, '^_schema_([0-9]+)$'))), "
        "max(toUInt64OrZero(extract(name, '^_needs_schema_([0-9]+)$'))), "
        "countIf(name = '_samples'), "
        "anyIf(extract(engine_full, '^Distributed[(]\\'?([^\\',]+)'), name = '_samples') "
        "FROM system.tables WHERE database = '%s' AND match(name, '^_(samples$|(needs_)?schema_)')",
        client->database);
    clickhouse_run(client,
                   &(struct clickhouse_request){sql, .needs_no_database = true,
                                                .read_row = read_layout, .context = layout});
    uint64_t known = 0;
    while (clickhouse_migrations[known])
        known++;
    if (layout->needed_schema > known)
        clickhouse_fail(client, 0,
                        "the database %s needs a newer release of farstack (schema %" PRIu64
                        ", and this one knows %" PRIu64 "); upgrade farstack",
                        client->database, layout->needed_schema, known);
    if (!client->failed && layout->cluster && *layout->cluster)
        cluster_check(client, layout->cluster);
}

/* Fails if the tables were created for a cluster and none is given now, or the other way round. */
static void check_layout(struct clickhouse *client, const char *cluster)
{
    SCOPED(tables_layout) layout = {0};
    tables_read_layout(client, &layout);
    if (!client->failed && layout.has_samples && (*layout.cluster != '\0') != (cluster != NULL))
        clickhouse_fail(
            client, 0,
            cluster ? "its tables were made for one server; drop --clickhouse-cluster, or "
                      "use another database"
                    : "its tables were made for a cluster; name it with --clickhouse-cluster");
}

/* Returns whether every node has the marker of a migration, and all the views that the migration
 * replaces. The marker alone does not tell, because a second collector that ran the same migration
 * may have been killed just after it dropped a view. */
static bool is_migrated(struct clickhouse *client, const char *cluster, struct cluster_shape shape,
                        int version)
{
    static const char drop[] = "DROP TABLE IF EXISTS {db}.";
    SCOPED_BUFFER names = {0};
    buffer_printf(&names, "'_schema_%d'", version);
    uint64_t count = 1;
    for (const char *at = clickhouse_migrations[version - 1]; (at = strstr(at, drop)); count++) {
        at += strlen(drop);
        buffer_printf(&names, ", '%.*s'", (int)strcspn(at, " "), at);
    }
    AUTO_FREE char *tables = system_table(cluster, shape.has_visible_replicas, "tables");
    uint64_t nodes = shape.has_visible_replicas ? shape.nodes : shape.shards;
    return clickhouse_number(client,
                             "SELECT count() FROM %s WHERE database = '%s' AND name IN (%s)",
                             tables, client->database, buffer_string(&names)) == count * nodes;
}

struct cluster_shape tables_migrate(struct clickhouse *client, const char *cluster)
{
    struct cluster_shape shape = cluster_check(client, cluster);
    if (shape.shards == 0)
        clickhouse_fail(client, 0,
                        "--clickhouse-cluster names none of the clusters in its system.clusters");
    check_layout(client, cluster);
    if (shape.has_visible_replicas)
        cluster_refuse_new_replica(client, cluster);
    for (int version = 1; clickhouse_migrations[version - 1] && !client->failed; version++) {
        if (is_migrated(client, cluster, shape, version))
            continue;
        AUTO_FREE char *script =
            string_format("%sCREATE VIEW IF NOT EXISTS {db}._schema_%d {on} AS SELECT 1;\n",
                          clickhouse_migrations[version - 1], version);
        run_everywhere(client, cluster, script);
        if (!client->failed)
            log_info("the ClickHouse database %s now has schema %d", client->database, version);
    }
    return shape;
}

int64_t tables_host_cutoff(int64_t cutoff)
{
    /* A host's last time bucket can end on the day after the host was last seen. */
    return (cutoff / CLICKHOUSE_DAY_S - 1) * CLICKHOUSE_DAY_S;
}

bool tables_expire(struct clickhouse *client, const char *cluster, int64_t cutoff)
{
    /* Samples are dropped first, so that none is left without its stack. _voided lists the failed
     * inserts whose rows queries ignore. It is dropped last, or those rows would count again. */
    struct cluster_shape shape = cluster_check(client, cluster);
    AUTO_FREE char *parts = system_table(cluster, shape.has_visible_replicas, "parts");
    AUTO_FREE char *sql = string_format(
        "SELECT concat('ALTER TABLE {db}.', table, ' {on} DROP PARTITION ', partition_id, ';\\n') "
        "FROM %s WHERE database = '%s' AND active AND match(table, "
        "'^_(samples|series|events|stacks|locations|coverage|spans|losses|voided|binaries)(_local)?"
        "$') "
        "AND toInt64OrZero(partition_id) < %" PRId64 " GROUP BY table, partition_id "
        "ORDER BY table NOT LIKE '_samples%%', table LIKE '_voided%%'",
        parts, client->database, cutoff / CLICKHOUSE_DAY_S);
    SCOPED(names) drops = {0};
    SCOPED_BUFFER script = {0};
    clickhouse_select_names(client, sql, &drops);
    ARRAY_EACH (drop, drops.list)
        buffer_append_string(&script, *drop);
    /* These have no days. Deleting from one rewrites it, so that is asked for only when needed. */
    static const char *const dayless[] = {"_hosts", "_runtimes"};
    AUTO_FREE char *is_old = string_format("last_seen < %" PRId64, tables_host_cutoff(cutoff));
    for (size_t i = 0; i < COUNT_OF(dayless); i++)
        if (clickhouse_number(client, "SELECT count() FROM `%s`.%s WHERE %s", client->database,
                              dayless[i], is_old))
            buffer_printf(&script, "ALTER TABLE {db}.%s{local} {on} DELETE WHERE %s;\n", dayless[i],
                          is_old);
    if (script.size > 0)
        run_everywhere(client, cluster, buffer_string(&script));
    return script.size > 0;
}
