/* Writes tables as aligned text, CSV or JSON.
 *
 * Cells hold untrusted text, such as function names from profiled hosts. Each format escapes that
 * text so that a terminal or a spreadsheet cannot interpret it. Write errors are left on the stream
 * for the caller to find. */
#pragma once
#include <stdio.h>

#include "collector/table/table.h"

enum render_format {
    RENDER_TABLE,
    RENDER_CSV,
    RENDER_JSON, /* Its layout depends on the enum render_shape. */
};

enum render_shape {
    /* An array with an object for each row. A JSON parser merges the columns that share a name, and
     * JavaScript moves those that are named by numbers to the front. */
    SHAPE_OBJECTS,
    SHAPE_TABLE, /* One list for all results, with {"columns": [...], "rows": [[...]]} for each. */
};

/* The caller sets the first four members and zeroes the rest. */
struct renderer {
    FILE *out;
    enum render_format format;
    size_t terminal_width; /* 0 unless out is a terminal. */
    enum render_shape shape;

    const char *table_name;  /* If set, SHAPE_TABLE gives the result the member "name". */
    bool has_merged_columns; /* Some result in SHAPE_OBJECTS had two columns of one name. */
    bool has_started;
    size_t rows_written, tables_written;
    ARRAY(size_t) widths; /* The widths of the aligned columns so far. */
    struct buffer line, cell;
};

void renderer_deinit(struct renderer *renderer);

/* Writes a part of a long result, whose parts have the same columns. */
void render_part(struct renderer *renderer, const struct table *table);
/* Writes a whole result, or its last part. The renderer can then be used for another result. */
void render_table(struct renderer *renderer, const struct table *table);
/* Ends the output after the last result. */
void render_finish(struct renderer *renderer);

static inline bool render_has_table_shape(const struct renderer *renderer)
{
    return renderer->format == RENDER_JSON && renderer->shape == SHAPE_TABLE;
}
