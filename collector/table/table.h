/* A report's result before it is formatted: named columns, and rows of typed cells.
 *
 * All zeroes is an empty table. It copies what it is given. One thread at a time. */
#pragma once
#include "shared/base/buffer.h"

/* How people see a column. CSV and JSON carry the plain values. */
enum column_style {
    COLUMN_PLAIN,
    COLUMN_PERCENT,
    COLUMN_DECIMAL, /* Three places. */
    COLUMN_MOMENT,  /* Unix seconds, shown as local time. */
    COLUMN_PATH,    /* Cut at its start. */
    COLUMN_STACK,   /* Folded frames, of which the last matter most. */
};

struct column {
    char *name;    /* In CSV and JSON. */
    char *heading; /* For people; NULL hides the column from them. */
    enum column_style style;
};

enum cell_type {
    CELL_NULL,
    CELL_INTEGER,
    CELL_REAL,
    CELL_TEXT,
};

struct cell {
    enum cell_type type;
    union {
        int64_t integer;
        double real;
        size_t text_offset;
    };
};

struct table {
    ARRAY(struct column) columns;
    ARRAY(struct cell) cells; /* Row by row. */
    struct buffer text;       /* Valid UTF-8, each cell's ending in a NUL. */
    size_t omitted_rows;      /* Left out by a limit. */
};

void table_deinit(struct table *table);
void table_add_column(struct table *table, const char *name, const char *heading,
                      enum column_style style);

/* Each adds the next cell; a row ends when it is full. */
void table_add_null(struct table *table);
void table_add_integer(struct table *table, int64_t value);
void table_add_real(struct table *table, double value);
void table_add_text(struct table *table, const char *text);
void table_add_text_n(struct table *table, const void *bytes, size_t size);
void table_clear_rows(struct table *table);

/* Returns how many of so many rows a limit keeps, and notes the rest as omitted. 0 keeps all. */
static inline size_t table_apply_limit(struct table *table, size_t count, size_t limit)
{
    size_t kept = limit ? MIN(count, limit) : count;
    table->omitted_rows = count - kept;
    return kept;
}

static inline size_t table_row_count(const struct table *table)
{
    return table->columns.count ? table->cells.count / table->columns.count : 0;
}

static inline const struct cell *table_cell(const struct table *table, size_t row, size_t column)
{
    return &table->cells.items[row * table->columns.count + column];
}

static inline const char *table_text(const struct table *table, const struct cell *cell)
{
    return (const char *)table->text.data + cell->text_offset;
}
