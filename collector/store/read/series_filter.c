#include "collector/store/read/series_filter.h"

/* In both queries, the index of a field's column is the number of the field in enum field. */
#define WORKLOAD_SQL                                                                         \
    "SELECT (SELECT name FROM _hosts WHERE id = host_id), service, container, comm, labels," \
    " exe FROM _workloads WHERE id = ?"
#define SERIES_SQL                                                                                \
    "SELECT workload_id, NULL, NULL, NULL, thread, nullif(pid, -1), state FROM _series WHERE id " \
    "= ?"

enum {
    WORKLOAD_LABELS_COLUMN = FIELD_COMM + 1,
    WORKLOAD_EXE_COLUMN,
    READ_AHEAD_SERIES = 16,
};

void series_filter_init(struct series_filter *filter, struct db *db, struct builder *builder)
{
    int64_t last_series_id = DB_RUN(db, "SELECT max(id) FROM _series");
    *filter = (struct series_filter){
        db, builder, id_array_make(last_series_id, sizeof(uint32_t)),
        id_array_make(DB_RUN(db, "SELECT max(id) FROM _workloads"), sizeof(uint32_t)),
        .workload_ids = id_array_make(last_series_id, sizeof(uint64_t))};
    ARRAY_EACH (key, builder->grouping.keys)
        filter->groups_threads |= key->field >= FIELD_THREAD && key->field <= FIELD_STATE;
    filter->needs_only_workloads = !filter->groups_threads;
    for (enum field field = FIELD_THREAD; field <= FIELD_STATE; field++)
        if (builder->request->filter->values[field].count > 0)
            filter->needs_only_workloads = false;
}

void series_filter_deinit(struct series_filter *filter)
{
    id_array_deinit(&filter->series);
    id_array_deinit(&filter->workloads);
    id_array_deinit(&filter->workload_ids);
}

static bool accepts_fields(const struct filter *filter, sqlite3_stmt *row, enum field first,
                           enum field last)
{
    for (enum field field = first; field <= last; field++)
        if (filter->values[field].count > 0 &&
            !filter_accepts(filter, field, db_text(row, (int)field)))
            return false;
    return true;
}

/* Either row may be NULL, if no key needs it. */
static uint32_t group_by_keys(struct builder *builder, sqlite3_stmt *workload, sqlite3_stmt *series)
{
    struct group_values values = {0};
    for (enum field field = 0; field < FIELD_COUNT; field++) {
        sqlite3_stmt *row = field <= FIELD_COMM ? workload : series;
        values.fields[field] = row ? db_text(row, (int)field) : NULL;
    }
    if (workload) {
        values.exe = db_text(workload, WORKLOAD_EXE_COLUMN);
        values.labels = db_text(workload, WORKLOAD_LABELS_COLUMN);
    }
    AUTO_FREE char *name = grouping_name(&builder->grouping, &values);
    return builder_group(builder, name);
}

static uint32_t group_by_program(struct builder *builder, sqlite3_stmt *workload)
{
    AUTO_FREE char *name =
        string_format("%s" PROGRAM_SEPARATOR "%d" PROGRAM_SEPARATOR "%s" PROGRAM_SEPARATOR "%s",
                      db_text(workload, FIELD_HOST), *db_text(workload, FIELD_CONTAINER) != '\0',
                      db_text(workload, FIELD_COMM), db_text(workload, WORKLOAD_EXE_COLUMN));
    return builder_group(builder, name);
}

static uint32_t look_up_workload(struct series_filter *filter, uint64_t id)
{
    uint32_t *known = id_array_touch(&filter->workloads, id);
    if (!known || *known)
        return known ? *known : SERIES_REJECTED;
    const struct profile_request *request = filter->builder->request;
    sqlite3_stmt *row = DB_QUERY(filter->db, WORKLOAD_SQL, DB_INT(id));
    if (!db_step(filter->db, row) ||
        !accepts_fields(request->filter, row, FIELD_SERVICE, FIELD_COMM) ||
        !filter_accepts_labels(request->filter, db_text(row, WORKLOAD_LABELS_COLUMN)))
        return *known = SERIES_REJECTED;

    uint32_t group = 0;
    if (builder_is_by_program(filter->builder))
        group = group_by_program(filter->builder, row);
    else if (request->group_by && !filter->groups_threads)
        group = group_by_keys(filter->builder, row, NULL);
    return *known = SERIES_FIRST_GROUP + group;
}

static void note_workload(void *workload_ids, sqlite3_value **columns)
{
    uint64_t *id = id_array_touch(workload_ids, (uint64_t)sqlite3_value_int64(columns[0]));
    if (id)
        *id = (uint64_t)sqlite3_value_int64(columns[1]);
}

/* Returns the id of the series' workload, or 0 if the series is missing. */
static uint64_t workload_of(struct series_filter *filter, uint64_t series_id)
{
    const uint64_t *id = id_array_touch(&filter->workload_ids, series_id);
    const struct db_visitor visitor = {note_workload, &filter->workload_ids};
    if (id && !*id)
        DB_RUN(filter->db,
               "SELECT 1 FROM _series WHERE id >= ? AND id < ? AND visit_row(?, id, workload_id)",
               DB_INT(series_id), DB_INT(series_id + READ_AHEAD_SERIES), DB_VISITOR(&visitor));
    return id ? *id : 0;
}

uint32_t series_filter_look_up(struct series_filter *filter, uint64_t series_id)
{
    uint32_t *known = id_array_touch(&filter->series, series_id);
    uint64_t workload_id = filter->needs_only_workloads ? workload_of(filter, series_id) : 0;
    if (known && workload_id)
        return *known = look_up_workload(filter, workload_id);
    sqlite3_stmt *row = DB_QUERY(filter->db, SERIES_SQL, DB_INT(series_id));
    if (!known || !db_step(filter->db, row)) {
        db_fail_damaged(filter->db, "samples refer to a process that is missing");
        return SERIES_REJECTED;
    }
    const struct profile_request *request = filter->builder->request;
    if (!accepts_fields(request->filter, row, FIELD_THREAD, FIELD_STATE))
        return *known = SERIES_REJECTED;
    *known = look_up_workload(filter, db_uint(row, 0));
    if (*known == SERIES_REJECTED || !filter->groups_threads)
        return *known;
    sqlite3_stmt *workload = NULL;
    if (filter->builder->grouping.keys.count > 1) {
        workload = DB_QUERY(filter->db, WORKLOAD_SQL, DB_INT(db_uint(row, 0)));
        if (!db_step(filter->db, workload))
            return *known = SERIES_REJECTED;
    }
    return *known = SERIES_FIRST_GROUP + group_by_keys(filter->builder, workload, row);
}
