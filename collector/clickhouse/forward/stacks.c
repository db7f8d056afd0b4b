/* The hashes here are stored: what goes into them must never change. */
#include "collector/clickhouse/forward/stacks.h"

#include <xxhash.h>

#include "collector/clickhouse/client/row_binary.h"
#include "collector/store/sqlite/stack_row.h"
#include "collector/store/write/forwarding.h"
#include "collector/store/write/frame_table.h"

enum {
    QUALITY_SHIFT = 48, /* Above the milliseconds in a location's version. */
    QUALITY_LOOKED_UP = 1,
    QUALITY_NAMED = 2,
    QUALITY_HAS_LINE = 4,
    MAX_RENAMED_LOCATIONS = 50000, /* In one parcel, which leaves most of it to samples. */
};

struct frame_columns {
    struct buffer functions, symbols, files, lines;
    size_t count;
    uint64_t quality;
};

static void frame_columns_deinit(struct frame_columns *frames)
{
    buffer_deinit(&frames->functions);
    buffer_deinit(&frames->symbols);
    buffer_deinit(&frames->files);
    buffer_deinit(&frames->lines);
}

/* 63 bits, which every client can hold, and never 0. */
static uint64_t id_of(const struct buffer *rows, size_t start)
{
    return XXH3_64bits(rows->data + start, rows->size - start) >> 1 ?: 1;
}

static void read_frames(struct db *db, int64_t location_id, struct frame_columns *frames)
{
    sqlite3_stmt *query = DB_QUERY(db,
                                   "SELECT function, symbol, file, line FROM _named_frames WHERE "
                                   "id >= ? AND id < ? ORDER BY id",
                                   DB_INT(location_id * FRAMES_PER_LOCATION),
                                   DB_INT((location_id + 1) * FRAMES_PER_LOCATION));
    for (; db_step(db, query); frames->count++) {
        row_put_text(&frames->functions, db_text(query, 0));
        row_put_text(&frames->symbols, db_text(query, 1));
        row_put_text(&frames->files, db_text(query, 2));
        row_put_32(&frames->lines, (uint64_t)sqlite3_column_int64(query, 3));
        frames->quality |= (*db_text(query, 1) ? QUALITY_NAMED : 0) |
                           (sqlite3_column_int64(query, 3) ? QUALITY_HAS_LINE : 0);
    }
}

static void put_array(struct buffer *out, size_t count, const struct buffer *items)
{
    buffer_append_varint(out, count);
    buffer_append(out, items->data, items->size);
}

static uint64_t put_location(struct parcel *parcel, int64_t location_id, uint32_t day)
{
    SCOPED(frame_columns) frames = {0};
    read_frames(parcel->db, location_id, &frames);
    struct buffer *out = &parcel->rows[PARCEL_LOCATIONS];
    uint64_t id = 0;
    sqlite3_stmt *query = DB_QUERY(parcel->db,
                                   "SELECT b.kind, b.build_id, l.address, l.is_return, b.name,"
                                   " l.id <= b.named_location FROM _locations l"
                                   " JOIN _binaries b ON b.id = l.binary_id WHERE l.id = ?",
                                   DB_INT(location_id));
    while (db_step(parcel->db, query)) {
        enum code_kind kind = sqlite3_column_int(query, 0);
        uint64_t address = (uint64_t)sqlite3_column_int64(query, 2);
        size_t start = out->size;
        row_put_8(out, kind);
        row_put_text(out, db_text(query, 1));
        row_put_64(out, address);
        row_put_8(out, (uint64_t)sqlite3_column_int(query, 3));
        id = id_of(out, start);
        out->size = start;

        uint64_t quality = frames.quality | (sqlite3_column_int(query, 5) ? QUALITY_LOOKED_UP : 0);
        row_put_32(out, day);
        row_put_64(out, id);
        row_put_64(out, quality << QUALITY_SHIFT | parcel->now_ms);
        row_put_8(out, kind);
        row_put_text(out, db_text(query, 4));
        row_put_text(out, code_kind_has(kind, CODE_HAS_BUILD_ID) ? db_text(query, 1) : "");
        row_put_64(out, code_kind_has(kind, CODE_IS_NAMED) ? 0 : address);
        put_array(out, frames.count, &frames.functions);
        put_array(out, frames.count, &frames.symbols);
        put_array(out, frames.count, &frames.files);
        put_array(out, frames.count, &frames.lines);
    }
    return id;
}

