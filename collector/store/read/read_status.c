#include "collector/store/read/read_status.h"

#include "collector/store/database.h"

/* ?1 is silent_before and ?2 losses_since. */
static const char *const queries[] = {
    [STATUS_HOSTS] = ("SELECT name, CASE WHEN imported THEN 'imported' "
                      "WHEN last_seen < ?1 THEN 'silent' ELSE 'ok' END, last_seen, "
                      "sampled, lost, clock_skew, arch, cpus, kernel, cpu_model, agent_version "
                      "FROM _hosts ORDER BY name"),
    [STATUS_LOSSES] = ("SELECT host, event, reason, sum(count), max(time) "
                       "FROM losses WHERE time >= ?2 GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1, 2, 3"),
    /* One stack of each kind goes through the view, for the names of its method and ending. */
    [STATUS_STACKS] = ("WITH kinds AS MATERIALIZED (SELECT t.event_id, min(s.id) AS example, "
                       "sum(t.count) AS count FROM _totals t JOIN _stacks s ON s.id = t.stack_id "
                       "GROUP BY t.event_id, s.method, s.ending) "
                       "SELECT e.name, v.method, v.ending, k.count, "
                       "100.0 * k.count / sum(k.count) OVER (PARTITION BY e.id) "
                       "FROM kinds k CROSS JOIN stacks v ON v.stack_id = k.example "
                       "JOIN _events e ON e.id = k.event_id ORDER BY 1, 4 DESC, 2, 3"),
    [STATUS_BINARIES] = "SELECT state, count(*) FROM binaries GROUP BY 1 ORDER BY 1",
};

static void read_section(struct reader *reader, const char *sql,
                         const struct status_request *request, struct table *table)
{
    AUTO_ROWS rows = reader_prepare(reader, sql);
    for (READER_BIND(rows, request->silent_before, request->losses_since);
         reader_next(reader, rows);)
        reader_copy_row(rows, table);
}

static void add_pending(struct table *table, const char *work, int64_t count)
{
    if (count == 0)
        return;
    table_add_text(table, work);
    table_add_integer(table, count);
}

static void read_pending(struct reader *reader, struct status *status)
{
    struct table *table = &status->sections[STATUS_PENDING];
    struct pending_work pending = {0};
    reader->failed = reader->failed || !database_pending(reader->db, &pending, reader->err);
    add_pending(table, "batches that wait for a binary", pending.parked_batches);
    add_pending(table, "binaries to fetch", pending.pending_binaries);
    add_pending(table, "binaries to look up", pending.sought_binaries);
    add_pending(table, "binaries to name", pending.unnamed_binaries);
    add_pending(table, "parts to forward to ClickHouse", pending.unsent_parts);
    add_pending(table, "samples dropped before they were forwarded",
                pending.dropped_unsent_samples);
    AUTO_ROWS rows = reader_prepare(
        reader, "SELECT last_error FROM _forwarding WHERE is_on AND last_error IS NOT NULL");
    if (reader_next(reader, rows))
        status->forwarding_error = string_copy(reader_text(rows, 0));
}

void read_status(struct reader *reader, const struct status_request *request, struct status *status)
{
    status_add_columns(status);
    for (size_t i = 0; i < COUNT_OF(queries); i++)
        read_section(reader, queries[i], request, &status->sections[i]);
    read_pending(reader, status);
}
