#include "collector/store/tables/frame_table.h"

#include <inttypes.h>
#include <stdio.h>

#include "collector/model/jit_name.h"
#include "collector/store/tables/binary_table.h"
#include "shared/base/sort.h"

/* A function gets a row for each stretch of its binary that it lies in, so that a frame's offset
 * from that row's start is a small number. Inlined functions are spread over the whole binary, so
 * their stretches are wide, as are those of the addresses that have not been looked up. */
#define NARROW_STRETCH_BYTES (UINT64_C(1) << 14)
#define WIDE_STRETCH_BYTES (UINT64_C(1) << 22)

static const struct db_bulk_sql insert_frames = {"INSERT OR FAIL INTO _frames", "", 4};

void frame_writer_start(struct frame_writer *writer, struct function_table *functions)
{
    *writer = (struct frame_writer){functions, .frames.sql = &insert_frames};
}

static void select_binary(struct frame_writer *writer, int64_t binary_row)
{
    if (writer->module && writer->binary_row == binary_row)
        return;
    struct db *db = writer->functions->db;
    sqlite3_stmt *row =
        DB_QUERY(db, "SELECT name, kind FROM _binaries WHERE id = ?", DB_INT(binary_row));
    bool exists = db_step(db, row);
    string_replace(&writer->module, exists ? db_text(row, 0) : "");
    writer->kind = exists ? (enum code_kind)db_int(row, 1) : CODE_UNKNOWN;
    sqlite3_reset(row);
    writer->binary_row = binary_row;
}

static const char *null_if_empty(const char *text)
{
    return text && *text ? text : NULL;
}

/* Returns the id of the frame's row in _functions, and that row's start. */
static int64_t intern_function(struct frame_writer *writer, const struct frame *frame,
                               uint64_t address, bool is_inlined, uint64_t *start)
{
    struct function_row row = {
        writer->binary_row, .module = frame_module(frame, writer->kind, writer->module),
        .start = address - address % WIDE_STRETCH_BYTES, .is_inlined = is_inlined};
    char unnamed[WIRE_MAX_STRING_BYTES + sizeof("+0x") + 16];
    if (frame && null_if_empty(frame->function)) {
        row.name = frame->function;
        row.symbol = frame->symbol && strcmp(frame->symbol, row.name) != 0 ? frame->symbol : "";
        row.start = is_inlined ? row.start : address - address % NARROW_STRETCH_BYTES;
    } else if (frame && code_kind_has(writer->kind, CODE_IS_JIT | CODE_IS_RUNTIME)) {
        row.name = writer->module;
    } else if (frame && (frame->start ^ address) >> 61 == 0) {
        /* The test above keeps the frame's `place`, and sums with it, from overflowing. */
        snprintf(unnamed, sizeof(unnamed), "%s+0x%" PRIx64, writer->module, frame->start);
        row.name = unnamed;
        row.start = frame->start;
    }
    /* The address of a runtime's location is its function's hash plus its line. */
    if (frame && code_kind_has(writer->kind, CODE_IS_RUNTIME))
        row.start = address - frame->line;
    row.file = frame ? null_if_empty(frame->file) : NULL;
    row.language = frame ? frame->language : LANGUAGE_NONE;
    row.start_line = frame ? frame->start_line : 0;
    *start = row.start;
    return function_table_intern(writer->functions, &row);
}

void frame_writer_add(struct frame_writer *writer, int64_t location_id,
                      struct location_row location, const struct frame *frames, size_t count)
{
    select_binary(writer, location.binary_row);
    size_t levels = MAX(MIN(count, FRAMES_PER_LOCATION), 1);
    for (size_t level = 0; level < levels; level++) {
        /* If there are too many frames, the outermost inlined calls are left out. The last frame is
         * the real function, and is always kept. */
        bool is_inlined = level + 1 < levels;
        const struct frame *frame = count ? &frames[is_inlined ? level : count - 1] : NULL;
        uint64_t start;
        int64_t function_id = intern_function(writer, frame, location.address, is_inlined, &start);
        struct db_value row[] = {
            DB_INT(location_id * FRAMES_PER_LOCATION + (int64_t)level),
            DB_INT(function_id),
            DB_INT((location.address - start) * 2 + location.is_return),
            frame ? DB_INT_OR_NULL(frame->line) : DB_NULL,
        };
        db_bulk_add(writer->functions->db, &writer->frames, row);
    }
}

void frame_writer_finish(struct frame_writer *writer)
{
    db_bulk_flush(writer->functions->db, &writer->frames);
    free(TAKE(writer->module));
}

sqlite3_stmt *frame_table_query_locations(struct db *db, int64_t first_id, int64_t last_id)
{
    return DB_QUERY(
        db,
        "SELECT f.id >> 8, n.binary_id, n.start + (f.place >> 1), f.place & 1 FROM _frames f"
        " CROSS JOIN _functions n ON n.id = f.function_id"
        " WHERE f.id BETWEEN ? * 256 AND ? * 256 AND f.id & 255 = 0",
        DB_INT(first_id), DB_INT(last_id));
}

