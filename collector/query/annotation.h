/* An annotation is the result of `farstack annotate`: one function's lines or instructions, in the
 * order of a listing, with their costs. docs/annotate.md describes the columns.
 *
 * It is made in three steps. annotate/listing.c makes the rows from a profile and the binaries,
 * annotate/source.c adds the source text, and annotate/output.c writes the rows. The last two need
 * no store, so a client can repeat them with its own source files on a server's rows. */
#pragma once
#include <jansson.h>

#include "collector/binaries/source_search.h"
#include "collector/profile/names.h"
#include "collector/table/render.h"

#define INLINED_SEPARATOR " > "

struct annotated_cost {
    double percent, cores; /* `cores` is NAN unless the event is a clock. */
    int64_t count, weight;
    double percent_error, weight_error;
};

struct annotated_line {
    const char *file;
    int64_t number; /* 0 if it is unknown. */
    const char *source;
};

/* An unknown text is NULL. */
struct annotated_row {
    struct annotated_cost self, total;
    double share; /* `self` as a percentage of the sum over the rows of its build. */
    const char *module, *build_id;
    struct annotated_line line; /* The function's own line. */
    /* For code that is inlined at that line, the inlined functions from the outermost inwards, and
     * the line in the last of them. */
    const char *inlined;
    struct annotated_line inlined_line;

    /* Only in a listing of lines. It is 0 for a line without code, and -1 if it is unknown. */
    int64_t instruction_count;
    /* Only in a listing of instructions. `symbol` is the function that the instruction lies in. */
    const char *symbol, *address, *offset, *instruction;
};

/* Set shows_instructions, and zero the rest. */
struct annotation {
    bool shows_instructions, has_errors;
    ARRAY(struct annotated_row) rows;
    struct names strings; /* Owns the texts of the rows. */
};

void annotation_deinit(struct annotation *annotation);

static inline bool annotated_texts_equal(const char *a, const char *b)
{
    return a == b || (a && b && strcmp(a, b) == 0);
}

static inline bool annotated_rows_share_build(const struct annotated_row *a,
                                              const struct annotated_row *b)
{
    return annotated_texts_equal(a->module, b->module) &&
           annotated_texts_equal(a->build_id, b->build_id);
}

/* Fills in the source that the search finds, and in a listing of lines adds the lines around those
 * with code. `notes` receives messages about the files that are still missing. */
void annotation_add_source(struct annotation *annotation, struct source_search *search,
                           struct names *notes);
/* Returns whether a listing of lines has no source, and its instructions or at least its sampled
 * addresses would say more. A text table then goes on with those. */
bool annotation_needs_instructions(const struct annotation *lines);

/* Writes the annotation, and in a text table then the instructions, which may have no rows. Of each
 * it keeps the `limit` costliest rows, or all if that is 0. Returns how many rows it has dropped.
 */
size_t annotation_write(struct annotation *annotation, struct annotation *instructions,
                        const char *function, size_t limit, struct renderer *renderer);
/* Reads the rows that annotation_write has written as JSON. */
void annotation_read(struct annotation *annotation, const json_t *rows);
