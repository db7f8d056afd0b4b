#include "collector/store/read/series_filter.h"

#include <jansson.h>

/* In both queries, the index of a field's column is the number of the field in enum field. */
#define WORKLOAD_SQL                                                                        \
    "SELECT (SELECT name FROM _hosts WHERE id = host_id), service, container, comm, labels" \
    " FROM _workloads WHERE id = ?"
#define SERIES_SQL                                                                                \
    "SELECT workload_id, NULL, NULL, NULL, thread, nullif(pid, -1), state FROM _series WHERE id " \
    "= ?"

enum {
    WORKLOAD_LABELS_COLUMN = FIELD_COMM + 1,
};

void series_filter_init(struct series_filter *filter, struct db *db, struct builder *builder)
{
    *filter = (struct series_filter){
        db, builder, id_array_make(DB_RUN(db, "SELECT max(id) FROM _series"), sizeof(uint32_t)),
        id_array_make(DB_RUN(db, "SELECT max(id) FROM _workloads"), sizeof(uint32_t))};
}

void series_filter_deinit(struct series_filter *filter)
{
    id_array_deinit(&filter->series);
    id_array_deinit(&filter->workloads);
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

static uint32_t group_by_label(struct builder *builder, const char *labels_json)
{
    json_auto_t *labels = json_loads(labels_json, 0, NULL);
    const char *value = json_string_value(json_object_get(labels, builder->request->group_by));
    return builder_group(builder, value ? value : "");
}

/* Returns FIELD_COUNT if the request groups by a label, or not at all. */
static enum field group_field_of(const struct profile_request *request)
{
    return request->group_by ? field_by_name(request->group_by) : FIELD_COUNT;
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

    enum field group_field = group_field_of(request);
    uint32_t group = 0;
    if (group_field <= FIELD_COMM)
        group = builder_group(filter->builder, db_text(row, (int)group_field));
    else if (group_field == FIELD_COUNT && request->group_by)
        group = group_by_label(filter->builder, db_text(row, WORKLOAD_LABELS_COLUMN));
    return *known = SERIES_FIRST_GROUP + group;
}

uint32_t series_filter_look_up(struct series_filter *filter, uint64_t series_id)
{
    uint32_t *known = id_array_touch(&filter->series, series_id);
    sqlite3_stmt *row = DB_QUERY(filter->db, SERIES_SQL, DB_INT(series_id));
    if (!known || !db_step(filter->db, row)) {
        db_fail_damaged(filter->db, "samples refer to a process that is missing");
        return SERIES_REJECTED;
    }
    const struct profile_request *request = filter->builder->request;
    if (!accepts_fields(request->filter, row, FIELD_THREAD, FIELD_STATE))
        return *known = SERIES_REJECTED;
    *known = look_up_workload(filter, db_uint(row, 0));
    enum field group_field = group_field_of(request);
    if (*known != SERIES_REJECTED && group_field >= FIELD_THREAD && group_field <= FIELD_STATE)
        *known =
            SERIES_FIRST_GROUP + builder_group(filter->builder, db_text(row, (int)group_field));
    return *known;
}
