/* Stacks are stored twice: as rows of _stacks, and in packed pages that each cover a range of ids
 * (sqlite/stack_pages.h). A page is much faster to read for each stack, but it must be decoded as a
 * whole, and the newest stacks have no page yet. So for each range of ids the reader decodes the
 * page if it needs many of its stacks, and then reads rows for whatever is still unread. */
#include "collector/store/read/stack_reader.h"

#include "collector/store/read/location_reader.h"
#include "collector/store/sqlite/stack_pages.h"
#include "collector/store/sqlite/stack_row.h"

enum {
    LOOKUP_COST_IN_ROWS = 8,    /* A lookup by id costs as much as stepping over this many rows. */
    PAGE_COST_IN_LOOKUPS = 128, /* Decoding a page costs as much as this many lookups. */
};

struct stack_reader {
    struct db *db;
    struct builder *builder;
    struct id_array *sums;
    struct location_reader locations;
    uint64_t unread;      /* How many stacks in the current range of ids are still to be read. */
    ARRAY(uint64_t) path; /* The location ids of the current stack, outermost first. */
    size_t pushed;        /* How many of the leading ids in `path` the builder already has. */
    sqlite3_stmt *row;    /* Iterates over _stacks in order of id. */
    int64_t row_id;       /* The id of the current row, or 0 if there is none. */
    ARRAY(uint64_t) row_locations; /* The location ids of the current row, leaf first. */
};

static void stack_reader_deinit(struct stack_reader *stacks)
{
    location_reader_deinit(&stacks->locations);
    ARRAY_FREE(stacks->path);
    ARRAY_FREE(stacks->row_locations);
}

/* Returns the sum of a stack if it has selected samples and has not been read yet, or else NULL. */
static inline struct stack_sum *find_unread(const struct id_array *sums, uint64_t id)
{
    struct stack_sum *sum = id_array_find(sums, id);
    return sum && sum->cost.count > 0 && !sum->is_read ? sum : NULL;
}

static uint64_t count_unread(const struct id_array *sums, uint64_t id, uint64_t end)
{
    uint64_t count = 0;
    end = MIN(end, sums->end);
    for (id = id_array_next(sums, id); id < end; id = id_array_next(sums, id + 1))
        count += find_unread(sums, id) != NULL;
    return count;
}

/* Shortens the current stack to its `count` outermost locations. */
static void keep_outer(struct stack_reader *stacks, size_t count)
{
    stacks->path.count = count;
    stacks->pushed = MIN(stacks->pushed, count);
}

static void add_stack(struct stack_reader *stacks, struct stack_sum *sum, enum stack_ending ending)
{
    builder_begin_stack(stacks->builder, stacks->pushed);
    for (; stacks->pushed < stacks->path.count; stacks->pushed++) {
        const struct built_location *location =
            location_reader_get(&stacks->locations, stacks->path.items[stacks->pushed]);
        if (!location)
            return;
        builder_push(stacks->builder, location);
    }
    sum->stack = builder_end_stack(stacks->builder, ending, sum->cost);
    sum->is_read = true;
    stacks->unread--;
}

static void read_page(struct stack_reader *stacks, uint64_t first_id)
{
    sqlite3_stmt *row = DB_QUERY(stacks->db, "SELECT entries FROM _stack_pages WHERE page = ?",
                                 DB_INT(first_id / STACK_PAGE_IDS));
    if (!db_step(stacks->db, row))
        return;
    struct cursor page = db_blob(row, 0);
    keep_outer(stacks, 0);
    while (page.left > 0) {
        struct stack_sum *sum =
            find_unread(stacks->sums, first_id + cursor_index(&page, STACK_PAGE_IDS));
        enum stack_ending ending = cursor_index(&page, UINT16_MAX);
        keep_outer(stacks, cursor_index(&page, stacks->path.count + 1));
        size_t depth = stacks->path.count + cursor_index(&page, page.left);
        ARRAY_RESERVE(stacks->path, depth);
        uint64_t *ids = stacks->path.items;
        for (size_t level = stacks->path.count; level < depth; level++)
            ids[level] = cursor_irregular_varint(&page);
        stacks->path.count = depth;
        if (sum && !page.failed)
            add_stack(stacks, sum, ending);
    }
    if (page.failed)
        db_fail_damaged(stacks->db, "a page of stacks is cut short");
}

/* Moves to the row of a stack, and returns whether it exists. The ids must be increasing. */
static bool move_to_row(struct stack_reader *stacks, int64_t id)
{
    if (stacks->row_id == 0 || id - stacks->row_id > LOOKUP_COST_IN_ROWS) {
        stacks->row = DB_QUERY(
            stacks->db, "SELECT id, locations, ending FROM _stacks WHERE id >= ?", DB_INT(id));
        stacks->row_id = 0;
    }
    while (stacks->row_id < id && db_step(stacks->db, stacks->row))
        stacks->row_id = sqlite3_column_int64(stacks->row, 0);
    return stacks->row_id == id;
}

static void read_row(struct stack_reader *stacks, uint64_t id, struct stack_sum *sum)
{
    const char *text = move_to_row(stacks, (int64_t)id) ? db_text(stacks->row, 1) : "";
    stacks->row_locations.count = 0;
    for (uint64_t location_id; stack_row_next(&text, &location_id);)
        ARRAY_PUSH(stacks->row_locations, location_id);
    if (*text != ']') {
        db_fail_damaged(stacks->db, "samples refer to a stack that is missing");
        return;
    }
    const uint64_t *leaf_first = stacks->row_locations.items;
    size_t depth = stacks->row_locations.count, level = 0;
    while (level < MIN(depth, stacks->path.count) &&
           stacks->path.items[level] == leaf_first[depth - 1 - level])
        level++;
    keep_outer(stacks, level);
    for (; level < depth; level++)
        ARRAY_PUSH(stacks->path, leaf_first[depth - 1 - level]);
    add_stack(stacks, sum, (enum stack_ending)sqlite3_column_int(stacks->row, 2));
}

void stack_reader_run(struct db *db, struct builder *builder, struct id_array *sums,
                      uint64_t sample_rows)
{
    SCOPED(stack_reader) stacks = {.db = db, .builder = builder, .sums = sums};
    location_reader_init(&stacks.locations, db, builder, sample_rows);
    uint64_t id = id_array_next(sums, 0);
    while (id < sums->end && !db->failed) {
        uint64_t page_start = id - id % STACK_PAGE_IDS, page_end = page_start + STACK_PAGE_IDS;
        stacks.unread = count_unread(sums, id, page_end);
        if (stacks.unread >= PAGE_COST_IN_LOOKUPS)
            read_page(&stacks, page_start);
        for (; id < page_end && stacks.unread > 0 && !db->failed; id++) {
            struct stack_sum *sum = find_unread(sums, id);
            if (sum)
                read_row(&stacks, id, sum);
        }
        id = id_array_next(sums, page_end);
    }
}
