#include "collector/store/source.h"

#include "collector/store/database.h"
#include "collector/store/read/load.h"
#include "collector/store/read/read_binaries.h"
#include "collector/store/read/read_status.h"
#include "collector/store/read/user_sql.h"

struct sqlite_source {
    struct source base;
    sqlite3 *db;
    char *data_dir;
};

static struct sqlite_source *self(struct source *source)
{
    return (struct sqlite_source *)source;
}

static void destroy(struct source *source)
{
    sqlite3_close(self(source)->db);
    free(self(source)->data_dir);
    free(source);
}

static bool get_profile(struct source *source, const struct profile_request *request,
                        struct profile *profile, struct error *err)
{
    struct reader reader = reader_begin(self(source)->db, err);
    load_profile(&reader, request, profile);
    return reader_end(&reader);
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
    struct reader reader = {self(source)->db, err};
    AUTO_ROWS rows = reader_prepare(&reader, queries[kind]);
    while (reader_next(&reader, rows))
        names_intern(values, reader_text(rows, 0));
    return !reader.failed;
}

static bool get_span(struct source *source, int64_t *start, int64_t *end, struct error *err)
{
    struct reader reader = reader_begin(self(source)->db, err);
    *start = *end = 0;
    if (reader_integer(&reader, "SELECT EXISTS (SELECT 1 FROM _totals)", 0)) {
        *start = reader_integer(&reader, "SELECT min(time) FROM _buckets", 0);
        *end = reader_integer(&reader, "SELECT max(time + duration) FROM _buckets", 0);
    }
    return reader_end(&reader);
}

static bool get_status(struct source *source, const struct status_request *request,
                       struct status *status, struct error *err)
{
    struct reader reader = reader_begin(self(source)->db, err);
    read_status(&reader, request, status);
    return reader_end(&reader);
}

static bool get_pending(struct source *source, struct pending_work *pending, struct error *err)
{
    bool succeeded = database_pending(self(source)->db, pending, err);
    pending->has_collector = database_has_collector(self(source)->data_dir);
    return succeeded;
}

static bool get_binaries(struct source *source, struct table *table, struct error *err)
{
    struct reader reader = reader_begin(self(source)->db, err);
    read_binaries(&reader, table);
    return reader_end(&reader);
}

static bool run_sql(struct source *source, const struct sql_request *request,
                    struct renderer *renderer, struct error *err)
{
    return user_sql_run(self(source)->db, request, renderer, err);
}

struct source *store_source_create(const char *data_dir, struct error *err)
{
    static const struct source_methods methods = {
        destroy, get_profile, get_values, get_span, get_status, get_pending, get_binaries, run_sql,
    };
    sqlite3 *db = database_open_reader(data_dir, err);
    if (!db)
        return NULL;
    struct sqlite_source *source = NEW(struct sqlite_source);
    *source = (struct sqlite_source){{&methods}, db, string_copy(data_dir)};
    return &source->base;
}
