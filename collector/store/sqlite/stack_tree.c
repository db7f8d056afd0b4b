/* A walk takes one generation at a time. It reads the wanted rows from the highest id down, so that
 * it knows of each base before it gets there. It then sorts the rows by where they are attached,
 * and goes through that tree depth first. */
#include "collector/store/sqlite/stack_tree.h"

#include "collector/store/sqlite/id_text.h"
#include "shared/base/sort.h"

enum {
    LOOKUP_COST_IN_ROWS = 6, /* A lookup by id costs as much as stepping over this many rows. */
    CHARACTER_BITS = 32,
    WORD_BITS = 64,
};

/* A row of _stacks. A slot is an id's position within its generation. */
struct node {
    /* The base's slot plus one, and below it the characters that are shared with the base. A row
     * without a base has only its kind here, so that stacks of one kind come together. */
    uint64_t attachment;
    uint64_t leaf;
    uint32_t slot, kind;
    uint32_t first_caller, caller_count; /* Its part of walk->callers, innermost first. */
    size_t wanted;                       /* Its position in the wanted ids plus one, or 0. */
};

struct walk {
    struct db *db;
    stack_visitor *visit;
    void *context;

    uint64_t *needed;         /* Has a bit for each slot that is wanted or is a base. */
    uint32_t *first_children; /* For each slot, the first node attached to it plus one, or 0. */
    ARRAY(struct node) nodes;
    ARRAY(struct caller { uint64_t id : 56, characters : 8; }) callers;
    id_list path;
    size_t shared, visited;
};

static void walk_deinit(struct walk *walk)
{
    free(walk->needed);
    free(walk->first_children);
    ARRAY_FREE(walk->nodes);
    ARRAY_FREE(walk->callers);
    ARRAY_FREE(walk->path);
}

static void need(struct walk *walk, uint64_t slot)
{
    walk->needed[slot / WORD_BITS] |= UINT64_C(1) << slot % WORD_BITS;
}

static void add_node(struct walk *walk, sqlite3_stmt *row, uint32_t slot, size_t wanted)
{
    struct node node = {.leaf = wanted ? db_uint(row, 3) : 0,
                        .slot = slot,
                        .kind = (uint32_t)db_int(row, 2),
                        .first_caller = (uint32_t)walk->callers.count,
                        .wanted = wanted};
    uint64_t link = db_uint(row, 1), distance = link % STACK_GENERATION;
    if (link && (distance == 0 || distance > slot))
        return;
    if (link)
        need(walk, slot - distance);
    node.attachment =
        link ? (slot - distance + 1) << CHARACTER_BITS | (uint32_t)(link / STACK_GENERATION)
             : node.kind;
    const char *text = db_text(row, 4), *start = text;
    for (uint64_t id; id_text_next(&text, &id); start = text, node.caller_count++)
        ARRAY_PUSH(walk->callers, (struct caller){id, (uint8_t)(text - start)});
    ARRAY_PUSH(walk->nodes, node);
}

/* Reads the rows of ids[first] up to ids[end], which are in one generation, and of their bases. */
static void read_nodes(struct walk *walk, const uint64_t *ids, size_t first, size_t end)
{
    int64_t start_id = (int64_t)ids[first] - (int64_t)ids[first] % STACK_GENERATION, row_id = 0;
    for (size_t i = first; i < end; i++)
        need(walk, ids[i] % STACK_GENERATION);
    sqlite3_stmt *row = NULL;
    for (int64_t word = (int64_t)ids[end - 1] % STACK_GENERATION / WORD_BITS; word >= 0; word--) {
        while (walk->needed[word]) {
            int bit = WORD_BITS - 1 - __builtin_clzll(walk->needed[word]);
            walk->needed[word] ^= UINT64_C(1) << bit;
            int64_t id = start_id + word * WORD_BITS + bit;
            if (!row || row_id - id > LOOKUP_COST_IN_ROWS) {
                row = DB_QUERY(walk->db,
                               "SELECT id, link, kind, leaf, callers FROM _stacks WHERE id <= ?"
                               " ORDER BY id DESC",
                               DB_INT(id));
                row_id = INT64_MAX;
            }
            while (row_id > id)
                row_id = db_step(walk->db, row) ? db_int(row, 0) : -1;
            size_t wanted = end > first && (int64_t)ids[end - 1] == id ? end-- : 0;
            if (row_id == id)
                add_node(walk, row, (uint32_t)(id - start_id), wanted);
        }
    }
    sqlite3_reset(row);
}

static void cut_path(struct walk *walk, size_t depth)
{
    walk->path.count = depth;
    walk->shared = MIN(walk->shared, depth);
}

/* Visits the node and all that build on it. The path must hold the callers that it links to. */
// NOLINTNEXTLINE(misc-no-recursion): the depth is at most STACK_MAX_LINKS.
static void visit_node(struct walk *walk, const struct node *node, int links)
{
    size_t start_depth = walk->path.count, child = walk->first_children[node->slot];
    uint64_t attachment = ((uint64_t)node->slot + 1) << CHARACTER_BITS;
    walk->first_children[node->slot] = 0;
    child = child && links < STACK_MAX_LINKS ? child - 1 : walk->nodes.count;
    for (size_t left = node->caller_count;; left--) {
        if (left == 0 && node->leaf) {
            ARRAY_PUSH(walk->path, node->leaf);
            walk->visit(walk->context,
                        &(struct walked_stack){node->wanted - 1, walk->path.items, walk->path.count,
                                               walk->shared, node->kind});
            walk->shared = --walk->path.count;
            walk->visited++;
        }
        for (; child < walk->nodes.count && walk->nodes.items[child].attachment == attachment;
             child++)
            visit_node(walk, &walk->nodes.items[child], links + 1);
        if (left == 0)
            break;
        struct caller caller = walk->callers.items[node->first_caller + left - 1];
        ARRAY_PUSH(walk->path, (uint64_t)caller.id);
        attachment += caller.characters;
    }
    cut_path(walk, start_depth);
}

static void walk_generation(struct walk *walk, const uint64_t *ids, size_t first, size_t end)
{
    walk->nodes.count = walk->callers.count = 0;
    read_nodes(walk, ids, first, end);
    RADIX_SORT(walk->nodes, attachment);
    size_t roots = walk->nodes.count;
    for (; roots > 0 && walk->nodes.items[roots - 1].attachment >> CHARACTER_BITS; roots--)
        walk->first_children[(walk->nodes.items[roots - 1].attachment >> CHARACTER_BITS) - 1] =
            (uint32_t)roots;
    for (size_t i = 0; i < roots && !walk->db->failed; i++)
        visit_node(walk, &walk->nodes.items[i], 0);
    if (walk->visited < end)
        db_fail_damaged(walk->db, "samples refer to a stack that is missing");
}

void stack_tree_walk(struct db *db, const id_list *ids, stack_visitor *visit, void *context)
{
    if (ids->count == 0)
        return;
    size_t slots = (size_t)MIN(ids->items[ids->count - 1] + 1, (uint64_t)STACK_GENERATION);
    SCOPED(walk)
    walk = {db, visit, context, NEW_ARRAY(uint64_t, slots / WORD_BITS + 1),
            NEW_ARRAY(uint32_t, slots)};
    for (size_t first = 0, end; first < ids->count && !db->failed; first = end) {
        end = ARRAY_COUNT_THROUGH(*ids, ids->items[first] | (STACK_GENERATION - 1));
        walk_generation(&walk, ids->items, first, end);
    }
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
        *kind = (unsigned)db_int(row, 1);
    }
    return locations->count > 0;
}
