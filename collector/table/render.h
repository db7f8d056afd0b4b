/* Writes tables as aligned text, CSV or JSON. Cells are other people's text, and stay text in each.
 *
 * Write errors are left on the stream for the caller to find. */
#pragma once
#include <stdio.h>

#include "collector/table/table.h"

enum render_format {
    RENDER_TABLE,
    RENDER_CSV,
    RENDER_JSON, /* An array with an object for each row. */
};

/* Set the first three members and zero the rest. */
struct renderer {
    FILE *out;
    enum render_format format;
    size_t terminal_width; /* 0 unless out is a terminal. */

    bool has_started;
    size_t rows_written;
    ARRAY(size_t) widths; /* Of aligned columns. */
    struct buffer line, cell;
};

bool render_parse_format(const char *text, enum render_format *format, struct error *err);
void renderer_deinit(struct renderer *renderer);

/* A long result is written in parts with the same columns, and then ended. */
void render_part(struct renderer *renderer, const struct table *table);
void render_end(struct renderer *renderer);
/* A whole result. The renderer can then take another. */
void render_table(struct renderer *renderer, const struct table *table);
