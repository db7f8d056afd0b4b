#include "collector/store/source.h"

#include "collector/store/read/load.h"
#include "collector/store/read/user_sql.h"
#include "collector/store/sqlite/database.h"

struct sqlite_source {
    struct source base;
    struct db db;
    char *data_dir;
};

static struct sqlite_source *self(struct source *source)
{
    return (struct sqlite_source *)source;
}

static void destroy(struct source *source)
{
    db_deinit(&self(source)->db);
    free(self(source)->data_dir);
    free(source);
}

static struct db *begin_read(struct source *source)
{
    db_begin_read(&self(source)->db);
    return &self(source)->db;
}

static const char *copy_text(struct names *strings, sqlite3_stmt *row, int column)
{
    return names_copy(strings, db_text(row, column));
}

static bool get_profile(struct source *source, const struct profile_request *request,
                        struct profile *profile, struct error *err)
{
    struct db *db = begin_read(source);
    sqlite_load_profile(db, request, profile);
    return db_end_read(db, err);
}

static bool get_values(struct source *source, unsigned kind, struct names *values,
                       struct error *err)
{
    static const char *const queries[VALUES_KIND_COUNT] = {
        [FIELD_HOST] = "SELECT name FROM _hosts ORDER BY 1",
        [FIELD_SERVICE] = "SELECT DISTINCT service FROM _workloads ORDER BY 1",
        [FIELD_CONTAINER] = "SELECT DISTINCT container FROM _workloads ORDER BY 1",
        [FIELD_COMM] = "SELECT DISTINCT comm FROM _workloads ORDER BY 1",
        [FIELD_THREAD] = "SELECT DISTINCT thread FROM _series ORDER BY 1",
        [FIELD_PID] = "SELECT DISTINCT pid FROM _series WHERE pid >= 0 ORDER BY 1",
        [FIELD_STATE] = "SELECT DISTINCT state FROM _series ORDER BY 1",
        [VALUES_OF_EVENTS] = "SELECT name FROM _events ORDER BY 1",
        [VALUES_OF_LABELS] = ("SELECT DISTINCT key || '=' || value FROM "
                              "(SELECT DISTINCT labels FROM _workloads), json_each(labels) "
                              "ORDER BY 1"),
    };
    struct db *db = begin_read(source);
    sqlite3_stmt *row = DB_QUERY(db, queries[kind]);
    while (db_step(db, row))
        names_intern(values, db_text(row, 0));
    return db_end_read(db, err);
}

static bool get_span(struct source *source, int64_t *start, int64_t *end, struct error *err)
{
    struct db *db = begin_read(source);
    *start = *end = 0;
    if (DB_RUN(db, "SELECT EXISTS (SELECT 1 FROM _totals)")) {
        *start = DB_RUN(db, "SELECT min(time) FROM _buckets");
        *end = DB_RUN(db, "SELECT max(time + duration) FROM _buckets");
    }
    return db_end_read(db, err);
}

static void read_hosts(struct db *db, struct status_facts *facts)
{
    sqlite3_stmt *row =
        DB_QUERY(db, "SELECT name, arch, kernel, cpu_model, agent_version, cpus, imported, "
                     "last_seen, sampled, lost, clock_skew FROM _hosts");
    while (db_step(db, row)) {
        struct host_facts host = {
            .name = copy_text(&facts->strings, row, 0),
            .arch = copy_text(&facts->strings, row, 1),
            .kernel = copy_text(&facts->strings, row, 2),
            .cpu_model = copy_text(&facts->strings, row, 3),
            .agent_version = copy_text(&facts->strings, row, 4),
            .cpus = sqlite3_column_int64(row, 5),
            .is_imported = sqlite3_column_int(row, 6),
            .last_seen = sqlite3_column_int64(row, 7),
            .sampled = sqlite3_column_int64(row, 8),
            .lost = sqlite3_column_int64(row, 9),
            .clock_skew_s = sqlite3_column_double(row, 10),
        };
        ARRAY_PUSH(facts->hosts, host);
    }
}

