/* Stacks are stored twice: as rows of _stacks, and in packed pages that each cover a range of ids
 * (sqlite/stack_pages.h). A page is much faster to read for each stack, but it must be decoded as a
 * whole, and the newest stacks have no page yet. So for each range of ids the reader decodes the
 * page if it needs many of its stacks, and then reads rows for whatever is still unread.
 *
 * The frames of a location are read when a stack first needs them, and are then cached. */
#include "collector/store/read/stack_reader.h"

#include "collector/store/sqlite/stack_pages.h"
#include "collector/store/sqlite/stack_row.h"
#include "collector/store/store.h"

enum {
    LOOKUP_COST_IN_ROWS = 8,    /* A lookup by id costs as much as stepping over this many rows. */
    PAGE_COST_IN_LOOKUPS = 128, /* Decoding a page of packed stacks costs this many lookups. */
    /* Stepping to the next row costs only a fraction of a lookup by key. Reading ahead therefore
     * pays off when most of the locations will be needed. */
    READ_AHEAD_LOCATIONS = 128,
};

/* A row of _frames. Its names are only looked up if a stack needs them. */
struct frame_row {
    int64_t function; /* The function's id or, if it has no name, its offset in the binary. */
    int64_t file_id;
    uint32_t binary_id, line;
    bool is_unnamed, is_inlined;
    bool is_last; /* It is the outermost frame of its location. */
};

struct stack_reader {
    struct db *db;
    struct builder *builder;
    struct id_array *sums;
    uint64_t unread;      /* How many stacks in the current range of ids are still to be read. */
    ARRAY(uint64_t) path; /* The location ids of the current stack, outermost first. */
    size_t pushed;        /* How many of the leading ids in `path` the builder already has. */
    sqlite3_stmt *row;    /* Iterates over _stacks in order of id. */
    int64_t row_id;       /* The id of the current row, or 0 if there is none. */
    ARRAY(uint64_t) row_locations; /* The location ids of the current row, leaf first. */

    struct id_array built; /* Holds a struct built_location for each location id. */
    /* Holds a uint32_t for each location id: the index of its first row in `frame_rows` plus one,
     * or 0 if its rows have not been read yet. */
    struct id_array first_rows;
    uint64_t read_ahead; /* How many consecutive locations one query reads. */
    ARRAY(struct frame_row) frame_rows;
    struct map functions; /* Maps a binary and function to its index in the profile plus one. */
    ARRAY(struct module) modules;
    struct map module_numbers; /* Maps a binary's id to its index in `modules` plus one. */
    struct names strings;      /* Owns the strings of the modules. */
};

static void stack_reader_deinit(struct stack_reader *stacks)
{
    ARRAY_FREE(stacks->path);
    ARRAY_FREE(stacks->row_locations);
    id_array_deinit(&stacks->built);
    id_array_deinit(&stacks->first_rows);
    ARRAY_FREE(stacks->frame_rows);
    map_deinit(&stacks->functions);
    ARRAY_FREE(stacks->modules);
    map_deinit(&stacks->module_numbers);
    names_deinit(&stacks->strings);
}

/* Reads the frames of a location, and those of its neighbours if the reader reads ahead. */
static void read_frame_rows(struct stack_reader *stacks, uint64_t id)
{
    bool needs_lines = builder_needs_lines(stacks->builder);
    uint64_t first = id - id % stacks->read_ahead, end = first + stacks->read_ahead;
    sqlite3_stmt *row =
        DB_QUERY(stacks->db,
                 "SELECT id, binary_id, function_id, inlined, start, file_id, line "
                 "FROM _frames WHERE id >= ? AND id < ?",
                 DB_INT(first * FRAMES_PER_LOCATION), DB_INT(end * FRAMES_PER_LOCATION));
    while (db_step(stacks->db, row)) {
        uint64_t location_id = db_uint(row, 0) / FRAMES_PER_LOCATION;
        uint32_t *first_row = id_array_touch(&stacks->first_rows, location_id);
        if (first_row && *first_row)
            stacks->frame_rows.items[stacks->frame_rows.count - 1].is_last = false;
        else if (first_row)
            *first_row = (uint32_t)stacks->frame_rows.count + 1;
        int64_t function_id = db_int(row, 2);
        ARRAY_PUSH(stacks->frame_rows, (struct frame_row){
                                           .function = function_id ? function_id : db_int(row, 4),
                                           .file_id = needs_lines ? db_int(row, 5) : 0,
                                           .binary_id = (uint32_t)db_int(row, 1),
                                           .line = needs_lines ? (uint32_t)db_int(row, 6) : 0,
                                           .is_unnamed = !function_id,
                                           .is_inlined = sqlite3_column_int(row, 3),
                                           .is_last = true,
                                       });
    }
}

