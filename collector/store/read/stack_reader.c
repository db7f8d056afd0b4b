#include "collector/store/read/stack_reader.h"

#include "collector/store/read/location_reader.h"
#include "collector/store/sqlite/stack_pages.h"
#include "collector/store/sqlite/stack_row.h"
#include "shared/base/cursor.h"

enum {
    SEEK_COST_IN_ROWS = 8,   /* Stepping over fewer rows is cheaper than a seek. */
    PAGE_COST_IN_ROWS = 128, /* Seeking fewer rows is cheaper than decoding their page. */
};

struct stack_reader {
    struct reader *reader;
    struct builder *builder;
    struct id_array *sums;
    bool adds_costs;
    struct location_reader locations;
    sqlite3_stmt *stack_rows, *page_rows;
    int64_t current_id;   /* Of the row that stack_rows is on, or 0. */
    ARRAY(uint64_t) path; /* The current stack's locations, outermost first. */
    uint64_t unread;      /* Wanted stacks in the current page. */
    size_t pushed;        /* So many of them the builder has. */
    ARRAY(uint64_t) row;
};

static void stack_reader_deinit(struct stack_reader *stacks)
{
    location_reader_deinit(&stacks->locations);
    sqlite3_finalize(stacks->stack_rows);
    sqlite3_finalize(stacks->page_rows);
    ARRAY_FREE(stacks->path);
    ARRAY_FREE(stacks->row);
}

static inline struct stack_sum *find_wanted(const struct id_array *sums, uint64_t id)
{
    struct stack_sum *sum = id_array_find(sums, id);
    return sum && sum->cost.count > 0 && !sum->is_read ? sum : NULL;
}

static uint64_t count_wanted(const struct id_array *sums, uint64_t id, uint64_t end)
{
    uint64_t count = 0;
    for (; (id = id_array_next(sums, id)) < MIN(end, sums->end); id++)
        count += find_wanted(sums, id) != NULL;
    return count;
}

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
    sum->stack = builder_end_stack(stacks->builder, ending);
    sum->is_read = true;
    stacks->unread--;
    if (stacks->adds_costs)
        builder_add_cost(stacks->builder, 0, sum->stack, sum->cost);
}

static void read_page(struct stack_reader *stacks, uint64_t first_id)
{
    READER_BIND(stacks->page_rows, (int64_t)(first_id / STACK_PAGE_IDS));
    if (!reader_next(stacks->reader, stacks->page_rows))
        return;
    const void *bytes = sqlite3_column_blob(stacks->page_rows, 0);
    struct cursor page = cursor_over(bytes, (size_t)sqlite3_column_bytes(stacks->page_rows, 0));
    for (keep_outer(stacks, 0); page.left > 0;) {
        struct stack_sum *sum =
            find_wanted(stacks->sums, first_id + cursor_index(&page, STACK_PAGE_IDS));
        enum stack_ending ending = cursor_index(&page, UINT16_MAX);
        keep_outer(stacks, cursor_index(&page, stacks->path.count + 1));
        size_t depth = stacks->path.count + cursor_index(&page, page.left);
        ARRAY_RESERVE(stacks->path, depth);
        for (uint64_t *id = stacks->path.items + stacks->path.count,
                      *end = stacks->path.items + depth;
             id < end; id++)
            *id = cursor_irregular_varint(&page);
        stacks->path.count = depth;
        if (sum && !page.failed)
            add_stack(stacks, sum, ending);
    }
    if (page.failed)
        reader_fail_damaged(stacks->reader, "a page of stacks is cut short");
}

static bool move_to(struct stack_reader *stacks, int64_t id)
{
    if (stacks->current_id == 0 || id - stacks->current_id > SEEK_COST_IN_ROWS) {
        READER_BIND(stacks->stack_rows, id);
        stacks->current_id = 0;
    }
    while (stacks->current_id < id && reader_next(stacks->reader, stacks->stack_rows))
        stacks->current_id = sqlite3_column_int64(stacks->stack_rows, 0);
    return stacks->current_id == id;
}

static void read_row(struct stack_reader *stacks, uint64_t id, struct stack_sum *sum)
{
    const char *text = move_to(stacks, (int64_t)id) ? reader_text(stacks->stack_rows, 1) : "";
    stacks->row.count = 0;
    for (uint64_t location_id; stack_row_next(&text, &location_id);)
        ARRAY_PUSH(stacks->row, location_id);
    if (*text != ']') {
        reader_fail_damaged(stacks->reader, "samples refer to a stack that is missing");
        return;
    }
    size_t left = stacks->row.count, shared = 0;
    for (; left > 0 && shared < stacks->path.count &&
           stacks->path.items[shared] == stacks->row.items[left - 1];
         left--)
        shared++;
    for (keep_outer(stacks, shared); left > 0; left--)
        ARRAY_PUSH(stacks->path, stacks->row.items[left - 1]);
    add_stack(stacks, sum, (enum stack_ending)sqlite3_column_int(stacks->stack_rows, 2));
}

void read_stacks(struct reader *reader, struct builder *builder, struct id_array *sums,
                 uint64_t sample_rows, bool adds_costs)
{
    SCOPED(stack_reader)
    stacks = {
        reader,
        builder,
        sums,
        adds_costs,
        .stack_rows =
            reader_prepare(reader, "SELECT id, locations, ending FROM _stacks WHERE id >= ?1"),
        .page_rows = reader_prepare(reader, "SELECT entries FROM _stack_pages WHERE page = ?1"),
    };
    location_reader_init(&stacks.locations, reader, builder, sample_rows);
    for (uint64_t id = 0; !reader->failed && (id = id_array_next(sums, id)) < sums->end;) {
        uint64_t first = id - id % STACK_PAGE_IDS, end = first + STACK_PAGE_IDS;
        if ((stacks.unread = count_wanted(sums, id, end)) >= PAGE_COST_IN_ROWS)
            read_page(&stacks, first);
        for (; id < end && stacks.unread > 0; id++) {
            struct stack_sum *sum = find_wanted(sums, id);
            if (sum && !reader->failed)
                read_row(&stacks, id, sum);
        }
        id = end;
    }
}