sqlite3_stmt *frame_table_query_binary(struct db *db, int64_t binary_row, int64_t after_id,
                                       int64_t last_id, size_t limit)
{
    return DB_QUERY(db,
                    "SELECT f.id >> 8, n.start + (f.place >> 1), f.place & 1 FROM _location_runs r"
                    " CROSS JOIN _frames f ON f.id BETWEEN max(r.first_id, ?2 + 1) * 256"
                    "  AND min(r.last_id, ?3) * 256 AND f.id & 255 = 0"
                    " CROSS JOIN _functions n ON n.id = f.function_id"
                    " WHERE r.binary_id = ?1 AND r.last_id > ?2 ORDER BY r.last_id, f.id LIMIT ?4",
                    DB_INT(binary_row), DB_INT(after_id), DB_INT(last_id), DB_INT(limit));
}

void frame_table_read_names(struct function_table *functions, int64_t location_id, id_list *names)
{
    struct db *db = functions->db;
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT name_key, module FROM _named_frames"
                                 " WHERE id BETWEEN ?1 * 256 AND ?1 * 256 + 255",
                                 DB_INT(location_id));
    while (db_step(db, row)) {
        int64_t id = sqlite3_column_type(row, 0) == SQLITE_INTEGER
                         ? db_int(row, 0)
                         : function_table_name_id(functions, db_text(row, 0), db_text(row, 1));
        ARRAY_PUSH(*names, (uint64_t)id);
    }
}

void frame_table_delete(struct db *db, int64_t location_id)
{
    DB_RUN(db, "DELETE FROM _frames WHERE id BETWEEN ?1 * 256 AND ?1 * 256 + 255",
           DB_INT(location_id));
}

/* Keeps the names under which the summary has counted a location, until it has been recounted. */
static void save_old_names(struct function_table *functions, int64_t binary_row, int64_t id)
{
    AUTO_FREE id_list names = {0};
    SCOPED_BUFFER text = {0};
    frame_table_read_names(functions, id, &names);
    ARRAY_EACH (name_id, names) {
        function_table_keep(functions, (int64_t)*name_id);
        buffer_printf(&text, "%c%" PRIu64, text.size ? ',' : '[', *name_id);
    }
    DB_RUN(functions->db,
           "INSERT OR IGNORE INTO _old_names SELECT rename_round, ?1, coalesce((SELECT first_stack"
           "  FROM _location_runs WHERE binary_id = ?2 AND last_id >= ?1 ORDER BY last_id), 0),"
           " ?3 || ']' FROM _store",
           DB_INT(id), DB_INT(binary_row), DB_TEXT(buffer_string(&text)));
}

struct renaming {
    uint64_t id; /* The location's, or 0 if it has been deleted meanwhile as unused. */
    const struct naming *naming;
    const struct named_location *location;
};
typedef ARRAY(struct renaming) renaming_list;

static void list_renamings(struct db *db, const struct naming *naming, renaming_list *renamings)
{
    size_t count = naming->locations.count;
    DB_RUN(db,
           "UPDATE _binaries SET named_location = max(named_location, ?),"
           " naming_error = coalesce(nullif(?, ''), naming_error) WHERE id = ? AND generation = ?",
           DB_INT(count ? naming->locations.items[count - 1].id : 0), DB_TEXT(naming->error),
           DB_INT(naming->binary_row), DB_INT(naming->generation));
    if (!db_changed(db))
        return;
    ARRAY_EACH (location, naming->locations)
        if (location->frame_count > 0)
            ARRAY_PUSH(*renamings, (struct renaming){(uint64_t)location->id, naming, location});
}

/* Deletes the frames of locations with consecutive ids. The summary may have counted the locations
 * up to summarized_id. */
static void delete_run(struct function_table *functions, struct renaming *run, size_t count,
                       int64_t summarized_id)
{
    struct db *db = functions->db;
    struct db_value first = DB_INT(run->id), last = DB_INT(run[count - 1].id);
    size_t existing = (size_t)DB_RUN(
        db, "SELECT count(*) FROM _frames WHERE id BETWEEN ? * 256 AND ? * 256 AND id & 255 = 0",
        first, last);
    for (struct renaming *item = run; item < run + count; item++) {
        if (existing < count &&
            !DB_RUN(db, "SELECT 1 FROM _frames WHERE id = ? * 256", DB_INT(item->id)))
            item->id = 0;
        else if ((int64_t)item->id <= summarized_id)
            save_old_names(functions, item->naming->binary_row, (int64_t)item->id);
    }
    DB_RUN(db, "DELETE FROM _frames WHERE id BETWEEN ? * 256 AND ? * 256 + 255", first, last);
}

/* A row of _frames, as it is stored. */
struct stored_frame {
    int64_t id, function_id, place, line;
};
typedef ARRAY(struct stored_frame) stored_frames;

/* Moves the frames after a location into the list, last first, unless there are more than `most`.
 */