/* Steps a query that must have a row. If it has none, this records the damage and returns NULL,
 * whose columns read as "" and 0. */
static sqlite3_stmt *expect_row(struct db *db, sqlite3_stmt *query)
{
    if (db_step(db, query))
        return query;
    db_fail_damaged(db, "a frame refers to a name that is missing");
    return NULL;
}

static const struct module *module_of(struct stack_reader *stacks, uint32_t binary_id)
{
    struct db *db = stacks->db;
    uint64_t *number = map_slot(&stacks->module_numbers, MAP_KEY(0, binary_id));
    if (!*number) {
        sqlite3_stmt *row =
            expect_row(db, DB_QUERY(db, "SELECT kind, name, build_id FROM _binaries WHERE id = ?",
                                    DB_INT(binary_id)));
        struct module module = {.kind = sqlite3_column_int(row, 0),
                                .name = names_copy(&stacks->strings, db_text(row, 1)),
                                .build_id = names_copy(&stacks->strings, db_text(row, 2))};
        ARRAY_PUSH(stacks->modules, module);
        *number = stacks->modules.count;
    }
    return &stacks->modules.items[*number - 1];
}

static uint32_t function_of(struct stack_reader *stacks, const struct frame_row *row)
{
    struct db *db = stacks->db;
    uint64_t *number = map_slot(
        &stacks->functions, MAP_KEY((uint64_t)row->binary_id * 2 + row->is_unnamed, row->function));
    if (*number)
        return (uint32_t)*number - 1;
    const struct module *module = module_of(stacks, row->binary_id);
    struct frame frame = {0};
    if (row->is_unnamed) {
        frame.start = (uint64_t)row->function;
    } else {
        sqlite3_stmt *name =
            DB_QUERY(db, "SELECT name FROM _functions WHERE id = ?", DB_INT(row->function));
        frame.function = db_text(expect_row(db, name), 0);
    }
    *number = builder_function(stacks->builder, module, &frame) + 1;
    return (uint32_t)*number - 1;
}

static void read_line(struct stack_reader *stacks, uint64_t id, const struct frame_row *row)
{
    struct db *db = stacks->db;
    const struct module *module = module_of(stacks, row->binary_id);
    sqlite3_stmt *line =
        expect_row(db, DB_QUERY(db,
                                "SELECT (SELECT path FROM _source_files WHERE id = ?), address "
                                "FROM _locations WHERE id = ?",
                                DB_INT(row->file_id), DB_INT(id)));
    builder_set_line(stacks->builder, module, db_uint(line, 1),
                     &(struct frame){.file = db_text(line, 0), .line = row->line});
}

/* Gives a location's frames to the builder. If it has none, this fails the db and returns NULL. */
static const struct built_location *read_location(struct stack_reader *stacks, uint64_t id)
{
    const uint32_t *first_row = id_array_touch(&stacks->first_rows, id);
    if (first_row && !*first_row)
        read_frame_rows(stacks, id);
    if (!first_row || !*first_row) {
        db_fail_damaged(stacks->db, "a stack refers to a frame that is missing");
        return NULL;
    }
    struct built_location *built = id_array_touch(&stacks->built, id);
    for (const struct frame_row *row = &stacks->frame_rows.items[*first_row - 1];; row++) {
        builder_add_frame(stacks->builder, built, function_of(stacks, row), row->is_inlined);
        if (builder_needs_lines(stacks->builder))
            read_line(stacks, id, row);
        if (row->is_last)
            return built;
    }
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
        uint64_t id = stacks->path.items[stacks->pushed];
        const struct built_location *location = id_array_find(&stacks->built, id);
        if (!location || !location->depth)
            location = read_location(stacks, id);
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
        stacks->row_id = db_int(stacks->row, 0);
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
    int64_t last_location_id = DB_RUN(db, "SELECT max(id) FROM _locations");
    stacks.built = id_array_make(last_location_id, sizeof(struct built_location));
    stacks.first_rows = id_array_make(last_location_id, sizeof(uint32_t));
    stacks.read_ahead = sample_rows >= (uint64_t)last_location_id ? READ_AHEAD_LOCATIONS : 1;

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
