/* A walk reads the wanted rows of a generation from the highest id down, so that it knows of each
 * base before it gets there. It then groups the rows by their base, and goes through that tree
 * depth first. Most of the time would go to cache misses, so what a visit needs of a row is kept
 * together and is prefetched. */
#include "collector/store/sqlite/stack_rows.h"

#include <stdalign.h>

#include "shared/base/sort.h"

enum {
    WORD_BITS = 64,
    LOOKUP_COST_IN_ROWS = 8, /* A lookup by id costs as much as stepping over this many rows. */
    PREFETCH_DISTANCE = 4,
    FEW_CHILDREN = 24,
    LOCATION_BITS = 24,
    MAX_RECORD_BYTES = INT32_MAX,
};

/* What a visit needs of a row of _stacks. */
struct record {
    uint64_t leaf; /* 0 unless the stack is wanted. */
    uint64_t index : 32, kind : 8, characters : 24;
    char callers[];
};

/* A row as its base sees it. A slot is an id's position within its generation. */
struct child {
    /* The characters that it shares with the base or, if it has none, its kind. Below that are the
     * low bits of its first own location, so that locations of one function tend to be together. */
    uint64_t order;
    uint32_t slot, record; /* The second is an offset in reader->records. */
};

struct stack_rows {
    struct stack_walk *walk;
    const uint64_t *ids;
    /* ids[first] up to ids[unread] are in this generation, and still to read. */
    size_t first, unread;
    uint64_t start_id;

    uint64_t *needed; /* Has a bit for each slot that is wanted or is a base, until it is read. */
    struct buffer records;
    ARRAY(struct child) rows, children; /* The second has those of the first, grouped by base. */
    ARRAY(uint32_t) bases;              /* For each of `rows`, its base's slot plus one, or 0. */
    /* The children of the base with slot n are those from child_ends[n] up to child_ends[n + 1]. */
    uint32_t *child_ends;
    size_t slots;

    id_list path;
    size_t shared;
};

void stack_rows_destroy(struct stack_rows *reader)
{
    if (!reader)
        return;
    free(reader->needed);
    free(reader->child_ends);
    buffer_deinit(&reader->records);
    ARRAY_FREE(reader->rows);
    ARRAY_FREE(reader->children);
    ARRAY_FREE(reader->bases);
    ARRAY_FREE(reader->path);
    free(reader);
}

static void need(struct stack_rows *reader, uint64_t slot)
{
    reader->needed[slot / WORD_BITS] |= UINT64_C(1) << slot % WORD_BITS;
}

/* Reads the id that ends at *end, and moves *end back to the comma before it. */
static inline uint64_t previous_id(const char *start, const char **end)
{
    uint64_t id = 0;
    const char *at = *end;
    for (uint64_t power = 1; --at > start && *at != ','; power *= 10)
        id += (uint64_t)(*at - '0') * power;
    *end = at;
    return id;
}

static void read_row(void *context, sqlite3_value **columns)
{
    struct stack_rows *reader = context;
    uint64_t id = (uint64_t)sqlite3_value_int64(columns[0]), slot = id - reader->start_id;
    if (slot >= reader->slots || !(reader->needed[slot / WORD_BITS] >> slot % WORD_BITS & 1))
        return;
    while (reader->unread > reader->first && reader->ids[reader->unread - 1] > id)
        reader->unread--;
    bool is_wanted = reader->unread > reader->first && reader->ids[reader->unread - 1] == id;
    uint8_t kind = (uint8_t)(sqlite3_value_int(columns[4]) & ~STACK_MAY_HAVE_LANGUAGE);
    int64_t link = sqlite3_value_int64(columns[1]);
    uint64_t distance = (uint64_t)link % STACK_GENERATION;
    const char *callers = (const char *)sqlite3_value_text(columns[3]);
    size_t length = (size_t)sqlite3_value_bytes(columns[3]);
    if ((link > 0 && (distance == 0 || distance > slot)) || !callers || length >> LOCATION_BITS ||
        reader->records.size > MAX_RECORD_BYTES)
        return;
    if (link > 0)
        need(reader, slot - distance);

    size_t bytes =
        (sizeof(struct record) + length + alignof(struct record) - 1) & -alignof(struct record);
    struct record *record = (struct record *)buffer_reserve(&reader->records, bytes);
    *record = (struct record){is_wanted ? (uint64_t)sqlite3_value_int64(columns[2]) : 0,
                              (uint32_t)(reader->unread - 1), kind, length};
    memcpy(record->callers, callers, length);
    const char *end = callers + length;
    uint64_t location = length ? previous_id(callers, &end) : record->leaf;
    uint64_t shared = link > 0 ? (uint64_t)link / STACK_GENERATION : kind;
    ARRAY_PUSH(reader->rows,
               (struct child){shared << LOCATION_BITS | location % (1 << LOCATION_BITS),
                              (uint32_t)slot, (uint32_t)reader->records.size});
    ARRAY_PUSH(reader->bases, link > 0 ? (uint32_t)(slot - distance + 1) : 0);
    reader->records.size += bytes;
}

