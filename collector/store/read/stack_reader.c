/* The frames of a location, and the name of a function, are read when a stack first needs them, and
 * are then cached. */
#include "collector/store/read/stack_reader.h"

#include "collector/store/sqlite/stack_tree.h"
#include "collector/store/store.h"

enum {
    /* Stepping to the next row costs only a fraction of a lookup by key. Reading ahead therefore
     * pays off when there is a wanted stack for every few locations. */
    READ_AHEAD_LOCATIONS = 128,
    LOCATIONS_PER_STACK = 4,
};

/* A row of _frames. */
struct frame_row {
    uint64_t function_id, offset;
    uint32_t line;
    bool is_last; /* It is the outermost frame of its location. */
    bool is_return;
};

/* A row of _functions. */
struct function_row {
    const struct module *module; /* NULL until a stack needs the function. */
    const char *file;
    uint64_t binary_id, start; /* The first is 0 until the row has been read. */
    size_t name; /* Its offset in function_names plus one, or 0 if its real name is unknown. */
    uint32_t function; /* Its index in the profile, if it has a name. */
    bool has_name, is_inlined;
    uint8_t language;
    uint32_t start_line;
};

struct stack_reader {
    struct db *db;
    struct builder *builder;
    struct id_array *sums;
    id_list ids; /* Those of the wanted stacks. */

    struct id_array built; /* Holds a struct built_location for each location id. */
    /* Holds a uint32_t for each location id: the index of its first row in `frame_rows` plus one,
     * or 0 if its rows have not been read yet. */
    struct id_array first_rows;
    uint64_t read_ahead; /* How many consecutive locations or functions one query reads. */
    ARRAY(struct frame_row) frame_rows;
    struct id_array functions; /* Holds a struct function_row for each id. */
    struct id_array modules;   /* Holds a struct module for each binary's id. */
    struct buffer function_names;
    struct names strings; /* Owns the strings of the modules and functions. */
};

static void stack_reader_deinit(struct stack_reader *stacks)
{
    ARRAY_FREE(stacks->ids);
    id_array_deinit(&stacks->built);
    id_array_deinit(&stacks->first_rows);
    ARRAY_FREE(stacks->frame_rows);
    id_array_deinit(&stacks->functions);
    id_array_deinit(&stacks->modules);
    buffer_deinit(&stacks->function_names);
    names_deinit(&stacks->strings);
}

/* The first frame of a location has level 0, and the others follow it. */
static void note_frame(void *context, sqlite3_value **columns)
{
    struct stack_reader *stacks = context;
    uint64_t id = (uint64_t)sqlite3_value_int64(columns[0]);
    uint32_t *first_row = id_array_touch(&stacks->first_rows, id / FRAMES_PER_LOCATION);
    if (!first_row || (id % FRAMES_PER_LOCATION == 0) == (*first_row != 0))
        return;
    if (*first_row)
        stacks->frame_rows.items[stacks->frame_rows.count - 1].is_last = false;
    else
        *first_row = (uint32_t)stacks->frame_rows.count + 1;
    uint32_t line =
        builder_needs_lines(stacks->builder) ? (uint32_t)sqlite3_value_int64(columns[3]) : 0;
    int64_t place = sqlite3_value_int64(columns[2]);
    ARRAY_PUSH(stacks->frame_rows,
               (struct frame_row){(uint64_t)sqlite3_value_int64(columns[1]), (uint64_t)(place >> 1),
                                  line, true, place & 1});
}

#define VISIT_FRAMES(more_columns)                                                      \
    "SELECT 1 FROM _frames WHERE id >= ? AND id < ? AND visit_row(?, id, function_id, " \
    "place" more_columns ") ORDER BY id"

