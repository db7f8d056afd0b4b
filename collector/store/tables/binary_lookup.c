#include "collector/store/tables/binary_lookup.h"

#include "collector/store/tables/binary_table.h"

void binary_lookup_load(struct db *db, const struct binary_id *id, struct stored_binary *binary)
{
    struct binary_id_text hex = binary_id_format(id);
    /* Rows of different kinds can have the same build-id. The newest row with a file counts. */
    sqlite3_stmt *query =
        DB_QUERY(db,
                 "SELECT id, kind, state != 'missing' FROM _binaries"
                 " WHERE build_id = ? AND fingerprint = ? ORDER BY origin IS NOT NULL, id",
                 DB_TEXT(hex.text), DB_INT(id->fingerprint));
    int64_t row = 0;
    while (db_step(db, query)) {
        bool has_or_expects_file = sqlite3_column_int(query, 2);
        if (code_kind_has(sqlite3_column_int(query, 1),
                          has_or_expects_file ? CODE_HAS_ID : CODE_HAS_BUILD_ID))
            row = db_int(query, 0);
    }
    binary->exists = row != 0;
    if (!row)
        return;
    binary_table_load(db, row, &binary->record);

    query = DB_QUERY(
        db,
        "SELECT b.build_id, n.kind, n.id, n.name, n.directory, n.crc, b.path, b.fingerprint"
        " FROM _binaries b CROSS JOIN _needs n ON n.binary_id = b.id"
        " WHERE b.build_id = ? AND b.fingerprint = ?",
        DB_TEXT(hex.text), DB_INT(id->fingerprint));
    struct companion_record reference;
    for (const char *path; binary_table_next_companion(db, query, &reference, &path);)
        ARRAY_PUSH(binary->missing, reference.companion);
}

/* Each statement gets the query's text as ?1, its number as ?2 and its limit as ?3. */
#define SELECT_BINARIES "SELECT b.build_id, b.id, b.fingerprint FROM "
#define AND_THEIR_BINARIES " CROSS JOIN _binaries b ON b.id = binary_id"
#define REPLACEABLE                                                                                \
    SELECT_BINARIES "_binaries b INDEXED BY _binaries_replaceable WHERE origin NOT GLOB 'added *'" \
                    " AND path != '' AND id > ?2"

static const char *const list_sql[] = {
    [BINARIES_BEFORE] = SELECT_BINARIES "_binaries b WHERE id < ?2 ORDER BY id DESC LIMIT ?3",
    [BINARIES_AWAITED] = SELECT_BINARIES "_binaries b INDEXED BY _binaries_awaited"
                                         " WHERE (state = 'pending' OR is_sought) AND id > ?2"
                                         " ORDER BY id LIMIT ?3",
    [BINARIES_WITH_SHA256] =
        SELECT_BINARIES "_files" AND_THEIR_BINARIES " WHERE sha256 = ?1 LIMIT ?3",
    [BINARIES_WITH_CRC] = SELECT_BINARIES "_files" AND_THEIR_BINARIES " WHERE crc = ?2 LIMIT ?3",
    [BINARIES_NEEDING] =
        SELECT_BINARIES "_needs n" AND_THEIR_BINARIES " WHERE n.id = ?1 AND n.crc = ?2 LIMIT ?3",
    /* 0xfffff is FINGERPRINT_SHAPE. */
    [BINARIES_RELATED] = SELECT_BINARIES
    "_binaries b WHERE build_id = ?1 AND (?2 & 0xfffff = 0"
    " OR fingerprint & 0xfffff IN (0, ?2 & 0xfffff)) ORDER BY fingerprint != 0, id DESC LIMIT ?3",
    [BINARIES_IN_NO_STACK] = REPLACEABLE
    " AND (last_location > 0) = 0 AND NOT EXISTS (SELECT 1 FROM _binaries"
    " WHERE build_id = b.build_id AND fingerprint = b.fingerprint AND last_location)"
    " ORDER BY id LIMIT ?3",
    [BINARIES_NAMED] = REPLACEABLE " AND (last_location > 0) = 1"
                                   " AND named_location >= last_location ORDER BY id LIMIT ?3",
    [BINARIES_WITH_NEWER_FILES] =
        "SELECT build_id, coalesce(file_serial, id), fingerprint FROM _binaries"
        " INDEXED BY _binaries_by_serial"
        " WHERE origin IS NOT NULL AND coalesce(file_serial, id) > ?2 ORDER BY 2 LIMIT ?3",
};

void binary_lookup_list(struct db *db, const struct binary_query *query, binary_list *list)
{
    sqlite3_stmt *rows =
        DB_QUERY(db, list_sql[query->match], DB_TEXT(query->text), DB_INT(query->number),
                 DB_INT(query->limit ? (int64_t)query->limit : -1));
    while (db_step(db, rows)) {
        struct listed_binary binary = {.position = db_int(rows, 1)};
        binary_id_parse(&binary.id, db_text(rows, 0));
        binary.id.fingerprint = db_uint(rows, 2);
        ARRAY_PUSH(*list, binary);
    }
}

int64_t binary_lookup_figure(struct db *db, enum binary_figure figure)
{
    switch (figure) {
    case FIGURE_FILE_BYTES:
        return DB_RUN(db,
                      "SELECT sum((size + ?1 - 1) / ?1 * ?1)"
                      " FROM (SELECT DISTINCT sha256, size FROM _files)",
                      DB_INT(FILE_BLOCK_BYTES));
    case FIGURE_LAST_SERIAL:
        return DB_RUN(db, "SELECT max(coalesce(file_serial, id)) FROM _binaries"
                          " INDEXED BY _binaries_by_serial WHERE origin IS NOT NULL");
    case FIGURE_LONGEST_PARKED_S:
        return DB_RUN(db, "SELECT max(unixepoch() - min(time), 0) FROM _parked");
    }
    return 0;
}
