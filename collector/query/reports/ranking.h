/* Turns a profile into a table. Every report_ function here fills an empty table, and keeps
 * at most `limit` rows, or all rows if the limit is 0. */
#pragma once
#include "collector/query/reports/context.h"

/* A function, module, line or group whose costs are being added up. */
struct ranked_row {
    const char *name, *place; /* The place is a module or a source file. */
    uint32_t line;
    enum language language;
    struct cost self, total;
    const char *file;       /* The source file of a runtime's function. It may be NULL or "". */
    uint32_t counted_until; /* Only ranked_sum uses this. */
    uint32_t group;         /* If the row is a group, its index in profile->groups. */
    double self_variance, total_variance; /* Summed over the thinned rows in the two costs. */
    const char *module;                   /* Only the row of a line has this. */
};

/* Adds up the self and total cost of each row. frame_rows maps every frame in profile->frames to
 * the index of its row. A stack counts once in a row's total, even if recursion puts the row in the
 * stack several times. */
void ranked_sum(const struct profile *profile, const uint32_t *frame_rows, struct ranked_row *rows);
/* Compares two rows for qsort_r. The context points to an enum report_order. */
int ranked_compare(const void *left, const void *right, void *context);
/* Removes the rows that have no samples, sorts the others, and returns how many are left. */
size_t ranked_sort(struct ranked_row *rows, size_t count, enum report_order order);

/* Returns the row of one of the profile's functions, without any cost. */
struct ranked_row ranked_function(const struct profile *profile, uint32_t function);
/* Adds the column `module`, and `language` and `file` if the profile has a runtime's frames. A text
 * table has room for only one of them, which shows a function's file if it has one. */
void columns_add_place(struct table *table, const struct profile *profile);
void cells_add_place(struct table *table, const struct profile *profile,
                     const struct ranked_row *row, enum render_format format);

/* Tells a person how to see only a runtime's functions, which native ones can crowd out, and how to
 * add up the runtime's own work. */
void report_note_runtime_frames(struct report_context *context);

/* Ranks the functions as `top --callers marked` does. */
void report_functions(const struct profile *profile, enum report_order order, size_t limit,
                      enum render_format format, struct table *table);
/* The profile must have the detail PROFILE_LINES. This ranks the lines of the function that
 * the profile was requested for, or those of all functions. */
void report_lines(const struct profile *profile, bool of_one_function, enum report_order order,
                  size_t limit, struct table *table);
/* The profile must be grouped by time. If request->limit cuts the rows, the latest are kept. */
void report_timeline(const struct profile *profile, const struct report_request *request,
                     struct table *table);
