#include "collector/store/read/read_binaries.h"

void read_binaries(struct reader *reader, struct table *table)
{
    /* In the order of enum binary_column. */
    AUTO_ROWS rows =
        reader_prepare(reader, "SELECT name, state, build_id, origin, last_error, path,"
                               " (SELECT sum(size) FROM (SELECT DISTINCT sha256, size FROM _files"
                               "  WHERE binary_id = b.id)) AS bytes"
                               " FROM _described_binaries b ORDER BY name IS NULL, name, build_id");
    for (int i = 0; i < sqlite3_column_count(rows); i++)
        table_add_column(table, sqlite3_column_name(rows, i), NULL, COLUMN_PLAIN);
    while (reader_next(reader, rows))
        reader_copy_row(rows, table);
}

void read_needs(struct reader *reader, need_visitor *visit, void *context)
{
    AUTO_ROWS rows =
        reader_prepare(reader, "SELECT b.path, n.kind, n.id, n.name, n.directory, n.crc"
                               " FROM _needs n JOIN _binaries b ON b.id = n.binary_id");
    while (reader_next(reader, rows)) {
        struct companion companion = {sqlite3_column_int(rows, 1),
                                      .crc = (uint32_t)sqlite3_column_int64(rows, 5)};
        binary_id_parse(&companion.id, reader_text(rows, 2));
        snprintf(companion.name, sizeof companion.name, "%s", reader_text(rows, 3));
        snprintf(companion.directory, sizeof companion.directory, "%s", reader_text(rows, 4));
        visit(context, reader_text(rows, 0), &companion);
    }
}
