#include "collector/query/sqlite/read_status.h"

#include "collector/store/database.h"

struct section {
    const char *sql; /* ?1 is silent_before and ?2 losses_since. */
    struct section_column {
        const char *heading; /* NULL hides it from people. */
        enum column_style style;
    } columns[11];
};

static const struct section sections[] = {
    [STATUS_HOSTS] = {"SELECT name AS host, CASE WHEN imported THEN 'imported' "
                      "WHEN last_seen < ?1 THEN 'silent' ELSE 'ok' END AS state, last_seen, "
                      "sampled, lost, clock_skew, arch, cpus, kernel, cpu_model, agent_version "
                      "FROM _hosts ORDER BY name",
                      {{"host"},
                       {"state"},
                       {"last seen", COLUMN_MOMENT},
                       {"sampled"},
                       {"lost"},
                       {"skew (s)", COLUMN_DECIMAL},
                       {"arch"}}},
    [STATUS_LOSSES] = {"SELECT host, event, reason, sum(count) AS count, max(time) AS last_time "
                       "FROM losses WHERE time >= ?2 GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1, 2, 3",
                       {{"host"}, {"event"}, {"reason"}, {"samples"}, {"last", COLUMN_MOMENT}}},
    /* One stack of each kind goes through the view, for the names of its method and ending. */
    [STATUS_STACKS] =
        {"WITH kinds AS MATERIALIZED (SELECT t.event_id, min(s.id) AS example, "
         "sum(t.count) AS count FROM _totals t JOIN _stacks s ON s.id = t.stack_id "
         "GROUP BY t.event_id, s.method, s.ending) "
         "SELECT e.name AS event, v.method, v.ending, k.count, "
         "100.0 * k.count / sum(k.count) OVER (PARTITION BY e.id) AS percent "
         "FROM kinds k CROSS JOIN stacks v ON v.stack_id = k.example "
         "JOIN _events e ON e.id = k.event_id ORDER BY 1, 4 DESC, 2, 3",
         {{"event"}, {"method"}, {"ending"}, {"samples"}, {"percent", COLUMN_PERCENT}}},
    [STATUS_BINARIES] = {"SELECT state, count(*) AS count FROM binaries GROUP BY 1 ORDER BY 1",
                         {{"state"}, {"count"}}},
};

static void read_section(struct reader *reader, const struct section *section,
                         const struct status_request *request, struct table *table)
{
    AUTO_ROWS rows = reader_prepare(reader, section->sql);
    for (int i = 0; i < sqlite3_column_count(rows); i++)
        table_add_column(table, sqlite3_column_name(rows, i), section->columns[i].heading,
                         section->columns[i].style);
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

static void read_pending(struct reader *reader, struct table *table)
{
    struct database_pending pending = {0};
    reader->failed = reader->failed || !database_pending(reader->db, &pending, reader->err);
    table_add_column(table, "work", "work", COLUMN_PLAIN);
    table_add_column(table, "count", "count", COLUMN_PLAIN);
    add_pending(table, "batches that wait for a binary", pending.parked_batches);
    add_pending(table, "binaries to fetch", pending.pending_binaries);
    add_pending(table, "binaries to look up", pending.sought_binaries);
    add_pending(table, "binaries to name", pending.unnamed_binaries);
}

void read_status(struct reader *reader, const struct status_request *request, struct status *status)
{
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        read_section(reader, &sections[i], request, &status->sections[i]);
    read_pending(reader, &status->sections[STATUS_PENDING]);
    status->silent_hosts =
        reader_integer(reader, "SELECT count(*) FROM _hosts WHERE NOT imported AND last_seen < ?1",
                       request->silent_before);
    status->lost_samples = reader_integer(reader, "SELECT sum(count) FROM _losses WHERE time >= ?1",
                                          request->losses_since);
}
