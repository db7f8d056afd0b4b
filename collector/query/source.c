#include "collector/query/source.h"

#include "collector/query/sqlite/load.h"
#include "collector/query/sqlite/read_binaries.h"
#include "collector/query/sqlite/read_status.h"
#include "collector/query/sqlite/user_sql.h"

struct source {
    sqlite3 *db;
};

struct source *source_create(const char *data_dir, struct error *err)
{
    sqlite3 *db = database_open_reader(data_dir, err);
    if (!db)
        return NULL;
    struct source *source = NEW(struct source);
    source->db = db;
    return source;
}

void source_destroy(struct source *source)
{
    if (source)
        sqlite3_close(source->db);
    free(source);
}

bool source_profile(struct source *source, const struct profile_request *request,
                    struct profile *profile, struct error *err)
{
    struct reader reader = reader_begin(source->db, err);
    load_profile(&reader, request, profile);
    return reader_end(&reader);
}

bool source_status(struct source *source, const struct status_request *request,
                   struct status *status, struct error *err)
{
    struct reader reader = reader_begin(source->db, err);
    read_status(&reader, request, status);
    return reader_end(&reader);
}

bool source_pending(struct source *source, struct database_pending *pending, struct error *err)
{
    return database_pending(source->db, pending, err);
}

bool source_binaries(struct source *source, struct table *table, struct error *err)
{
    struct reader reader = reader_begin(source->db, err);
    read_binaries(&reader, table);
    return reader_end(&reader);
}

bool source_each_need(struct source *source, source_need_visitor *visit, void *context,
                      struct error *err)
{
    struct reader reader = reader_begin(source->db, err);
    read_needs(&reader, visit, context);
    return reader_end(&reader);
}

bool source_sql(struct source *source, const char *text, size_t limit, struct renderer *renderer,
                struct error *err)
{
    return user_sql_run(source->db, text, limit, renderer, err);
}
