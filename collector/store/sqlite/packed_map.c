#include "collector/store/sqlite/packed_map.h"

#include "shared/base/sort.h"

enum {
    /* Larger pages cost more to change and to search, and smaller ones waste more space. */
    MAX_PAGE_BYTES = 640,
    SMALL_MAP_PAGES = 2048,
    MAX_JOINED_BYTES = MAX_PAGE_BYTES * 7 / 8,
    KEY_IS_NEXT = 1,
    WEIGHT_IS_IMPLIED = 2,
    FLAG_BITS = 2,
};

#define MAX_COUNT (INT64_MAX >> FLAG_BITS)
/* SQLite's integers are signed, so flipping the top bit of a key keeps the order. */
#define FLIP(key) ((uint64_t)(key) ^ (UINT64_C(1) << 63))

void packed_entries_merge(packed_entries *entries)
{
    RADIX_SORT(*entries, key);
    size_t count = 0;
    ARRAY_EACH (entry, *entries) {
        struct packed_entry *sum = &entries->items[count - (count > 0)];
        if (count > 0 && sum->key == entry->key) {
            sum->count = db_signed_add(sum->count, entry->count);
            sum->weight = db_signed_add(sum->weight, entry->weight);
        } else {
            entries->items[count++] = *entry;
        }
    }
    entries->count = count;
}

struct page_reader {
    struct cursor bytes;
    uint64_t unit;
    struct packed_entry entry; /* The one that next_entry read last. */
};

/* Starts on the query's current row, whose first two columns are first_key and entries. */
static struct page_reader open_page(sqlite3_stmt *row)
{
    struct page_reader page = {db_blob(row, 1), .entry.key = FLIP(db_int(row, 0))};
    page.unit = cursor_varint(&page.bytes);
    return page;
}

static inline bool next_entry(struct db *db, struct page_reader *page)
{
    if (page->bytes.left == 0)
        return false;
    uint64_t tag = cursor_varint(&page->bytes), count = tag >> FLAG_BITS;
    page->entry.key += tag & KEY_IS_NEXT ? 1 : cursor_varint(&page->bytes);
    page->entry.count = (int64_t)count;
    page->entry.weight =
        (int64_t)(tag & WEIGHT_IS_IMPLIED ? count * page->unit : cursor_varint(&page->bytes));
    if (page->bytes.failed)
        db_fail_damaged(db, "a page of sums is cut short");
    return !page->bytes.failed;
}

/* Packs entries until the page has max_bytes, and returns how many it took. */
static size_t pack_page(const struct packed_entry *entries, size_t count, uint64_t first_key,
                        size_t max_bytes, struct buffer *page)
{
    /* The entry with the lowest count is the least likely to mix several sampling rates. */
    const struct packed_entry *lowest = entries;
    for (size_t i = 1; i < MIN(count, 8); i++)
        lowest = entries[i].count < lowest->count ? &entries[i] : lowest;
    uint64_t unit = (uint64_t)(lowest->weight / lowest->count), previous = first_key;

    page->size = 0;
    buffer_append_varint(page, unit);
    size_t taken = 0;
    for (; taken < count && page->size < max_bytes; taken++) {
        const struct packed_entry *entry = &entries[taken];
        bool is_next = entry->key - previous == 1;
        bool is_implied = (uint64_t)entry->count * unit == (uint64_t)entry->weight;
        uint8_t *out = buffer_reserve(page, (size_t)3 * VARINT_MAX_BYTES);
        out = varint_write(out, (uint64_t)entry->count << FLAG_BITS | (is_next ? KEY_IS_NEXT : 0) |
                                    (is_implied ? WEIGHT_IS_IMPLIED : 0));
        out = is_next ? out : varint_write(out, entry->key - previous);
        out = is_implied ? out : varint_write(out, (uint64_t)entry->weight);
        page->size = (size_t)(out - page->data);
        previous = entry->key;
    }
    return taken;
}

