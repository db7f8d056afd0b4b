#include "collector/store/tables/binary_table.h"

#include <stdio.h>

#include "shared/base/text.h"

#define MAX_OTHER_PATHS_LENGTH 4096

/* Returns the module name that the binary's frames show. The caller frees it. */
static char *module_name(enum code_kind kind, const char *path)
{
    static const char deleted[] = " (deleted)";

    if (code_kind_module(kind))
        return string_copy(code_kind_module(kind));
    if (kind == CODE_ANONYMOUS && !path[0])
        return string_copy("[anon]");
    const char *name = kind == CODE_MODULE || path[0] == '[' ? path : text_basename(path);
    return string_copy_n(name,
                         strlen(name) - (text_ends_with(name, deleted) ? strlen(deleted) : 0));
}

static void add_other_path(struct db *db, int64_t row, const char *path)
{
    DB_RUN(db,
           "UPDATE _binaries SET other_paths = coalesce(other_paths, '') || ?1 || char(10)"
           " WHERE id = ?2 AND path != ?1 AND length(coalesce(other_paths, '') || ?1) < ?3"
           " AND NOT instr(char(10) || coalesce(other_paths, ''), char(10) || ?1 || char(10))",
           DB_TEXT(path), DB_INT(row), DB_INT(MAX_OTHER_PATHS_LENGTH));
}

int64_t binary_table_intern(struct db *db, enum code_kind kind, const struct binary_id *id,
                            const char *path)
{
    bool has_one_row = !code_kind_has(kind, CODE_HAS_ID);
    struct binary_id_text hex = has_one_row ? (struct binary_id_text){""} : binary_id_format(id);
    struct db_value fingerprint = DB_INT(has_one_row ? 0 : id->fingerprint);
    if (has_one_row)
        path = "";
    AUTO_FREE char *name = module_name(kind, path);

    /* An operator may add a vmlinux or a kernel module before it is sampled. Its row then has the
     * kind CODE_ELF, because nothing said otherwise, and is corrected here. */
    if (code_kind_has(kind, CODE_IN_KERNEL) && code_kind_has(kind, CODE_HAS_BUILD_ID))
        DB_RUN(db,
               "UPDATE OR IGNORE _binaries SET kind = ?"
               " WHERE build_id = ? AND fingerprint = 0 AND kind = ? AND path = '' AND "
               "last_location = 0",
               DB_INT(kind), DB_TEXT(hex.text), DB_INT(CODE_ELF));
    int64_t row =
        DB_RUN(db, "SELECT id FROM _binaries WHERE build_id = ? AND fingerprint = ? AND kind = ?",
               DB_TEXT(hex.text), fingerprint, DB_INT(kind));
    if (row) {
        /* Stored frames have the module's name, so it is fixed once there are any. */
        DB_RUN(db,
               "UPDATE _binaries SET name = iif(last_location, name, ?), path = ? WHERE id = ? AND "
               "path = ''",
               DB_TEXT(name), DB_TEXT(path), DB_INT(row));
        if (kind == CODE_ELF && path[0] && !strchr(path, '\n'))
            add_other_path(db, row, path);
        return row;
    }
    DB_RUN(db,
           "INSERT INTO _binaries (kind, build_id, fingerprint, name, path, state)"
           " VALUES (?, ?, ?, ?, ?, 'missing')",
           DB_INT(kind), DB_TEXT(hex.text), fingerprint, DB_TEXT(name), DB_TEXT(path));
    return db_inserted_id(db);
}

/* Ranks a file as a source of function names: 2 for DWARF, 1 for symbols, and 0 for neither. */
static int naming_rank(const struct binary_file *file)
{
    if (file->features & FILE_HAS_DWARF)
        return 2;
    return file->features & FILE_HAS_SYMBOLS ? 1 : 0;
}

static const struct binary_file *best_file(const struct binary_record *record)
{
    const struct binary_file *best = NULL;
    for (const struct binary_file *file = record->files; file < record->files + FILE_ROLE_COUNT;
         file++)
        if (file->sha256[0] && (!best || naming_rank(file) >= naming_rank(best)))
            best = file;
    return best;
}

