/* A report's result before it is formatted: named columns, and rows of typed cells.
 *
 * A zeroed struct table is empty. A table copies all text that it is given, and belongs to one
 * thread at a time. */
#pragma once
#include "shared/base/buffer.h"

/* Says how an aligned table shows a column. CSV and JSON always hold the plain values. */
enum column_style {
    COLUMN_PLAIN,
    COLUMN_PERCENT,
    COLUMN_ERROR, /* The error of the percentage in the column `error_of`, beside which it is shown.
                   */
    COLUMN_DECIMAL, /* It is shown with three decimal places. */
    COLUMN_TIME,    /* It holds Unix seconds, which are shown as local time. */
    COLUMN_PATH,    /* If it is too wide, its start is cut off. */
    COLUMN_LIST,    /* Its text is a JSON array, which the JSON format holds as an array. */
    COLUMN_STACK,   /* It holds a folded stack, whose outermost frames are cut off first. */
};

struct column {
    char *name;    /* The column's name in CSV and JSON. */
    char *heading; /* Its name in an aligned table, or NULL to leave it out there. */
    enum column_style style;
    size_t error_of; /* With COLUMN_ERROR, the index of an earlier column. */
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
    struct buffer text;       /* The text of all cells, as valid UTF-8 with a NUL after each. */
    size_t omitted_rows;      /* How many rows a limit has left out. */
    bool is_cut;              /* It lacks an unknown number of rows, which SHAPE_TABLE then says. */
};

void table_deinit(struct table *table);
void table_add_column(struct table *table, const char *name, const char *heading,
                      enum column_style style);

/* Each of these adds the next cell. A new row begins when every column has a cell. */
void table_add_null(struct table *table);
void table_add_integer(struct table *table, int64_t value);
void table_add_real(struct table *table, double value); /* Turns -0.0 into 0.0. */
void table_add_text(struct table *table, const char *text);
void table_add_text_n(struct table *table, const void *bytes, size_t size);
/* These add a null cell if the text is empty, or if the value is not known. */
void table_add_text_or_null(struct table *table, const char *text);
void table_add_real_or_null(struct table *table, bool is_known, double value);

void table_clear_rows(struct table *table);
/* Keeps the first `count` rows, and frees the text of the others. */
void table_keep_rows(struct table *table, size_t count);
/* Sorts the rows by a column, and keeps equal rows in their order. Numbers come before text, and
 * nulls come last in both directions. */
void table_sort(struct table *table, size_t column, bool is_descending);

/* Returns how many of `count` rows the limit keeps, and records the rest in omitted_rows. A limit
 * of 0 keeps all rows. */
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