static void read_losses(struct db *db, int64_t since, struct status_facts *facts)
{
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT host, event, reason, sum(count), max(time) FROM losses "
                                 "WHERE time >= ? GROUP BY 1, 2, 3",
                                 DB_INT(since));
    while (db_step(db, row)) {
        struct loss_facts loss = {
            .host = copy_text(&facts->strings, row, 0),
            .event = copy_text(&facts->strings, row, 1),
            .reason = copy_text(&facts->strings, row, 2),
            .count = sqlite3_column_int64(row, 3),
            .last_time = sqlite3_column_int64(row, 4),
        };
        ARRAY_PUSH(facts->losses, loss);
    }
}

static void read_stack_counts(struct db *db, struct status_facts *facts)
{
    sqlite3_stmt *row =
        DB_QUERY(db, "SELECT (SELECT name FROM _events WHERE id = t.event_id), s.method, s.ending, "
                     "sum(t.count) FROM _totals t JOIN _stacks s ON s.id = t.stack_id "
                     "GROUP BY t.event_id, s.method, s.ending");
    while (db_step(db, row)) {
        struct stack_facts stacks = {
            .event = copy_text(&facts->strings, row, 0),
            .method = sqlite3_column_int(row, 1),
            .ending = sqlite3_column_int(row, 2),
            .count = sqlite3_column_int64(row, 3),
        };
        ARRAY_PUSH(facts->stacks, stacks);
    }
}

static bool get_status_facts(struct source *source, int64_t losses_since,
                             struct status_facts *facts, struct error *err)
{
    struct db *db = begin_read(source);
    read_hosts(db, facts);
    read_losses(db, losses_since, facts);
    read_stack_counts(db, facts);
    sqlite3_stmt *row = DB_QUERY(db, "SELECT state, count(*) FROM binaries GROUP BY 1");
    while (db_step(db, row))
        ARRAY_PUSH(facts->binary_states, (struct state_facts){copy_text(&facts->strings, row, 0),
                                                              sqlite3_column_int64(row, 1)});
    row = DB_QUERY(db, "SELECT last_error FROM _forwarding WHERE is_on AND last_error IS NOT NULL");
    while (db_step(db, row))
        facts->forwarding_error = copy_text(&facts->strings, row, 0);
    if (!db->failed)
        db->failed = !database_pending(db->handle, &facts->pending, &db->error);
    return db_end_read(db, err);
}

static bool get_pending(struct source *source, struct pending_work *pending, struct error *err)
{
    bool succeeded = database_pending(self(source)->db.handle, pending, err);
    pending->has_collector = store_has_collector(self(source)->data_dir);
    return succeeded;
}

static bool get_binary_list(struct source *source, struct binary_list *list, struct error *err)
{
    struct db *db = begin_read(source);
    /* One file can serve a binary in both roles, and then its size counts once. */
    sqlite3_stmt *row =
        DB_QUERY(db, "SELECT name, state, build_id, origin, last_error, path, (SELECT sum(size) "
                     "FROM (SELECT DISTINCT sha256, size FROM _files WHERE binary_id = b.id)) "
                     "FROM _described_binaries b");
    while (db_step(db, row)) {
        struct binary_facts binary = {
            .name = copy_text(&list->strings, row, 0),
            .state = copy_text(&list->strings, row, 1),
            .build_id = copy_text(&list->strings, row, 2),
            .origin = copy_text(&list->strings, row, 3),
            .last_error = copy_text(&list->strings, row, 4),
            .path = copy_text(&list->strings, row, 5),
            .bytes = sqlite3_column_int64(row, 6),
        };
        ARRAY_PUSH(list->binaries, binary);
    }
    return db_end_read(db, err);
}

static bool run_sql(struct source *source, const struct sql_request *request,
                    struct renderer *renderer, struct error *err)
{
    return user_sql_run(self(source)->db.handle, request, renderer, err);
}

struct source *store_source_create(const char *data_dir, struct error *err)
{
    static const struct source_methods methods = {
        .destroy = destroy,
        .load = get_profile,
        .values = get_values,
        .span = get_span,
        .status_facts = get_status_facts,
        .pending = get_pending,
        .binary_list = get_binary_list,
        .sql = run_sql,
    };
    sqlite3 *handle = database_open_reader(data_dir, err);
    if (!handle)
        return NULL;
    struct sqlite_source *source = NEW(struct sqlite_source);
    *source = (struct sqlite_source){{&methods}, {.handle = handle}, string_copy(data_dir)};
    return &source->base;
}
