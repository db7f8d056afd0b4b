/* The keys that a profile's samples are grouped by, and the names of the groups that result.
 *
 * profile_request.group_by lists the keys with GROUP_SEPARATOR between them. A key is one of
 * field_names, GROUP_BY_EXE, or else a label's key, which may have GROUP_LABEL_PREFIX before it. A
 * group's name lists its values in the same way, so with one key the name is simply the value. */
#pragma once
#include "collector/profile/filter.h"
#include "shared/base/buffer.h"

#define GROUP_SEPARATOR "\xff" /* Stored text is UTF-8, and so never has this byte. */
#define GROUP_BY_EXE "=exe"
#define GROUP_LABEL_PREFIX "=label "

struct group_key {
    enum field field; /* FIELD_COUNT for the exe and for a label. */
    char *label;      /* NULL unless the key is a label. */
};

/* A zeroed struct has no keys. */
struct grouping {
    ARRAY(struct group_key) keys;
    bool has_label, has_host;
    bool splits_strata; /* Some key varies within a stratum (collector/model/thinning.h). */
    /* Every key is the host or a label, so each group has a sampled time of its own. */
    bool has_own_times;
};

void grouping_init(struct grouping *grouping, const char *group_by); /* Accepts NULL. */
void grouping_deinit(struct grouping *grouping);

/* What a series has for each key. Only the members that the keys need must be set. */
struct group_values {
    const char *fields[FIELD_COUNT], *exe;
    const char *labels; /* A JSON object. */
};

/* Returns the name of the series' group, which the caller frees. */
char *grouping_name(const struct grouping *grouping, const struct group_values *values);
/* Appends the value that a group's name has for the key at this index. */
void group_name_append_value(struct buffer *out, const char *name, size_t index);