/* Saves or deletes the binary's file of code or of names (`role`). Returns whether it is new. */
static bool save_file(struct db *db, int64_t row, int role, const struct binary_file *file)
{
    if (!file->sha256[0]) {
        DB_RUN(db, "DELETE FROM _files WHERE binary_id = ? AND role = ?", DB_INT(row),
               DB_INT(role));
        return false;
    }
    bool same = DB_RUN(db, "SELECT sha256 = ? FROM _files WHERE binary_id = ? AND role = ?",
                       DB_TEXT(file->sha256), DB_INT(row), DB_INT(role));
    DB_RUN(db, "REPLACE INTO _files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", DB_INT(row), DB_INT(role),
           DB_TEXT(file->sha256), DB_INT(file->size), DB_INT(file->features), DB_INT(file->source),
           DB_TEXT(file->origin), DB_INT(file->crc), DB_INT(file->checked_ctime_ns));
    return !same;
}

bool binary_table_save(struct db *db, const struct binary_record *record, bool force_renaming)
{
    int64_t row = binary_table_intern(db, record->kind, &record->id, record->path);
    bool changed = force_renaming || record->has_wrong_names;
    if (record->has_wrong_names)
        DB_RUN(db, "UPDATE _binaries SET best_rank = 0, state = 'missing' WHERE id = ?",
               DB_INT(row));
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        changed |= save_file(db, row, role, &record->files[role]);

    static const char *const states[] = {"stripped", "symbols", "debuginfo"};
    const struct binary_file *best = best_file(record);
    const char *state_without_file = record->pending ? "pending" : "missing";
    int64_t best_rank =
        DB_RUN(db,
               "UPDATE _binaries SET state = ?, origin = ?, last_error = nullif(?, ''),"
               " is_sought = ?, refused_bytes = ?, file_serial = nullif(?, 0),"
               " gave_up_files = ?, best_rank ="
               " max(best_rank, CASE state WHEN 'debuginfo' THEN 2 ELSE state = 'symbols' END)"
               " WHERE id = ? RETURNING best_rank",
               DB_TEXT(best ? states[naming_rank(best)] : state_without_file),
               DB_TEXT(best ? best->origin : NULL), DB_TEXT(record->last_error),
               DB_INT(record->is_searching), DB_INT(record->refused_bytes),
               DB_INT(record->file_serial), DB_INT(record->gave_up_files), DB_INT(row));
    /* The stored names came from a better file, which has been lost since, so they are kept. */
    if (changed && best && naming_rank(best) < best_rank)
        return true;
    if (changed && best)
        DB_RUN(db,
               "UPDATE _binaries SET generation = generation + 1, named_location = 0,"
               " sent_location = 0, naming_error = NULL, changed_at = unixepoch() WHERE id = ?",
               DB_INT(row));
    return changed;
}

#define COPY_COLUMN(field, query, column) \
    snprintf(field, sizeof(field), "%s", db_text(query, column))

void binary_table_load(struct db *db, int64_t row, struct binary_record *record)
{
    memset(record, 0, sizeof(*record));
    sqlite3_stmt *query = DB_QUERY(
        db,
        "SELECT kind, build_id, path, state = 'pending', last_error, is_sought,"
        " refused_bytes, file_serial, gave_up_files, fingerprint FROM _binaries WHERE id = ?",
        DB_INT(row));
    while (db_step(db, query)) {
        record->kind = sqlite3_column_int(query, 0);
        binary_id_parse(&record->id, db_text(query, 1));
        record->id.fingerprint = db_uint(query, 9);
        COPY_COLUMN(record->path, query, 2);
        record->pending = sqlite3_column_int(query, 3);
        COPY_COLUMN(record->last_error, query, 4);
        record->is_searching = sqlite3_column_int(query, 5);
        record->refused_bytes = db_uint(query, 6);
        record->file_serial = db_int(query, 7);
        record->gave_up_files = sqlite3_column_int(query, 8);
    }

    query = DB_QUERY(db,
                     "SELECT role, sha256, size, features, source, origin, crc, checked_ctime_ns"
                     " FROM _files WHERE binary_id = ? AND role BETWEEN 0 AND ?",
                     DB_INT(row), DB_INT(FILE_ROLE_COUNT - 1));
    while (db_step(db, query)) {
        struct binary_file *file = &record->files[sqlite3_column_int(query, 0)];
        COPY_COLUMN(file->sha256, query, 1);
        file->size = db_uint(query, 2);
        file->features = (unsigned)sqlite3_column_int(query, 3);
        file->source = sqlite3_column_int(query, 4);
        COPY_COLUMN(file->origin, query, 5);
        file->crc = (uint32_t)db_int(query, 6);
        file->checked_ctime_ns = db_int(query, 7);
    }
}