/* Reads the frames of a location, and those of its neighbours if the reader reads ahead. */
static void read_frame_rows(struct stack_reader *stacks, uint64_t id)
{
    uint64_t first = id - id % stacks->read_ahead, end = first + stacks->read_ahead;
    const struct db_visitor visitor = {note_frame, stacks};
    DB_RUN(stacks->db,
           builder_needs_lines(stacks->builder) ? VISIT_FRAMES(", line") : VISIT_FRAMES(""),
           DB_INT(first * FRAMES_PER_LOCATION), DB_INT(end * FRAMES_PER_LOCATION),
           DB_VISITOR(&visitor));
}

static const struct module *module_of(struct stack_reader *stacks, uint64_t binary_id)
{
    struct module *module = id_array_touch(&stacks->modules, binary_id);
    if (!module || module->name)
        return module;
    sqlite3_stmt *row = DB_QUERY(
        stacks->db, "SELECT kind, name, build_id FROM _binaries WHERE id = ?", DB_INT(binary_id));
    if (!db_step(stacks->db, row))
        return NULL;
    *module = (struct module){.kind = sqlite3_column_int(row, 0),
                              .name = names_copy(&stacks->strings, db_text(row, 1)),
                              .build_id = names_copy(&stacks->strings, db_text(row, 2))};
    return module;
}

static enum language known_language(int64_t stored)
{
    return stored > 0 && stored < LANGUAGE_COUNT ? (enum language)stored : LANGUAGE_NONE;
}

static void note_function(void *context, sqlite3_value **columns)
{
    struct stack_reader *stacks = context;
    struct function_row *function =
        id_array_touch(&stacks->functions, (uint64_t)sqlite3_value_int64(columns[0]));
    if (!function || function->binary_id)
        return;
    *function = (struct function_row){.binary_id = (uint64_t)sqlite3_value_int64(columns[1]),
                                      .start = (uint64_t)sqlite3_value_int64(columns[2]),
                                      .is_inlined = sqlite3_value_int(columns[3]),
                                      .has_name = sqlite3_value_type(columns[4]) != SQLITE_NULL,
                                      .language = known_language(sqlite3_value_int64(columns[6]))};
    if (sqlite3_value_int(columns[5])) {
        function->name = stacks->function_names.size + 1;
        buffer_append(&stacks->function_names,
                      sqlite3_value_text(columns[4]) ?: (const uint8_t *)"",
                      (size_t)sqlite3_value_bytes(columns[4]) + 1);
    }
}

/* Returns NULL if the function or its binary is missing. */
static const struct function_row *function_of(struct stack_reader *stacks, uint64_t id)
{
    struct db *db = stacks->db;
    struct function_row *function = id_array_touch(&stacks->functions, id);
    if (!function || function->module)
        return function;
    uint64_t first = id - id % stacks->read_ahead;
    const struct db_visitor visitor = {note_function, stacks};
    if (!function->binary_id)
        DB_RUN(db,
               "SELECT 1 FROM _functions WHERE id >= ? AND id < ?"
               " AND visit_row(?, id, binary_id, start, inlined, name, symbol NOT NULL, language)",
               DB_INT(first), DB_INT(first + stacks->read_ahead), DB_VISITOR(&visitor));
    function->module = module_of(stacks, function->binary_id);
    if (!function->module)
        return NULL;
    struct frame frame = {.start = function->start, .language = function->language};
    /* The builder tells a runtime's functions apart by their files too. */
    if (builder_needs_lines(stacks->builder) || function->language != LANGUAGE_NONE ||
        code_kind_has(function->module->kind, CODE_IS_RUNTIME)) {
        sqlite3_stmt *row = DB_QUERY(db,
                                     "SELECT (SELECT path FROM _source_files WHERE id = file_id),"
                                     " iif(language, symbol, NULL), start_line"
                                     " FROM _functions WHERE id = ?",
                                     DB_INT(id));
        row = db_step(db, row) ? row : NULL;
        frame.file = function->file = names_copy(&stacks->strings, db_text(row, 0));
        frame.symbol = *db_text(row, 1) ? db_text(row, 1) : NULL;
        function->start_line = (uint32_t)db_int(row, 2);
    }
    if (function->name)
        frame.function = (const char *)stacks->function_names.data + function->name - 1;
    if (function->has_name)
        function->function = builder_function(stacks->builder, function->module, &frame);
    return function;
}

