#include "collector/store/sqlite/stack_page.h"

#include <zstd.h>

enum {
    LEAST_STACKS = STACK_PAGE_STEP / 4, /* Fewer stacks are read quickly enough from their rows. */
    COMPRESSION_LEVEL = 1,
    MAX_PAGE_BYTES = 64 * MIB, /* Before compression. */
    SLOT_BYTES = 3,
    /* Reading one stack from the rows, with its bases, costs as much as this many in a page. */
    ROW_COST_IN_PACKED = 24,
    PREFETCH_DISTANCE = 12,
    WORD_BITS = 64,
};

struct packer {
    struct buffer slots, stacks;
};

static void packer_deinit(struct packer *packer)
{
    buffer_deinit(&packer->slots);
    buffer_deinit(&packer->stacks);
}

static void pack_stack(void *context, const struct walked_stack *stack)
{
    struct packer *packer = context;
    if (packer->stacks.size > MAX_PAGE_BYTES)
        return;
    uint32_t slot = htole32((uint32_t)(stack->id % STACK_GENERATION));
    buffer_append(&packer->slots, &slot, SLOT_BYTES);
    size_t added = stack->depth - stack->shared;
    uint8_t *out = buffer_reserve(&packer->stacks, (added + 3) * VARINT_MAX_BYTES);
    out = varint_write(out, stack->kind);
    out = varint_write(out, stack->shared);
    out = varint_write(out, added);
    for (size_t level = stack->shared; level < stack->depth; level++)
        out = varint_write(out, stack->locations[level]);
    packer->stacks.size = (size_t)(out - packer->stacks.data);
}

void stack_page_update(struct db *db, int64_t first_id, int64_t end_id)
{
    end_id =
        MAX(MIN(end_id, first_id + STACK_GENERATION),
            DB_RUN(db, "SELECT end_id FROM _stack_pages WHERE first_id = ?", DB_INT(first_id)));
    AUTO_FREE id_list ids = {0};
    sqlite3_stmt *row = DB_QUERY(
        db, "SELECT id FROM _stacks WHERE id >= ? AND id < ? AND leaf NOT NULL ORDER BY id",
        DB_INT(first_id), DB_INT(end_id));
    while (db_step(db, row))
        ARRAY_PUSH(ids, db_uint(row, 0));
    if (DB_RUN(db, "SELECT end_id = ? AND stacks * 3 < ? * 4 FROM _stack_pages WHERE first_id = ?",
               DB_INT(end_id), DB_INT(ids.count), DB_INT(first_id)))
        return;
    DB_RUN(db, "DELETE FROM _stack_pages WHERE first_id = ?", DB_INT(first_id));
    if (ids.count < LEAST_STACKS)
        return;

    SCOPED(packer) packer = {0};
    stack_tree_walk(db, &ids, pack_stack, &packer);
    buffer_append(&packer.slots, packer.stacks.data, packer.stacks.size);
    size_t room = ZSTD_compressBound(packer.slots.size);
    packer.stacks.size = 0;
    uint8_t *page = buffer_reserve(&packer.stacks, room);
    size_t size =
        ZSTD_compress(page, room, packer.slots.data, packer.slots.size, COMPRESSION_LEVEL);
    if (!ZSTD_isError(size) && packer.slots.size <= MAX_PAGE_BYTES)
        DB_RUN(db, "INSERT INTO _stack_pages VALUES (?, ?, ?, ?)", DB_INT(first_id), DB_INT(end_id),
               DB_INT(ids.count), DB_BLOB(page, size));
}

/* 64 slots of a generation. */
struct wanted_word {
    uint64_t bits;      /* Says which of them are wanted. */
    size_t first_index; /* The index in the walk's ids of the first that is. */
};

static inline uint64_t slot_at(const uint8_t *slots, size_t position)
{
    const uint8_t *bytes = slots + position * SLOT_BYTES;
    return (bytes[0] | (uint64_t)bytes[1] << 8 | (uint64_t)bytes[2] << 16) % STACK_GENERATION;
}