static uint64_t add_location(struct parcel *parcel, int64_t location_id, uint32_t day,
                             bool is_renamed)
{
    struct map_key key = parcel_key(PARCEL_LOCATIONS, location_id, day);
    uint64_t known = (uint64_t)id_cache_get(&parcel->known, key);
    uint64_t id = known && !is_renamed ? known : put_location(parcel, location_id, day);
    if (!known)
        id_cache_put(&parcel->known, key, (int64_t)id);
    return id;
}

static uint64_t put_stack(struct parcel *parcel, sqlite3_stmt *query, uint32_t day)
{
    parcel->location_ids.count = 0;
    const char *text = db_text(query, 2);
    for (uint64_t id; stack_row_next(&text, &id);) {
        uint64_t content_id = add_location(parcel, (int64_t)id, day, false);
        ARRAY_PUSH(parcel->location_ids, content_id);
    }
    struct buffer *out = &parcel->rows[PARCEL_STACKS];
    row_put_32(out, day);
    row_put_64(out, 0);
    size_t start = out->size;
    row_put_8(out, (uint64_t)sqlite3_column_int(query, 0));
    row_put_8(out, (uint64_t)sqlite3_column_int(query, 1));
    buffer_append_varint(out, parcel->location_ids.count);
    ARRAY_EACH (id, parcel->location_ids)
        row_put_64(out, *id);
    uint64_t id = id_of(out, start), stored = htole64(id);
    memcpy(out->data + start - sizeof stored, &stored, sizeof stored);
    return id;
}

uint64_t stacks_add(struct parcel *parcel, int64_t stack_id, uint32_t day)
{
    struct map_key key = parcel_key(PARCEL_STACKS, stack_id, day);
    uint64_t id = (uint64_t)id_cache_get(&parcel->known, key);
    if (id)
        return id;
    sqlite3_stmt *query = DB_QUERY(
        parcel->db, "SELECT method, ending, locations FROM _stacks WHERE id = ?", DB_INT(stack_id));
    while (db_step(parcel->db, query))
        id = put_stack(parcel, query, day);
    id_cache_put(&parcel->known, key, (int64_t)id);
    return id;
}

void stacks_add_new_names(struct parcel *parcel)
{
    struct db *db = parcel->db;
    uint32_t today = parcel_day((int64_t)parcel->now_ms / 1000);
    int64_t left = MAX_RENAMED_LOCATIONS;
    sqlite3_stmt *binaries = DB_QUERY(db, "SELECT id, generation, named_location, sent_location"
                                          " FROM _binaries WHERE " HAS_UNSENT_NAMES);
    while (left > 0 && db_step(db, binaries)) {
        struct forwarded_names names = {sqlite3_column_int64(binaries, 0),
                                        sqlite3_column_int64(binaries, 1),
                                        sqlite3_column_int64(binaries, 2)};
        sqlite3_stmt *locations =
            DB_QUERY(db,
                     "SELECT id FROM _locations WHERE binary_id = ? AND id > ? AND id <= ? ORDER "
                     "BY id LIMIT ?",
                     DB_INT(names.binary_row), DB_INT(sqlite3_column_int64(binaries, 3)),
                     DB_INT(names.last_location), DB_INT(left));
        while (db_step(db, locations)) {
            add_location(parcel, sqlite3_column_int64(locations, 0), today, true);
            if (--left == 0)
                names.last_location = sqlite3_column_int64(locations, 0);
        }
        ARRAY_PUSH(parcel->done.names, names);
    }
    sqlite3_reset(binaries);
    parcel->is_full |= left == 0;
}