/* Replaces the page with this row id, if it is not 0, by as many pages as the entries need. */
static void write_pages(struct db *db, int64_t map, int64_t row_id, uint64_t first_key,
                        const packed_entries *entries, struct buffer *page)
{
    if (entries->count == 0) {
        DB_RUN(db, "DELETE FROM _maps WHERE id = ?", DB_INT(row_id));
        return;
    }
    /* Pages of equal size all have room to grow. */
    pack_page(entries->items, entries->count, first_key, SIZE_MAX, page);
    size_t pages = page->size / MAX_PAGE_BYTES + 1, page_bytes = page->size / pages;
    for (size_t done = 0; done < entries->count; row_id = 0) {
        first_key = done ? entries->items[done].key : first_key;
        done += pages == 1 ? entries->count
                           : pack_page(entries->items + done, entries->count - done, first_key,
                                       page_bytes + VARINT_MAX_BYTES, page);
        struct db_value bytes = DB_BLOB(page->data, page->size);
        if (row_id)
            DB_RUN(db, "UPDATE _maps SET entries = ? WHERE id = ?", bytes, DB_INT(row_id));
        else
            DB_RUN(db, "INSERT INTO _maps VALUES (NULL, ?, ?, ?)", DB_INT(map),
                   DB_INT(FLIP(first_key)), bytes);
    }
}

/* Returns the query on the page that would hold the key, or NULL if all pages start after it. */
static sqlite3_stmt *find_page(struct db *db, int64_t map, uint64_t key)
{
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT first_key, entries, id FROM _maps WHERE map = ?"
                                 " AND first_key <= ? ORDER BY first_key DESC LIMIT 1",
                                 DB_INT(map), DB_INT(FLIP(key)));
    return db_step(db, row) ? row : NULL;
}

/* Returns how many of the changes, at least one, belong to the same page as the first. */
static size_t count_in_page(struct db *db, int64_t map, const struct packed_entry *changes,
                            size_t count)
{
    int64_t next_key = 0;
    sqlite3_stmt *next = DB_QUERY(
        db, "SELECT first_key FROM _maps WHERE map = ? AND first_key > ? ORDER BY 1 LIMIT 1",
        DB_INT(map), DB_INT(FLIP(changes->key)));
    if (!DB_FETCH(db, next, &next_key))
        return count;
    return sorted_count_through(changes, count, sizeof(*changes), FLIP(next_key) - 1);
}

/* Fills `merged` with the stored entries plus the changes, and overwrites each change with the new
 * sums. Returns whether any entry has changed. */
static bool apply_changes(const packed_entries *stored, struct packed_entry *changes, size_t count,
                          packed_entries *merged)
{
    size_t next = 0;
    merged->count = 0;
    bool has_changed = false;
    for (struct packed_entry *change = changes; change < changes + count; change++) {
        while (next < stored->count && stored->items[next].key < change->key)
            ARRAY_PUSH(*merged, stored->items[next++]);
        has_changed |= change->count || change->weight;
        if (next < stored->count && stored->items[next].key == change->key) {
            change->count = db_signed_add(change->count, stored->items[next].count);
            change->weight = db_signed_add(change->weight, stored->items[next++].weight);
        }
        change->count = MAX(MIN(change->count, MAX_COUNT), 0);
        change->weight = change->count ? MAX(change->weight, 0) : 0;
        if (change->count)
            ARRAY_PUSH(*merged, *change);
    }
    while (next < stored->count)
        ARRAY_PUSH(*merged, stored->items[next++]);
    return has_changed;
}

/* Returns whether the map is small, and the changes fall into a third of its pages or more. */
static bool changes_many_pages(struct db *db, int64_t map, const struct packed_entry *changes,
                               size_t count)
{
    size_t pages = 0, changed_pages = 1, before = 0, most_pages = MIN(3 * count, SMALL_MAP_PAGES);
    sqlite3_stmt *row = DB_QUERY(db, "SELECT first_key FROM _maps WHERE map = ? ORDER BY 1 LIMIT ?",
                                 DB_INT(map), DB_INT(most_pages + 1));
    for (; db_step(db, row); pages++) {
        size_t through =
            sorted_count_through(changes, count, sizeof(*changes), FLIP(db_int(row, 0)));
        changed_pages += through > before;
        before = through;
    }
    return pages <= most_pages && changed_pages * 3 >= pages;
}

/* If a page that has lost entries fits into the one before it, this deletes both, and prepends the
 * other's entries. The caller then adds a new row, which leaves fewer holes in SQLite's pages. */
