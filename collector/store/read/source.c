#include "collector/store/source.h"

#include "collector/store/directory.h"
#include "collector/store/read/load.h"
#include "collector/store/read/snapshot.h"
#include "collector/store/read/user_sql.h"
#include "collector/store/read/values.h"
#include "collector/store/sqlite/change_log.h"
#include "collector/store/sqlite/database.h"
#include "collector/store/sqlite/lock_file.h"
#include "collector/store/sqlite/stack_tree.h"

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
    DB_RUN(&self(source)->db, "BEGIN");
    return &self(source)->db;
}

static const char *copy_text(struct names *strings, sqlite3_stmt *row, int column)
{
    return names_copy(strings, db_text(row, column));
}

static bool get_profile(struct source *source, const struct profile_request *request,
                        struct profile *profile, struct error *err)
{
    ANNOUNCE_READ(self(source)->db.handle);
    struct db *db = begin_read(source);
    sqlite_load_profile(db, request, profile);
    return db_end(db, err);
}

static bool get_values(struct source *source, unsigned kind, const struct filter *range,
                       struct names *values, struct error *err)
{
    ANNOUNCE_READ(self(source)->db.handle);
    struct db *db = begin_read(source);
    sqlite_list_values(db, kind, range, values);
    return db_end(db, err);
}

static bool get_span(struct source *source, int64_t *start, int64_t *end, struct error *err)
{
    struct db *db = begin_read(source);
    *start = *end = 0;
    if (DB_RUN(db, "SELECT EXISTS (SELECT 1 FROM _chunks)")) {
        *start = DB_RUN(db, "SELECT min(time) FROM _buckets");
        *end = DB_RUN(db, "SELECT max(time + duration) FROM _buckets");
    }
    return db_end(db, err);
}

static bool get_spans(struct source *source, const struct span_request *request, struct error *err)
{
    struct db *db = begin_read(source);
    sqlite_visit_spans(db, request);
    return db_end(db, err);
}

static void read_hosts(struct db *db, struct status_facts *facts)
{
    sqlite3_stmt *row = DB_QUERY(
        db, "SELECT name, arch, kernel, cpu_model, agent_version, cpus, imported, "
            "last_seen, sampled, lost, clock_skew, coalesce(running_seen, last_seen) FROM _hosts");
    while (db_step(db, row))
        ARRAY_PUSH(facts->hosts,
                   (struct host_facts){.name = copy_text(&facts->strings, row, 0),
                                       .arch = copy_text(&facts->strings, row, 1),
                                       .kernel = copy_text(&facts->strings, row, 2),
                                       .cpu_model = copy_text(&facts->strings, row, 3),
                                       .agent_version = copy_text(&facts->strings, row, 4),
                                       .cpus = db_int(row, 5),
                                       .is_imported = sqlite3_column_int(row, 6),
                                       .last_seen = db_int(row, 7),
                                       .running_seen = db_int(row, 11),
                                       .sampled = db_int(row, 8),
                                       .lost = db_int(row, 9),
                                       .clock_skew_s = sqlite3_column_double(row, 10)});
}

static void read_runtimes(struct db *db, struct status_facts *facts)
{
    sqlite3_stmt *row =
        DB_QUERY(db, "SELECT host, runtime, version, path, problem, sampled, unread,"
                     " since, last_seen FROM runtimes");
    while (db_step(db, row))
        ARRAY_PUSH(facts->runtimes,
                   (struct runtime_facts){.host = copy_text(&facts->strings, row, 0),
                                          .name = copy_text(&facts->strings, row, 1),
                                          .version = copy_text(&facts->strings, row, 2),
                                          .path = copy_text(&facts->strings, row, 3),
                                          .problem = copy_text(&facts->strings, row, 4),
                                          .sampled = db_int(row, 5),
                                          .unread = db_int(row, 6),
                                          .since = db_int(row, 7),
                                          .last_seen = db_int(row, 8)});
}

static void read_losses(struct db *db, int64_t since, struct status_facts *facts)
{
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT host, event, reason, sum(count), max(time) FROM losses "
                                 "WHERE time >= ? GROUP BY 1, 2, 3",
                                 DB_INT(since));
    while (db_step(db, row))
        ARRAY_PUSH(facts->losses, (struct loss_facts){.host = copy_text(&facts->strings, row, 0),
                                                      .event = copy_text(&facts->strings, row, 1),
                                                      .reason = copy_text(&facts->strings, row, 2),
                                                      .count = db_int(row, 3),
                                                      .last_time = db_int(row, 4)});
}

/* Appends, for each kind of stack, the event's count in the summary and in the log of changes. */
static void count_by_kind(struct db *db, int64_t event_id, packed_entries *counts)
{
    change_log_read(db, event_id, INT64_MAX, counts);
    packed_entries_merge(counts);
    ARRAY_EACH (change, *counts)
        change->key =
            (uint64_t)DB_RUN(db, "SELECT kind FROM _stacks WHERE id = ?", DB_INT(change->key)) &
            ~STACK_MAY_HAVE_LANGUAGE;
    packed_map_read(db, packed_map_of(MAP_KIND_SUMS, event_id), 0, UINT64_MAX, counts);
    packed_entries_merge(counts);
}