/* Gives a location's frames to the builder. Returns NULL if some are missing. */
static const struct built_location *read_location(struct stack_reader *stacks, uint64_t id)
{
    struct builder *builder = stacks->builder;
    const uint32_t *first_row = id_array_touch(&stacks->first_rows, id);
    if (first_row && !*first_row)
        read_frame_rows(stacks, id);
    if (!first_row || !*first_row)
        return NULL;
    struct built_location *built = id_array_touch(&stacks->built, id);
    for (const struct frame_row *row = &stacks->frame_rows.items[*first_row - 1];; row++) {
        const struct function_row *function = function_of(stacks, row->function_id);
        if (!function)
            return NULL;
        struct frame frame = {.file = function->file,
                              .line = row->line,
                              .start_line = function->start_line,
                              .start = function->start + row->offset,
                              .language = function->language};
        builder_add_frame(builder, built,
                          function->has_name ? function->function
                                             : builder_function(builder, function->module, &frame),
                          function->is_inlined);
        if (builder_needs_lines(builder)) {
            builder_set_line(builder, function->module, frame.start, &frame);
            builder->profile->frames.items[builder->profile->frames.count - 1].is_return =
                row->is_return;
        }
        if (row->is_last)
            return built;
    }
}

static void add_stack(void *context, const struct walked_stack *stack)
{
    struct stack_reader *stacks = context;
    struct builder *builder = stacks->builder;
    if (stacks->db->failed)
        return;
    struct stack_sum *sum = id_array_find(stacks->sums, stack->id);
    builder_begin_stack(builder, stack->shared);
    for (size_t level = stack->shared; level < stack->depth; level++) {
        const struct built_location *location =
            id_array_find(&stacks->built, stack->locations[level]);
        if (!location || !location->depth)
            location = read_location(stacks, stack->locations[level]);
        if (!location) {
            db_fail_damaged(stacks->db, "a stack refers to a frame that is missing");
            return;
        }
        builder_push(builder, location);
    }
    sum->stack = builder_end_stack(builder, STACK_KIND_ENDING(stack->kind), sum->cost);
    if (sum->variance > 0)
        builder_add_stack_variance(builder, sum->stack, sum->variance);
}

static void prefetch_sum(void *context, uint64_t id)
{
    const struct stack_reader *stacks = context;
    __builtin_prefetch(id_array_find(stacks->sums, id), 1);
}

static struct id_array array_for(struct db *db, const char *largest_id_sql, size_t item_size)
{
    return id_array_make(DB_RUN(db, largest_id_sql), item_size);
}

void stack_reader_run(struct db *db, struct builder *builder, struct id_array *sums)
{
    SCOPED(stack_reader) stacks = {.db = db, .builder = builder, .sums = sums};
    const char *last_location_sql = "SELECT max(id) >> 8 FROM _frames";
    stacks.built = array_for(db, last_location_sql, sizeof(struct built_location));
    stacks.first_rows = array_for(db, last_location_sql, sizeof(uint32_t));
    stacks.functions = array_for(db, "SELECT max(id) FROM _functions", sizeof(struct function_row));
    stacks.modules = array_for(db, "SELECT max(id) FROM _binaries", sizeof(struct module));

    for (uint64_t id = id_array_next(sums, 0); id < sums->end; id = id_array_next(sums, id + 1))
        if (((const struct stack_sum *)id_array_find(sums, id))->cost.count > 0)
            ARRAY_PUSH(stacks.ids, id);
    bool is_dense = stacks.ids.count * LOCATIONS_PER_STACK >= stacks.built.end;
    stacks.read_ahead = is_dense ? READ_AHEAD_LOCATIONS : 1;
    stack_tree_run(&(struct stack_walk){db, &stacks.ids, add_stack, &stacks, prefetch_sum});
}
