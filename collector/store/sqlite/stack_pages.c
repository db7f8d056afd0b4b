#include "collector/store/sqlite/stack_pages.h"

#include "collector/store/sqlite/stack_row.h"
#include "shared/base/buffer.h"

/* Limits the memory for packing very deep stacks. Stacks past the limit stay out of the page. */
#define MAX_PAGE_LOCATIONS (1 << 22)

struct entry {
    uint32_t end, depth; /* Its locations are the `depth` items before index `end`, leaf first. */
    uint16_t id, ending;
};

typedef ARRAY(struct entry) entry_list;
typedef ARRAY(uint64_t) id_list;

static void read_rows(struct db *db, int64_t page, entry_list *entries, id_list *ids)
{
    sqlite3_stmt *query =
        DB_QUERY(db, "SELECT id, ending, locations FROM _stacks WHERE id >= ? AND id < ?",
                 DB_INT(page * STACK_PAGE_IDS), DB_INT((page + 1) * STACK_PAGE_IDS));
    while (db_step(db, query)) {
        size_t first = ids->count;
        if (first >= MAX_PAGE_LOCATIONS)
            continue;
        const char *text = db_text(query, 2);
        for (uint64_t id; stack_row_next(&text, &id);)
            ARRAY_PUSH(*ids, id);
        uint32_t end = (uint32_t)ids->count;
        ARRAY_PUSH(*entries, (struct entry){end, end - (uint32_t)first,
                                            (uint16_t)(db_int(query, 0) % STACK_PAGE_IDS),
                                            (uint16_t)sqlite3_column_int(query, 1)});
    }
}

static uint64_t location_at(const uint64_t *locations, const struct entry *entry, uint32_t level)
{
    return locations[entry->end - 1 - level];
}

static uint32_t count_shared(const uint64_t *locations, const struct entry *a,
                             const struct entry *b)
{
    uint32_t level = 0, most = MIN(a->depth, b->depth);
    while (level < most && location_at(locations, a, level) == location_at(locations, b, level))
        level++;
    return level;
}

static int compare_entries(const void *left, const void *right, void *locations)
{
    const struct entry *a = left, *b = right;
    if (a->ending != b->ending)
        return COMPARE(a->ending, b->ending);
    uint32_t level = count_shared(locations, a, b);
    if (level == a->depth || level == b->depth)
        return COMPARE(a->depth, b->depth);
    return COMPARE(location_at(locations, a, level), location_at(locations, b, level));
}

static void pack_page(struct db *db, int64_t page)
{
    AUTO_FREE entry_list entries = {0};
    AUTO_FREE id_list ids = {0};
    read_rows(db, page, &entries, &ids);
    const uint64_t *locations = ids.items;
    if (!locations) {
        DB_RUN(db, "DELETE FROM _stack_pages WHERE page = ?", DB_INT(page));
        return;
    }
    qsort_r(entries.items, entries.count, sizeof(struct entry), compare_entries, ids.items);
    SCOPED_BUFFER bytes = {0};
    ARRAY_EACH (entry, entries) {
        uint32_t level = entry > entries.items ? count_shared(locations, entry - 1, entry) : 0;
        buffer_append_varint(&bytes, entry->id);
        buffer_append_varint(&bytes, entry->ending);
        buffer_append_varint(&bytes, level);
        buffer_append_varint(&bytes, entry->depth - level);
        for (; level < entry->depth; level++)
            buffer_append_varint(&bytes, location_at(locations, entry, level));
    }
    DB_RUN(db, "REPLACE INTO _stack_pages VALUES (?, ?, ?)", DB_INT(page), DB_INT(entries.count),
           DB_BLOB(bytes.data, bytes.size));
}

void stack_pages_add(struct db *db, int64_t after_id, int64_t last_id)
{
    for (int64_t page = (after_id + 1) / STACK_PAGE_IDS; page < (last_id + 1) / STACK_PAGE_IDS;
         page++)
        pack_page(db, page);
}

bool stack_pages_shrink(struct db *db, int64_t *page)
{
    int64_t packed = 0;
    sqlite3_stmt *query =
        DB_QUERY(db, "SELECT page, stacks FROM _stack_pages WHERE page >= ? ORDER BY page LIMIT 1",
                 DB_INT(*page));
    if (!DB_FETCH(db, query, page, &packed) || !packed)
        return false;
    int64_t left = DB_RUN(db, "SELECT count(*) FROM _stacks WHERE id >= ? AND id < ?",
                          DB_INT(*page * STACK_PAGE_IDS), DB_INT((*page + 1) * STACK_PAGE_IDS));
    if (left * 4 <= packed * 3)
        pack_page(db, *page);
    ++*page;
    return true;
}