static inline bool is_wanted(const struct wanted_word *wanted, uint64_t slot)
{
    return wanted[slot / WORD_BITS].bits >> slot % WORD_BITS & 1;
}

/* Visits the wanted ones of a page's stacks, and returns whether the page is well formed. */
static bool visit_page(struct stack_walk *walk, struct cursor page, size_t count, uint64_t first_id,
                       const struct wanted_word *wanted)
{
    const uint8_t *slots = cursor_take_array(&page, count, SLOT_BYTES);
    AUTO_FREE id_list path = {0};
    size_t shared = 0;
    for (size_t i = 0; i < count && !page.failed; i++) {
        uint64_t coming = slot_at(slots, MIN(i + PREFETCH_DISTANCE, count - 1));
        if (walk->announce && is_wanted(wanted, coming))
            walk->announce(walk->context, first_id + coming);
        unsigned kind = cursor_index(&page, UINT16_MAX);
        size_t level = cursor_index(&page, path.count + 1);
        shared = MIN(shared, level);
        path.count = level + cursor_index(&page, page.left);
        ARRAY_RESERVE(path, path.count);
        for (; level < path.count; level++)
            path.items[level] = cursor_irregular_varint(&page);

        uint64_t slot = slot_at(slots, i);
        if (!is_wanted(wanted, slot) || page.failed || path.count == 0)
            continue;
        const struct wanted_word *word = &wanted[slot / WORD_BITS];
        uint64_t before = word->bits & ((UINT64_C(1) << slot % WORD_BITS) - 1);
        size_t index = word->first_index + (size_t)__builtin_popcountll(before);
        walk->visit(walk->context, &(struct walked_stack){first_id + slot, index, path.items,
                                                          path.count, shared, kind});
        shared = path.count - 1;
        walk->visited++;
    }
    return !page.failed;
}

size_t stack_page_walk(struct stack_walk *walk, size_t first, size_t end)
{
    struct db *db = walk->db;
    const uint64_t *ids = walk->ids->items;
    uint64_t first_id = ids[first] - ids[first] % STACK_GENERATION;
    int64_t end_id = 0, count = 0;
    sqlite3_stmt *row = DB_QUERY(db, "SELECT end_id, stacks FROM _stack_pages WHERE first_id = ?",
                                 DB_INT(first_id));
    if (!DB_FETCH(db, row, &end_id, &count))
        return first;
    end =
        first + sorted_count_through(ids + first, end - first, sizeof(*ids), (uint64_t)end_id - 1);
    if ((int64_t)(end - first) * ROW_COST_IN_PACKED < count)
        return first;

    row = DB_QUERY(db, "SELECT entries FROM _stack_pages WHERE first_id = ?", DB_INT(first_id));
    struct cursor packed = db_blob(db_step(db, row) ? row : NULL, 0);
    size_t room = MIN(ZSTD_getFrameContentSize(packed.at, packed.left), MAX_PAGE_BYTES);
    AUTO_FREE uint8_t *page = memory_resize(NULL, room, 1);
    size_t size = ZSTD_decompress(page, room, packed.at, packed.left);
    sqlite3_reset(row);

    AUTO_FREE struct wanted_word *wanted =
        NEW_ARRAY(struct wanted_word, STACK_GENERATION / WORD_BITS);
    for (size_t i = end; i-- > first;) {
        struct wanted_word *word = &wanted[(ids[i] - first_id) / WORD_BITS];
        *word = (struct wanted_word){word->bits | UINT64_C(1) << ids[i] % WORD_BITS, i};
    }
    if (ZSTD_isError(size) ||
        !visit_page(walk, cursor_over(page, size), (size_t)count, first_id, wanted))
        db_fail_damaged(db, "a page of stacks is cut short");
    return end;
}
