#include "collector/store/tables/dimensions.h"

#define CACHE_BYTES (12 * MIB) /* Holds half a million entries. */

void dimensions_init(struct dimensions *dimensions, struct db *db)
{
    *dimensions = (struct dimensions){.db = db};
    id_cache_init(&dimensions->ids, CACHE_BYTES);
}

void dimensions_deinit(struct dimensions *dimensions)
{
    id_cache_deinit(&dimensions->ids);
    buffer_deinit(&dimensions->key);
}

void dimensions_forget(struct dimensions *dimensions)
{
    id_cache_clear(&dimensions->ids);
}

/* Returns the id of the row with these values: from the cache, or by running `find` or `insert`. */
static int64_t intern(struct dimensions *dimensions, const char *find, const char *insert,
                      const struct db_value *values, size_t count)
{
    struct buffer *bytes = &dimensions->key;
    bytes->size = 0;
    buffer_append_varint(bytes, (uintptr_t)find);
    for (const struct db_value *value = values; value < values + count; value++) {
        if (value->type == SQLITE_TEXT)
            buffer_append(bytes, value->bytes, strlen(value->bytes) + 1);
        else
            buffer_append_varint(bytes, (uint64_t)value->integer);
    }
    struct map_key key = map_key_of_bytes(bytes->data, bytes->size);
    int64_t id = id_cache_get(&dimensions->ids, key);
    if (id)
        return id;

    struct db *db = dimensions->db;
    id = db_finish(db, db_query(db, find, values, count));
    if (!id) {
        db_finish(db, db_query(db, insert, values, count));
        id = db_inserted_id(db);
    }
    id_cache_put(&dimensions->ids, key, id);
    return id;
}

int64_t dimensions_host(struct dimensions *dimensions, const char *name)
{
    return intern(dimensions, "SELECT id FROM _hosts WHERE name = ?",
                  "INSERT INTO _hosts (name, imported, last_seen, clock_skew, sampled, lost)"
                  " VALUES (?, 1, 0, 0, 0, 0)",
                  &DB_TEXT(name), 1);
}

int64_t dimensions_event(struct dimensions *dimensions, const char *name)
{
    struct event_type type = event_type_of(name);
    struct db_value values[] = {DB_TEXT(name), DB_TEXT(event_unit_name(type.unit)),
                                DB_TEXT(type.aggregation == EVENT_GAUGE ? "gauge" : "sum"),
                                DB_INT(type.is_wait)};
    return intern(dimensions, "SELECT id, ?2, ?3, ?4 FROM _events WHERE name = ?1",
                  "INSERT INTO _events (name, unit, aggregation, is_wait) VALUES (?, ?, ?, ?)",
                  values, COUNT_OF(values));
}

int64_t dimensions_workload(struct dimensions *dimensions, int64_t host_id,
                            const struct sampled_process *process)
{
    struct db_value values[] = {
        DB_INT(host_id),           DB_TEXT(process->labels),    DB_TEXT(process->cgroup),
        DB_TEXT(process->service), DB_TEXT(process->container), DB_TEXT(process->exe),
        DB_TEXT(process->comm)};
    return intern(
        dimensions,
        "SELECT id FROM _workloads"
        " WHERE (host_id, labels, cgroup, service, container, exe, comm) = (?, ?, ?, ?, ?, ?, ?)",
        "INSERT INTO _workloads VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", values, COUNT_OF(values));
}

int64_t dimensions_series(struct dimensions *dimensions, int64_t workload_id, int64_t event_id,
                          int64_t pid, const struct sampled_thread *thread)
{
    struct db_value values[] = {DB_INT(workload_id), DB_INT(event_id), DB_INT(pid),
                                DB_TEXT(thread->name), DB_TEXT(thread->state)};
    return intern(dimensions,
                  "SELECT id FROM _series"
                  " WHERE (workload_id, event_id, pid, thread, state) = (?, ?, ?, ?, ?)",
                  "INSERT INTO _series VALUES (NULL, ?, ?, ?, ?, ?)", values, COUNT_OF(values));
}

/* The ids of time buckets are not cached, because buckets are created and deleted too often. */
int64_t dimensions_bucket(struct dimensions *dimensions, const struct bucket *bucket)
{
    struct db *db = dimensions->db;
    struct db_value values[] = {DB_INT(bucket->time),        DB_INT(bucket->duration_s),
                                DB_INT(bucket->imported_at), DB_INT(bucket->is_rolled_up),
                                DB_INT(bucket->ages_from),   DB_INT(MAX(bucket->thinned_by, 1))};
    const char *find = "SELECT id FROM _buckets WHERE (time, duration, imported_at, is_rolled_up)"
                       " = (?, ?, ?, ?) AND ages_from >= ? AND thinned_by <= ?";
    const char *upsert = "INSERT INTO _buckets VALUES (NULL, ?, ?, ?, ?, ?, ?) ON CONFLICT"
                         " DO UPDATE SET ages_from = max(ages_from, excluded.ages_from),"
                         " thinned_by = min(thinned_by, excluded.thinned_by) RETURNING id";
    int64_t id = db_finish(db, db_query(db, find, values, COUNT_OF(values)));
    return id ? id : db_finish(db, db_query(db, upsert, values, COUNT_OF(values)));
}
