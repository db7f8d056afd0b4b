#include "collector/store/sqlite/stack_tree.h"

#include "collector/store/sqlite/id_text.h"
#include "collector/store/sqlite/stack_page.h"
#include "collector/store/sqlite/stack_rows.h"

void stack_tree_run(struct stack_walk *walk)
{
    const id_list *ids = walk->ids;
    struct stack_rows *rows = NULL;
    for (size_t first = 0, end; first < ids->count && !walk->db->failed; first = end) {
        end = ARRAY_COUNT_THROUGH(*ids, ids->items[first] | (STACK_GENERATION - 1));
        first = stack_page_walk(walk, first, end);
        if (first < end)
            stack_rows_walk(&rows, walk, first, end);
        if (walk->visited != end)
            db_fail_damaged(walk->db, "samples refer to a stack that is missing");
    }
    stack_rows_destroy(rows);
}

void stack_tree_walk(struct db *db, const id_list *ids, stack_visitor *visit, void *context)
{
    stack_tree_run(&(struct stack_walk){db, ids, visit, context});
}

bool stack_tree_read(struct db *db, int64_t id, id_list *locations, unsigned *kind)
{
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT locations, kind FROM _stack_locations"
                                 " JOIN _stacks USING (id) WHERE id = ? AND leaf NOT NULL",
                                 DB_INT(id));
    locations->count = 0;
    while (db_step(db, row)) {
        const char *text = db_text(row, 0);
        for (uint64_t location_id; id_text_next(&text, &location_id);)
            ARRAY_PUSH(*locations, location_id);
        *kind = (unsigned)db_int(row, 1) & ~STACK_MAY_HAVE_LANGUAGE;
    }
    return locations->count > 0;
}
