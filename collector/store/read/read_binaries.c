#include "collector/store/read/read_binaries.h"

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
