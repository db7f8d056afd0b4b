/* Divides a profile's cost by any list of keys, which is the work of `top`.
 *
 * The keys of which a sample has one value, such as service or language, divide the samples into
 * parts. Without a function or a module among the keys, each part is a row. With one, a part has a
 * row for each function or module in its stacks. */
#pragma once
#include "collector/query/reports/keys.h"
#include "collector/query/reports/ranking.h"

struct breakdown_row {
    /* Its name and place are those of the function or the module, and its `group` is one of the
     * profile's groups that has samples in the part. */
    struct ranked_row sums;
    uint32_t part;
    bool passes_on; /* It is a caller that only passes its cost on; see pass_through.h. */
};

/* The caller sets the members down to `callers`, and zeroes the rest. */
struct breakdown {
    /* It must be loaded as breakdown_shape says. */
    const struct profile *profile;
    const struct report_keys *keys;
    enum shown_frames frames; /* What --frames says, which the profile may not have applied. */
    enum report_order order;
    size_t limit;
    enum report_callers callers;

    /* The name of each part lists the values of all keys, as a group's name does (grouping.h). The
     * function and the module are empty there. */
    struct names parts;
    ARRAY(struct breakdown_row) rows; /* In order, and no more than `limit`. */
    size_t omitted_rows, folded_rows;
};

/* What must be loaded for some keys. */
struct breakdown_shape {
    enum profile_detail detail;
    enum shown_frames frames;
    char *group_by; /* It may be NULL. */
};

void breakdown_shape_init(struct breakdown_shape *shape, const struct report_keys *keys,
                          enum shown_frames frames);
void breakdown_shape_deinit(struct breakdown_shape *shape);

/* The functions that `kept` focuses on are never folded. It may be NULL. */
void breakdown_run(struct breakdown *breakdown, const struct filter *kept);
void breakdown_deinit(struct breakdown *breakdown);

static inline bool breakdown_has_frames(const struct report_keys *keys)
{
    return report_keys_have(keys, KEY_FUNCTION) || report_keys_have(keys, KEY_MODULE);
}