static void read_stack_counts(struct db *db, struct status_facts *facts)
{
    sqlite3_stmt *event = DB_QUERY(db, "SELECT name, id FROM _events");
    while (db_step(db, event)) {
        AUTO_FREE packed_entries counts = {0};
        count_by_kind(db, db_int(event, 1), &counts);
        ARRAY_EACH (sum, counts)
            if (sum->count > 0)
                ARRAY_PUSH(facts->stacks,
                           (struct stack_facts){copy_text(&facts->strings, event, 0),
                                                STACK_KIND_METHOD(sum->key),
                                                STACK_KIND_ENDING(sum->key), sum->count});
    }
}

/* Counts pending work. Clearing is_for_reports makes an error message suggest a remedy. */
static void read_pending(struct db *db, struct pending_work *pending)
{
    if (db->failed)
        return;
    db->is_for_reports = false;
    database_count_pending(db, pending);
    db->is_for_reports = true;
    if (db->failed)
        error_wrap(&db->error, "counting pending work");
}

static bool get_status_facts(struct source *source, int64_t losses_since,
                             struct status_facts *facts, struct error *err)
{
    ANNOUNCE_READ(self(source)->db.handle);
    struct db *db = begin_read(source);
    read_hosts(db, facts);
    read_runtimes(db, facts);
    read_losses(db, losses_since, facts);
    read_stack_counts(db, facts);
    sqlite3_stmt *row = DB_QUERY(db, "SELECT state, count(*) FROM binaries GROUP BY 1");
    while (db_step(db, row))
        ARRAY_PUSH(facts->binary_states,
                   (struct state_facts){copy_text(&facts->strings, row, 0), db_int(row, 1)});
    row = DB_QUERY(db, "SELECT last_error FROM _forwarding WHERE is_on AND last_error IS NOT NULL");
    while (db_step(db, row))
        facts->forwarding_error = copy_text(&facts->strings, row, 0);
    facts->has_anonymous_code =
        DB_RUN(db, "SELECT EXISTS (SELECT 1 FROM _binaries WHERE kind = ? AND last_location)",
               DB_INT(CODE_ANONYMOUS));
    read_pending(db, &facts->pending);
    return db_end(db, err);
}

static bool get_pending(struct source *source, struct pending_work *pending, struct error *err)
{
    struct db *db = begin_read(source);
    *pending = (struct pending_work){0};
    read_pending(db, pending);
    pending->has_collector = store_has_collector(self(source)->data_dir);
    return db_end(db, err);
}

static bool get_binary_list(struct source *source, struct binary_list *list, struct error *err)
{
    struct db *db = begin_read(source);
    /* One file can supply both a binary's code and its names, and then its size counts once. */
    sqlite3_stmt *row =
        DB_QUERY(db, "SELECT name, state, build_id, origin, last_error, path, (SELECT sum(size) "
                     "FROM (SELECT DISTINCT sha256, size FROM _files WHERE binary_id = b.id)) "
                     "FROM _described_binaries b");
    while (db_step(db, row))
        ARRAY_PUSH(list->binaries,
                   (struct binary_facts){.name = copy_text(&list->strings, row, 0),
                                         .state = copy_text(&list->strings, row, 1),
                                         .build_id = copy_text(&list->strings, row, 2),
                                         .origin = copy_text(&list->strings, row, 3),
                                         .last_error = copy_text(&list->strings, row, 4),
                                         .path = copy_text(&list->strings, row, 5),
                                         .bytes = db_int(row, 6)});
    row = DB_QUERY(db, "SELECT build_id, other_paths FROM _described_binaries "
                       "WHERE other_paths NOT NULL");
    while (db_step(db, row))
        ARRAY_PUSH(list->paths, (struct path_facts){copy_text(&list->strings, row, 0),
                                                    copy_text(&list->strings, row, 1)});
    row = DB_QUERY(db, "SELECT name, distribution FROM _hosts WHERE distribution NOT NULL");
    while (db_step(db, row))
        ARRAY_PUSH(list->distributions,
                   (struct distribution_facts){copy_text(&list->strings, row, 0),
                                               copy_text(&list->strings, row, 1)});
    return db_end(db, err);
}

static bool run_sql(struct source *source, const struct sql_request *request,
                    struct renderer *renderer, struct error *err)
{
    return user_sql_run(self(source)->db.handle, request, renderer, err);
}

static bool take_snapshot(struct source *source, struct snapshot *snapshot, struct error *err)
{
    struct db *db = begin_read(source);
    sqlite_take_snapshot(db, snapshot);
    return db_end(db, err);
}

static bool check_snapshot(struct source *source, const struct filter *filter, struct error *err)
{
    struct db *db = begin_read(source);
    bool is_intact = sqlite_has_snapshot(db, filter);
    return db_end(db, err) && (is_intact || snapshot_fail_changed(err));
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
        .spans = get_spans,
        .take_snapshot = take_snapshot,
        .check_snapshot = check_snapshot,
    };
    sqlite3 *handle = database_open_reader(data_dir, err);
    if (!handle)
        return NULL;
    struct sqlite_source *source = NEW(struct sqlite_source);
    *source =
        (struct sqlite_source){{&methods}, {handle, .is_for_reports = true}, string_copy(data_dir)};
    return &source->base;
}