void binary_table_save_companion(struct db *db, const struct companion_record *reference)
{
    const struct companion *companion = &reference->companion;
    struct binary_id_text referrer = binary_id_format(&reference->referrer);
    struct binary_id_text id = binary_id_format(&companion->id);
    int64_t row = DB_RUN(db, "SELECT id FROM _binaries WHERE build_id = ? AND fingerprint = ?",
                         DB_TEXT(referrer.text), DB_INT(reference->referrer.fingerprint));
    /* A binary's missing debug file can be reported just before the binary itself is saved. */
    if (!row)
        row = binary_table_intern(db, CODE_ELF, &reference->referrer, "");
    if (reference->is_missing)
        DB_RUN(db, "REPLACE INTO _needs VALUES (?, ?, ?, ?, ?, ?)", DB_INT(row),
               DB_INT(companion->kind), DB_TEXT(id.text), DB_TEXT(companion->name),
               DB_TEXT(companion->directory), DB_INT(companion->crc));
    else
        DB_RUN(db, "DELETE FROM _needs WHERE binary_id = ? AND kind = ? AND id = ?", DB_INT(row),
               DB_INT(companion->kind), DB_TEXT(id.text));
}

sqlite3_stmt *binary_table_query_companions(struct db *db)
{
    return DB_QUERY(
        db, "SELECT b.build_id, n.kind, n.id, n.name, n.directory, n.crc, b.path, b.fingerprint"
            " FROM _needs n JOIN _binaries b ON b.id = n.binary_id");
}

bool binary_table_next_companion(struct db *db, sqlite3_stmt *query,
                                 struct companion_record *reference, const char **binary_path)
{
    if (!db_step(db, query))
        return false;
    *reference = (struct companion_record){.is_missing = true};
    binary_id_parse(&reference->referrer, db_text(query, 0));
    reference->referrer.fingerprint = db_uint(query, 7);
    reference->companion.kind = sqlite3_column_int(query, 1);
    binary_id_parse(&reference->companion.id, db_text(query, 2));
    COPY_COLUMN(reference->companion.name, query, 3);
    COPY_COLUMN(reference->companion.directory, query, 4);
    reference->companion.crc = (uint32_t)db_int(query, 5);
    *binary_path = db_text(query, 6);
    return true;
}

sqlite3_stmt *binary_table_query_unused(struct db *db, enum binary_choice choice, int64_t cutoff)
{
    /* Rows of _binaries that differ in `kind` can have the same id, and then they share their
     * files. A row is therefore unused only if all the rows with its id are. */
    return DB_QUERY(
        db,
        "SELECT id, build_id, kind, fingerprint FROM _binaries b INDEXED BY _binaries_unused"
        " WHERE last_location = 0 AND (path != '' OR origin IS NULL OR origin NOT GLOB 'added *')"
        " AND changed_at <= ?1"
        " AND NOT EXISTS (SELECT 1 FROM _binaries WHERE build_id = b.build_id"
        "  AND fingerprint = b.fingerprint AND last_location)"
        " AND CASE EXISTS (SELECT 1 FROM _files WHERE binary_id = b.id AND source = ?2)"
        "  WHEN 1 THEN ?3 AND path != '' ELSE ?3 OR path != '' END"
        " ORDER BY changed_at",
        DB_INT(cutoff), DB_INT(FILE_SOURCE_OPERATOR), DB_INT(choice == BINARIES_EXPIRING));
}

bool binary_table_next_unused(struct db *db, sqlite3_stmt *query, int64_t *row,
                              struct binary_id *id)
{
    while (db_step(db, query)) {
        *row = db_int(query, 0);
        *id = (struct binary_id){0};
        binary_id_parse(id, db_text(query, 1));
        id->fingerprint = db_uint(query, 3);
        if (code_kind_has(sqlite3_column_int(query, 2), CODE_HAS_ID))
            return true;
    }
    return false;
}
