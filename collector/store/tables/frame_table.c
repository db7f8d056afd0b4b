#include "collector/store/tables/frame_table.h"

#include "collector/store/tables/binary_table.h"

/* If the name exists, this updates its `sweep`, so that a running garbage collection keeps it. */
#define KEEP_NAME " ON CONFLICT DO UPDATE SET sweep = excluded.sweep WHERE sweep < excluded.sweep"

enum name_kind {
    NAME_FUNCTION,
    NAME_SOURCE_FILE,
};

static const struct db_bulk_sql insert_frames = {"INSERT OR FAIL INTO _frames", "", 7};

int64_t frame_table_hash(const char *text)
{
    return (int64_t)(map_key_of_string(text).low >> 1);
}

static bool is_first_use(struct frame_writer *writer, enum name_kind kind, int64_t id)
{
    return (*map_slot(&writer->stored_names, MAP_KEY(kind, id)))++ == 0;
}

static struct db_value intern_function(struct frame_writer *writer, const struct frame *frame)
{
    if (!frame->function || !*frame->function)
        return DB_NULL;
    bool has_symbol =
        frame->symbol && *frame->symbol && strcmp(frame->symbol, frame->function) != 0;
    const char *symbol = has_symbol ? frame->symbol : NULL;
    int64_t id = frame_table_hash(frame->function);
    if (symbol)
        id ^= (int64_t)(map_key_of_string(symbol).high >> 1);
    if (is_first_use(writer, NAME_FUNCTION, id))
        DB_RUN(writer->db, "INSERT INTO _functions VALUES (?, ?, ?, ?)" KEEP_NAME, DB_INT(id),
               DB_INT(writer->sweep), DB_TEXT(frame->function), DB_TEXT(symbol));
    return DB_INT(id);
}

static struct db_value intern_source_file(struct frame_writer *writer, const char *path)
{
    if (!path || !*path)
        return DB_NULL;
    int64_t id = frame_table_hash(path);
    if (is_first_use(writer, NAME_SOURCE_FILE, id))
        DB_RUN(writer->db, "INSERT INTO _source_files VALUES (?, ?, ?)" KEEP_NAME, DB_INT(id),
               DB_INT(writer->sweep), DB_TEXT(path));
    return DB_INT(id);
}

void frame_writer_start(struct frame_writer *writer, struct db *db)
{
    *writer = (struct frame_writer){db, .sweep = DB_RUN(db, "SELECT sweep FROM _store"),
                                    .frames.sql = &insert_frames};
}

void frame_writer_add(struct frame_writer *writer, int64_t location_id, int64_t binary_row,
                      const struct frame *frames, size_t count)
{
    size_t levels = MIN(count, FRAMES_PER_LOCATION);
    for (size_t level = 0; level < levels; level++) {
        /* If there are too many frames, the outermost inlined calls are left out. The last frame is
         * the real function, and is always kept. */
        bool inlined = level + 1 < levels;
        const struct frame *frame = &frames[inlined ? level : count - 1];
        struct db_value function = intern_function(writer, frame);
        struct db_value file = intern_source_file(writer, frame->file);
        struct db_value row[] = {
            DB_INT(location_id * FRAMES_PER_LOCATION + level),
            DB_INT(binary_row),
            function,
            DB_INT(inlined),
            function.type == SQLITE_NULL ? DB_INT(frame->start) : DB_NULL,
            file,
            frame->line ? DB_INT(frame->line) : DB_NULL,
        };
        db_bulk_add(writer->db, &writer->frames, row);
    }
}

void frame_writer_finish(struct frame_writer *writer)
{
    db_bulk_flush(writer->db, &writer->frames);
    map_deinit(&writer->stored_names);
}

void frame_table_delete(struct db *db, int64_t first_location_id, int64_t last_location_id)
{
    DB_RUN(db, "DELETE FROM _frames WHERE id >= ? AND id < ?",
           DB_INT(first_location_id * FRAMES_PER_LOCATION),
           DB_INT((last_location_id + 1) * FRAMES_PER_LOCATION));
}

/* Replaces the frames of locations with consecutive ids, except those deleted meanwhile as
 * unused. */
static void rename_run(struct frame_writer *writer, const struct naming *naming,
                       const struct named_location *first, size_t count)
{
    struct db *db = writer->db;
    frame_table_delete(db, first->id, first[count - 1].id);
    sqlite3_stmt *query = DB_QUERY(db, "SELECT id FROM _locations WHERE id BETWEEN ? AND ?",
                                   DB_INT(first->id), DB_INT(first[count - 1].id));
    while (db_step(db, query)) {
        const struct named_location *location = &first[db_int(query, 0) - first->id];
        frame_writer_add(writer, location->id, naming->binary_row,
                         &naming->frames.items[location->first_frame], location->frame_count);
    }
}

void frame_table_rename(struct db *db, const struct naming *naming)
{
    size_t count = naming->locations.count;
    DB_RUN(db,
           "UPDATE _binaries SET named_location = max(named_location, ?),"
           " naming_error = coalesce(nullif(?, ''), naming_error) WHERE id = ? AND generation = ?",
           DB_INT(count ? naming->locations.items[count - 1].id : 0), DB_TEXT(naming->error),
           DB_INT(naming->binary_row), DB_INT(naming->generation));
    if (!db_changed(db))
        return;

    struct frame_writer writer;
    frame_writer_start(&writer, db);
    /* The old frames of locations with consecutive ids are deleted with one statement. */
    for (size_t i = 0, run = 0; i < count; i += MAX(run, 1)) {
        const struct named_location *first = &naming->locations.items[i];
        run = 0;
        while (i + run < count && first[run].frame_count > 0 &&
               first[run].id == first->id + (int64_t)run)
            run++;
        if (run > 0)
            rename_run(&writer, naming, first, run);
    }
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
    sqlite3_stmt *query =
        DB_QUERY(db,
                 "SELECT id, address, is_return FROM _locations WHERE binary_id = ?1"
                 " AND id > (SELECT named_location FROM _binaries WHERE id = ?1)"
                 " ORDER BY id LIMIT ?2",
                 binary, DB_INT(limit));
    while (db_step(db, query))
        ARRAY_PUSH(naming->locations,
                   (struct named_location){.id = db_int(query, 0),
                                           .offset = db_uint(query, 1),
                                           .is_return = sqlite3_column_int(query, 2)});
}
