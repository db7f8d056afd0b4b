#include "collector/profile/grouping.h"

#include <jansson.h>

#include "shared/base/text.h"

void grouping_init(struct grouping *grouping, const char *group_by)
{
    *grouping = (struct grouping){.has_own_times = group_by != NULL};
    AUTO_FREE char *copy = group_by ? string_copy(group_by) : NULL;
    for (char *rest = copy; rest;) {
        const char *name = strsep(&rest, GROUP_SEPARATOR);
        struct group_key key = {field_by_name(name)};
        bool is_exe = strcmp(name, GROUP_BY_EXE) == 0;
        if (key.field == FIELD_COUNT && !is_exe)
            key.label = string_copy(text_after(name, GROUP_LABEL_PREFIX) ?: name);
        ARRAY_PUSH(grouping->keys, key);
        grouping->has_label |= key.label != NULL;
        grouping->has_host |= key.field == FIELD_HOST;
        grouping->splits_strata |= is_exe || field_splits_strata(key.field);
        grouping->has_own_times &= key.label || key.field == FIELD_HOST;
    }
}

void grouping_deinit(struct grouping *grouping)
{
    ARRAY_EACH (key, grouping->keys)
        free(key->label);
    ARRAY_FREE(grouping->keys);
}

char *grouping_name(const struct grouping *grouping, const struct group_values *values)
{
    json_auto_t *labels = grouping->has_label ? json_loads(values->labels, 0, NULL) : NULL;
    struct buffer name = {0};
    ARRAY_EACH (key, grouping->keys) {
        const char *value = values->exe;
        if (key->label)
            value = json_string_value(json_object_get(labels, key->label));
        else if (key->field != FIELD_COUNT)
            value = values->fields[key->field];
        buffer_append_string(&name, key == grouping->keys.items ? "" : GROUP_SEPARATOR);
        buffer_append_string(&name, value ?: "");
    }
    return buffer_take_string(&name);
}

void group_name_append_value(struct buffer *out, const char *name, size_t index)
{
    for (; index > 0 && *name; index--) {
        name += strcspn(name, GROUP_SEPARATOR);
        name += *name != '\0';
    }
    buffer_append(out, name, strcspn(name, GROUP_SEPARATOR));
}