static void take_later_frames(struct db *db, uint64_t location_id, size_t most,
                              stored_frames *frames)
{
    sqlite3_stmt *row =
        DB_QUERY(db, "SELECT * FROM _frames WHERE id >= ? * 256 ORDER BY id DESC LIMIT ?",
                 DB_INT(location_id), DB_INT(most + 1));
    while (db_step(db, row))
        ARRAY_PUSH(*frames, (struct stored_frame){db_int(row, 0), db_int(row, 1), db_int(row, 2),
                                                  db_int(row, 3)});
    if (frames->count > most)
        frames->count = 0;
    else
        DB_RUN(db, "DELETE FROM _frames WHERE id >= ? * 256", DB_INT(location_id));
}

/* Stores again those frames of take_later_frames that come before a location. */
static void put_back_frames(struct frame_writer *writer, stored_frames *frames, int64_t location_id)
{
    for (; frames->count > 0; frames->count--) {
        const struct stored_frame *frame = &frames->items[frames->count - 1];
        if (frame->id / FRAMES_PER_LOCATION >= location_id)
            return;
        db_bulk_add(writer->functions->db, &writer->frames,
                    (struct db_value[]){DB_INT(frame->id), DB_INT(frame->function_id),
                                        DB_INT(frame->place), DB_INT_OR_NULL(frame->line)});
    }
}

void frame_table_rename(struct function_table *functions, struct change_log *log,
                        const struct naming *namings, size_t count)
{
    struct db *db = functions->db;
    AUTO_FREE renaming_list renamings = {0};
    for (size_t i = 0; i < count; i++)
        list_renamings(db, &namings[i], &renamings);
    if (renamings.count == 0)
        return;
    RADIX_SORT(renamings, id);
    struct renaming *items = renamings.items;
    int64_t summarized_id = DB_RUN(db, "SELECT summarized_location FROM _store");
    if ((int64_t)items->id <= summarized_id)
        change_log_write(log);
    for (size_t first = 0, end = 0; first < renamings.count; first = end) {
        while (end < renamings.count && items[end].id == items[first].id + (end - first))
            end++;
        delete_run(functions, &items[first], end - first, summarized_id);
    }

    /* These are mostly the newest locations. With the few other frames among and after them taken
     * out too, all are appended to the table, which leaves its pages full. */
    AUTO_FREE stored_frames others = {0};
    take_later_frames(db, (uint64_t)items->location->id, renamings.count, &others);
    struct frame_writer writer;
    frame_writer_start(&writer, functions);
    SCOPED_BUFFER jit_name = {0};
    ARRAY_EACH (item, renamings) {
        const struct named_location *location = item->location;
        put_back_frames(&writer, &others, location->id);
        struct location_row row = {item->naming->binary_row, location->offset, location->is_return};
        const struct frame *frames = &item->naming->frames.items[location->first_frame];
        if (!item->id)
            continue;
        if (code_kind_has(item->naming->binary.kind, CODE_IS_JIT)) {
            struct frame tidy = jit_name_tidy(*frames, &jit_name);
            frame_writer_add(&writer, location->id, row, &tidy, 1);
        } else {
            frame_writer_add(&writer, location->id, row, frames, location->frame_count);
        }
    }
    put_back_frames(&writer, &others, INT64_MAX);
    frame_writer_finish(&writer);
}

/* The condition must match the partial index _binaries_to_name, or SQLite cannot use it. */
static int64_t next_binary_to_name(struct db *db, int64_t after_row)
{
    return DB_RUN(db,
                  "SELECT id FROM _binaries INDEXED BY _binaries_to_name WHERE id > ?"
                  " AND named_location < last_location AND origin IS NOT NULL ORDER BY id LIMIT 1",
                  DB_INT(after_row));
}

int64_t frame_table_first_unnamed(struct db *db)
{
    return DB_RUN(db, "SELECT min((SELECT max(first_id, named_location + 1) FROM _location_runs"
                      "  WHERE binary_id = b.id AND last_id > named_location ORDER BY last_id))"
                      " FROM _binaries b INDEXED BY _binaries_to_name"
                      " WHERE named_location < last_location AND origin IS NOT NULL");
}

bool frame_table_has_unnamed(struct db *db)
{
    return next_binary_to_name(db, 0) != 0;
}

void frame_table_next_unnamed(struct db *db, int64_t after_row, size_t limit, struct naming *naming)
{
    naming->locations.count = naming->frames.count = 0;
    naming->error[0] = '\0';
    int64_t row = next_binary_to_name(db, after_row);
    naming->binary_row = row ? row : next_binary_to_name(db, 0);
    if (!naming->binary_row)
        return;

    struct db_value binary = DB_INT(naming->binary_row);
    naming->generation = DB_RUN(db, "SELECT generation FROM _binaries WHERE id = ?", binary);
    binary_table_load(db, naming->binary_row, &naming->binary);
    int64_t named_id = DB_RUN(db, "SELECT named_location FROM _binaries WHERE id = ?", binary);
    sqlite3_stmt *query =
        frame_table_query_binary(db, naming->binary_row, named_id, INT64_MAX, limit);
    while (db_step(db, query))
        ARRAY_PUSH(naming->locations,
                   (struct named_location){.id = db_int(query, 0),
                                           .offset = db_uint(query, 1),
                                           .is_return = sqlite3_column_int(query, 2)});
}
