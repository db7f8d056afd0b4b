/* Reads the rows of a damaged SQLite file without SQLite, which refuses a file that is cut short or
 * has a bad header, and cannot reach the pages below a damaged one. The format is described at
 * https://sqlite.org/fileformat2.html. Every byte is untrusted. */
#pragma once
#include "shared/base/buffer.h"

enum {
    RAW_MAX_COLUMNS = 64,
    RAW_SCHEMA_PAGE = 1,
};

struct raw_file {
    int fd; /* Borrowed. */
    uint32_t page_bytes, page_count;
    int user_version, application_id; /* 0 if the header is damaged. */
    uint32_t *parents;                /* For each page, its parent in its b-tree, or 0. */
    bool *was_read;                   /* For each page. */
};

struct raw_row {
    int64_t rowid; /* 0 in an index or a WITHOUT ROWID table. */
    size_t count;
    struct raw_value {
        int type; /* SQLITE_INTEGER and so on. */
        int64_t integer;
        double real;
        const char *bytes; /* Valid during the visit, and not terminated. */
        size_t size;
    } values[RAW_MAX_COLUMNS];
};

/* The caller sets the first three fields, and raw_file_walk adds to the rest. */
struct raw_walk {
    bool has_rowid;
    bool (*visit)(void *context, const struct raw_row *row); /* Returns false for a bad row. */
    void *context;
    int64_t bad_pages, bad_rows;
};

/* Copies the committed pages of the write-ahead log, if there is one, into the database file and
 * syncs that, as a checkpoint would. Doing so again changes nothing. */
bool raw_file_apply_log(int fd, const char *log_path, struct error *err);

void raw_file_init(struct raw_file *file, int fd);
void raw_file_deinit(struct raw_file *file);
/* Visits each row that can be read in the b-tree with that root page. Walk each tree only once. */
void raw_file_walk(struct raw_file *file, uint32_t root, struct raw_walk *walk);