/* Reads the rows of the wanted stacks and of their bases. */
static void read_rows(struct stack_rows *reader)
{
    const struct db_visitor visitor = {read_row, reader};
    for (size_t i = reader->first; i < reader->unread; i++)
        need(reader, reader->ids[i] - reader->start_id);
    for (size_t word = (reader->ids[reader->unread - 1] - reader->start_id) / WORD_BITS + 1;
         word-- > 0;) {
        uint64_t *bits = &reader->needed[word], word_id = reader->start_id + word * WORD_BITS;
        while (*bits) {
            int high = WORD_BITS - 1 - __builtin_clzll(*bits), low = __builtin_ctzll(*bits);
            if (__builtin_popcountll(*bits) * LOOKUP_COST_IN_ROWS < high - low)
                low = high;
            DB_RUN(reader->walk->db,
                   "SELECT 1 FROM _stacks WHERE id BETWEEN ? AND ?"
                   " AND visit_row(?, id, link, leaf, callers, kind) ORDER BY id DESC",
                   DB_INT(word_id + (uint64_t)low), DB_INT(word_id + (uint64_t)high),
                   DB_VISITOR(&visitor));
            *bits &= (UINT64_C(1) << low) - 1;
        }
    }
}

/* Fills `children` and child_ends, with a counting sort. Rows without a base come first. */
static void group_by_base(struct stack_rows *reader)
{
    uint32_t *ends = reader->child_ends;
    memset(ends, 0, (reader->slots + 1) * sizeof(*ends));
    ARRAY_EACH (base, reader->bases)
        ends[*base]++;
    for (uint32_t i = 0, start = 0; i <= reader->slots; i++) {
        uint32_t count = ends[i];
        ends[i] = start;
        start += count;
    }
    ARRAY_RESERVE(reader->children, reader->rows.count);
    for (size_t i = 0; i < reader->rows.count; i++)
        reader->children.items[ends[reader->bases.items[i]]++] = reader->rows.items[i];
}

static inline void prefetch_child(const struct stack_rows *reader, const struct child *child)
{
    __builtin_prefetch(reader->records.data + child->record);
    __builtin_prefetch(reader->records.data + child->record + CACHE_LINE_BYTES / 2);
    __builtin_prefetch(&reader->child_ends[child->slot]);
    if (reader->walk->announce)
        reader->walk->announce(reader->walk->context, reader->start_id + child->slot);
}

static void sort_children(const struct stack_rows *reader, struct child *children, size_t count)
{
    if (count > FEW_CHILDREN)
        radix_sort(children, count, sizeof(*children), offsetof(struct child, order));
    for (size_t i = 1; count <= FEW_CHILDREN && i < count; i++) {
        struct child child = children[i];
        size_t place = i;
        for (; place > 0 && children[place - 1].order > child.order; place--)
            children[place] = children[place - 1];
        children[place] = child;
    }
    for (size_t i = 0; i < MIN(count, PREFETCH_DISTANCE); i++)
        prefetch_child(reader, &children[i]);
}

/* Visits a row and all that build on it. The path must hold the callers that it links to. */
// NOLINTNEXTLINE(misc-no-recursion): the depth is at most STACK_MAX_LINKS.
static void visit_tree(struct stack_rows *reader, const struct child *row, int links)
{
    const struct record *record = (const struct record *)(reader->records.data + row->record);
    struct child *child = reader->children.items + reader->child_ends[row->slot];
    const struct child *last = links < STACK_MAX_LINKS
                                   ? reader->children.items + reader->child_ends[row->slot + 1]
                                   : child;
    sort_children(reader, child, (size_t)(last - child));

    size_t start_depth = reader->path.count;
    ARRAY_RESERVE(reader->path, start_depth + record->characters + 1);
    const char *start = record->callers, *end = start + record->characters, *at = end;
    for (;;) {
        if (at == start && record->leaf) {
            reader->path.items[reader->path.count] = record->leaf;
            reader->walk->visit(reader->walk->context,
                                &(struct walked_stack){reader->start_id + row->slot, record->index,
                                                       reader->path.items, reader->path.count + 1,
                                                       reader->shared, record->kind});
            reader->shared = reader->path.count;
            reader->walk->visited++;
        }
        for (; child < last && child->order >> LOCATION_BITS == (uint64_t)(end - at); child++) {
            if (last - child > PREFETCH_DISTANCE)
                prefetch_child(reader, child + PREFETCH_DISTANCE);
            visit_tree(reader, child, links + 1);
        }
        if (at == start || (child == last && !record->leaf))
            break;
        reader->path.items[reader->path.count++] = previous_id(start, &at);
    }
    reader->path.count = start_depth;
    reader->shared = MIN(reader->shared, start_depth);
}

static struct stack_rows *create(struct stack_walk *walk)
{
    const id_list *ids = walk->ids;
    size_t slots = (size_t)MIN(ids->items[ids->count - 1] + 1, (uint64_t)STACK_GENERATION);
    struct stack_rows *reader = NEW(struct stack_rows);
    *reader =
        (struct stack_rows){walk, ids->items, .needed = NEW_ARRAY(uint64_t, slots / WORD_BITS + 1),
                            .child_ends = NEW_ARRAY(uint32_t, slots + 1), .slots = slots};
    return reader;
}

void stack_rows_walk(struct stack_rows **reader_slot, struct stack_walk *walk, size_t first,
                     size_t end)
{
    struct stack_rows *reader = *reader_slot = *reader_slot ?: create(walk);
    reader->first = first;
    reader->unread = end;
    reader->start_id = reader->ids[first] - reader->ids[first] % STACK_GENERATION;
    reader->records.size = reader->rows.count = reader->bases.count = 0;
    read_rows(reader);
    group_by_base(reader);
    sort_children(reader, reader->children.items, reader->child_ends[0]);
    for (size_t i = 0; i < reader->child_ends[0] && !walk->db->failed; i++) {
        visit_tree(reader, &reader->children.items[i], 0);
    }
}