static bool join_previous(struct db *db, int64_t map, int64_t row_id, uint64_t *first_key,
                          packed_entries *entries, struct buffer *page)
{
    pack_page(entries->items, entries->count, *first_key, SIZE_MAX, page);
    if (*first_key == 0 || page->size > MAX_JOINED_BYTES / 2)
        return false;
    sqlite3_stmt *row = find_page(db, map, *first_key - 1);
    AUTO_FREE packed_entries joined = {0};
    int64_t previous_id = db_int(row, 2);
    bool fits = row && db_blob(row, 1).left + page->size <= MAX_JOINED_BYTES;
    if (fits) {
        *first_key = FLIP(db_int(row, 0));
        packed_map_read_page(db, row, &joined);
    }
    sqlite3_reset(row);
    if (!fits)
        return false;
    ARRAY_EACH (entry, *entries)
        ARRAY_PUSH(joined, *entry);
    packed_entries own = *entries;
    *entries = joined;
    joined = own;
    DB_RUN(db, "DELETE FROM _maps WHERE id IN (?, ?)", DB_INT(previous_id), DB_INT(row_id));
    return true;
}

void packed_map_add(struct db *db, int64_t map, struct packed_entry *changes, size_t count)
{
    AUTO_FREE packed_entries stored = {0}, merged = {0};
    SCOPED_BUFFER bytes = {0};
    /* Rows that grow in their place leave SQLite's pages a quarter empty, and new ones do not. */
    if (count > 0 && changes_many_pages(db, map, changes, count)) {
        packed_map_read(db, map, 0, UINT64_MAX, &stored);
        if (apply_changes(&stored, changes, count, &merged)) {
            DB_RUN(db, "DELETE FROM _maps WHERE map = ?", DB_INT(map));
            write_pages(db, map, 0, 0, &merged, &bytes);
        }
        return;
    }
    for (size_t done = 0, taken; done < count; done += taken, stored.count = 0) {
        taken = count_in_page(db, map, changes + done, count - done);
        sqlite3_stmt *row = find_page(db, map, changes[done].key);
        uint64_t first_key = row ? FLIP(db_int(row, 0)) : 0;
        int64_t row_id = db_int(row, 2);
        if (row)
            packed_map_read_page(db, row, &stored);
        sqlite3_reset(row);
        bool has_changed = apply_changes(&stored, changes + done, taken, &merged);
        if (merged.count > 0 && merged.count < stored.count &&
            join_previous(db, map, row_id, &first_key, &merged, &bytes))
            row_id = 0;
        if (has_changed)
            write_pages(db, map, row_id, first_key, &merged, &bytes);
    }
}

bool packed_map_is_empty(struct db *db, int64_t map)
{
    return !DB_RUN(db, "SELECT 1 FROM _maps WHERE map = ? LIMIT 1", DB_INT(map));
}

int64_t packed_map_get(struct db *db, int64_t map, uint64_t key)
{
    sqlite3_stmt *row = find_page(db, map, key);
    struct page_reader page = row ? open_page(row) : (struct page_reader){0};
    int64_t count = 0;
    while (next_entry(db, &page) && page.entry.key <= key)
        count = page.entry.key == key ? page.entry.count : 0;
    sqlite3_reset(row);
    return count;
}

void packed_map_read_page(struct db *db, sqlite3_stmt *row, packed_entries *entries)
{
    for (struct page_reader page = open_page(row); next_entry(db, &page);)
        ARRAY_PUSH(*entries, page.entry);
}

void packed_map_read(struct db *db, int64_t map, uint64_t first_key, uint64_t last_key,
                     packed_entries *entries)
{
    sqlite3_stmt *row =
        DB_QUERY(db,
                 "SELECT first_key, entries FROM _maps WHERE map = ?1 AND first_key BETWEEN"
                 " coalesce((SELECT max(first_key) FROM _maps WHERE map = ?1 AND first_key <= ?2),"
                 " ?2) AND ?3 ORDER BY first_key",
                 DB_INT(map), DB_INT(FLIP(first_key)), DB_INT(FLIP(last_key)));
    while (db_step(db, row))
        for (struct page_reader page = open_page(row); next_entry(db, &page);)
            if (page.entry.key >= first_key && page.entry.key <= last_key)
                ARRAY_PUSH(*entries, page.entry);
}
