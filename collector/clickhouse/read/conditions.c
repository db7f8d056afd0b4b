#include "collector/clickhouse/read/conditions.h"

#include <inttypes.h>

#include "collector/clickhouse/client/row_binary.h"

static void append_field(struct buffer *sql, enum field field)
{
    buffer_append_string(sql, field == FIELD_PID ? "if(pid < 0, '', toString(pid))"
                                                 : field_names[field]);
}

/* An index of 0, for a key that is absent, gives the empty string. */
static void append_label(struct buffer *sql, const char *key)
{
    buffer_append_string(sql, "label_values[indexOf(label_keys, ");
    sql_append_literal(sql, key);
    buffer_append_string(sql, ")]");
}

static void append_field_condition(struct buffer *sql, const struct filter *filter,
                                   enum field field)
{
    const char *before = " AND (";
    ARRAY_EACH (value, filter->values[field]) {
        buffer_append_string(sql, before);
        if (filter_is_prefix(field, *value))
            buffer_printf(sql, "substring(%s, 1, %zu)", field_names[field], strlen(*value));
        else
            append_field(sql, field);
        buffer_append_string(sql, " = ");
        sql_append_literal(sql, *value);
        before = " OR ";
    }
    buffer_append_string(sql, filter->values[field].count ? ")" : "");
}

static void append_label_condition(struct buffer *sql, const struct filter *filter, const char *key)
{
    buffer_append_string(sql, " AND ");
    append_label(sql, key);
    const char *before = " IN (";
    ARRAY_EACH (label, filter->labels) {
        if (strcmp(label->key, key) != 0)
            continue;
        buffer_append_string(sql, before);
        sql_append_literal(sql, label->value);
        before = ", ";
    }
    buffer_append_string(sql, ")");
}

char *conditions_on_series(const struct filter *filter)
{
    struct buffer sql = {0};
    buffer_append_string(&sql, "1");
    for (enum field field = 0; field < FIELD_COUNT; field++)
        append_field_condition(&sql, filter, field);
    ARRAY_EACH (label, filter->labels)
        append_label_condition(&sql, filter, label->key);
    return buffer_take_string(&sql);
}

char *conditions_group_name(const char *group_by)
{
    struct buffer sql = {0};
    if (field_by_name(group_by) == FIELD_COUNT)
        append_label(&sql, group_by);
    else
        append_field(&sql, field_by_name(group_by));
    return buffer_take_string(&sql);
}

char *conditions_on_time(const struct filter *filter, const char *event)
{
    struct buffer sql = {0};
    buffer_append_string(&sql, "event = ");
    sql_append_literal(&sql, event);
    if (filter->has_since)
        buffer_printf(&sql, " AND time + duration > %" PRId64, filter->since);
    if (filter->has_until)
        buffer_printf(&sql, " AND time < %" PRId64, filter->until);
    return buffer_take_string(&sql);
}
