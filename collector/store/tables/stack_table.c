#include "collector/store/tables/stack_table.h"

#include "collector/store/sqlite/id_text.h"
#include "collector/store/sqlite/stack_page.h"
#include "collector/store/tables/id_set.h"
#include "shared/base/id_cache.h"

#define STACK_CACHE_BYTES (48 * MIB)  /* Holds two million entries. */
#define PREFIX_CACHE_BYTES (24 * MIB) /* Holds the prefixes of a whole generation, mostly. */

enum {
    WARM_STACKS = 1 << 18,
    PREFETCH_DISTANCE = 8,
    PREFETCHED_PREFIXES = 3,
    LARGE_BATCH_STACKS = 100,
    LINK_COUNTS = 16, /* More than STACK_MAX_LINKS. */
};

static const struct db_bulk_sql insert_stacks = {"INSERT OR FAIL INTO _stacks", "", 5};

/* A prefix is the outermost callers of a stack. This is the row in which one ends. */
struct prefix {
    int64_t slot;       /* The row's position within its generation. */
    int64_t links;      /* The length of that row's chain. */
    int64_t characters; /* How much of the row's callers belong to the prefix. 0 if unknown. */
};

struct stack_table {
    struct db *db;
    struct id_cache stacks;
    struct id_cache prefixes; /* Holds those of the newest generation. */
    int64_t last_id;
    /* The values of last_id at the latest flush and at the flush before it. If the latest
     * transaction is rolled back, the second is the newest stack on disk. */
    int64_t flushed_id, committed_id;

    /* Scratch arrays. `ids` and `keys` are indexed like the current batch's stacks. */
    ARRAY(int64_t) ids;
    ARRAY(struct map_key) keys, prefix_keys;
    id_list locations; /* Outermost first. */
    struct buffer callers;
    struct db_bulk new_stacks;
    /* For each of the batch's binaries, whether its frames may have a language. It is empty if that
     * is true of none. */
    ARRAY(bool) expects_language;
};

static struct map_key key_of(unsigned kind, const uint64_t *locations, size_t depth)
{
    struct map_key key = map_key_of_bytes(locations, depth * sizeof(*locations));
    key.high += kind;
    return key;
}

static void cache_stack(void *cache, const struct walked_stack *stack)
{
    struct map_key key = key_of(stack->kind, stack->locations, stack->depth);
    if (!id_cache_get(cache, key))
        id_cache_put(cache, key, (int64_t)stack->id);
}

static void uncache_stack(void *cache, const struct walked_stack *stack)
{
    id_cache_remove(cache, key_of(stack->kind, stack->locations, stack->depth), (int64_t)stack->id);
}

struct stack_table *stack_table_create(struct db *db)
{
    struct stack_table *table = NEW(struct stack_table);
    table->db = db;
    table->new_stacks.sql = &insert_stacks;
    id_cache_init(&table->stacks, STACK_CACHE_BYTES);
    id_cache_init(&table->prefixes, PREFIX_CACHE_BYTES);
    table->last_id = DB_RUN(db, "SELECT seq FROM sqlite_sequence WHERE name = '_stacks'");
    table->flushed_id = table->committed_id = table->last_id;
    return table;
}

void stack_table_warm(struct stack_table *table)
{
    struct db *db = table->db;
    AUTO_FREE id_list ids = {0};
    sqlite3_stmt *query = DB_QUERY(
        db,
        "SELECT id FROM _stacks WHERE id > (SELECT max(id) FROM _stacks) - ? AND leaf NOT NULL"
        " ORDER BY id",
        DB_INT(WARM_STACKS));
    while (db_step(db, query))
        ARRAY_PUSH(ids, db_uint(query, 0));
    stack_tree_walk(db, &ids, cache_stack, &table->stacks);
}

void stack_table_destroy(struct stack_table *table)
{
    if (!table)
        return;
    id_cache_deinit(&table->stacks);
    id_cache_deinit(&table->prefixes);
    ARRAY_FREE(table->ids);
    ARRAY_FREE(table->keys);
    ARRAY_FREE(table->prefix_keys);
    ARRAY_FREE(table->locations);
    ARRAY_FREE(table->expects_language);
    buffer_deinit(&table->callers);
    db_bulk_deinit(&table->new_stacks);
    free(table);
}

int64_t stack_table_last_id(const struct stack_table *table)
{
    return table->last_id;
}

/* Sets table->prefix_keys[n] to the key of the n outermost callers, for each n up to `count`. */
static void hash_prefixes(struct stack_table *table, unsigned kind, const uint64_t *callers,
                          size_t count)
{
    ARRAY_RESERVE(table->prefix_keys, count + 1);
    struct map_key *keys = table->prefix_keys.items;
    keys[0] = map_key_extend(MAP_KEY(0, 0), kind);
    for (size_t i = 0; i < count; i++)
        keys[i + 1] = map_key_extend(keys[i], callers[i]);
}

static struct prefix unpack_prefix(int64_t value)
{
    return (struct prefix){value % STACK_GENERATION, value / STACK_GENERATION % LINK_COUNTS,
                           value / STACK_GENERATION / LINK_COUNTS};
}

static void set_prefix(struct stack_table *table, size_t length, struct prefix prefix)
{
    id_cache_put(&table->prefixes, table->prefix_keys.items[length],
                 (prefix.characters * LINK_COUNTS + prefix.links) * STACK_GENERATION + prefix.slot);
}

static struct prefix get_prefix(struct stack_table *table, size_t length)
{
    return unpack_prefix(id_cache_get(&table->prefixes, table->prefix_keys.items[length]));
}

/* Chooses a shorter prefix to build on than full_length, whose chain is full, and returns its
 * length. The new row repeats the callers in between, and later stacks can build on it for as many
 * links as its chain has left. So this takes the prefix that repeats the fewest callers for the
 * square of those links, which keeps deep stacks within a few percent of their size without a
 * limit.
 */
static size_t shorten_chain(struct stack_table *table, size_t full_length, struct prefix *base)
{
    /* A row without a base repeats all callers. */
    const size_t most_gain = (size_t)(STACK_MAX_LINKS + 1) * (STACK_MAX_LINKS + 1);
    size_t best_repeated = full_length, best_gain = most_gain;
    for (size_t repeated = 1; repeated * best_gain < best_repeated * most_gain; repeated++) {
        if (repeated == full_length)
            break;
        struct prefix prefix = get_prefix(table, full_length - repeated);
        size_t links_left = (size_t)MAX(STACK_MAX_LINKS - prefix.links, 0);
        size_t gain = links_left * links_left;
        if (prefix.characters && repeated * best_gain < best_repeated * gain) {
            best_repeated = repeated;
            best_gain = gain;
            *base = prefix;
        }
    }
    /* The repeated prefixes will end in the new row. */
    for (size_t length = full_length; length > full_length - best_repeated; length--) {
        struct map_key key = table->prefix_keys.items[length];
        int64_t value = id_cache_get(&table->prefixes, key);
        if (value)
            id_cache_remove(&table->prefixes, key, value);
    }
    return full_length - best_repeated;
}

/* Finds the known prefix that a new row should build on, and returns its length. */
static size_t find_base(struct stack_table *table, size_t length, struct prefix *base)
{
    for (; length > 0; length--) {
        *base = get_prefix(table, length);
        if (base->characters)
            return base->links < STACK_MAX_LINKS ? length : shorten_chain(table, length, base);
    }
    return 0;
}

void stack_table_restore(struct stack_table *table, int64_t id, unsigned kind,
                         const uint64_t *locations, size_t depth)
{
    if (id / STACK_GENERATION != table->last_id / STACK_GENERATION)
        id_cache_clear(&table->prefixes);
    table->last_id = id;
    hash_prefixes(table, kind & ~STACK_MAY_HAVE_LANGUAGE, locations, depth - 1);
    for (size_t length = depth - 1; length > 0 && length + PREFETCHED_PREFIXES >= depth; length--)
        id_cache_prefetch(&table->prefixes, table->prefix_keys.items[length]);
    struct prefix base = {0};
    size_t shared = find_base(table, depth - 1, &base);
    struct prefix own = {id % STACK_GENERATION, shared ? base.links + 1 : 0};

    /* The text starts with the innermost caller, and prefixes are counted from its end. */
    struct buffer *text = &table->callers;
    text->size = 0;
    for (size_t i = depth - 1; i > shared; i--) {
        buffer_append_byte(text, ',');
        buffer_append_decimal(text, locations[i - 1]);
    }
    for (size_t length = shared; own.characters < (int64_t)text->size;)
        if (text->data[text->size - (size_t)++own.characters] == ',')
            set_prefix(table, ++length, own);

    int64_t link = shared ? base.characters * STACK_GENERATION + own.slot - base.slot : 0;
    db_bulk_add(table->db, &table->new_stacks,
                (struct db_value[]){DB_INT(id), DB_INT_OR_NULL(link), DB_INT(kind),
                                    DB_INT(locations[depth - 1]),
                                    db_bulk_text(table->db, &table->new_stacks, text)});
}

/* Puts the stack's location ids in table->locations, and returns them. */
static const uint64_t *locations_of(struct stack_table *table, const struct sample_batch *batch,
                                    const struct stack *stack, const int64_t *location_ids)
{
    const uint32_t *leaf_first = &batch->stack_locations.items[stack->first];
    ARRAY_RESERVE(table->locations, stack->depth);
    for (size_t i = 0; i < stack->depth; i++)
        table->locations.items[i] = (uint64_t)location_ids[leaf_first[stack->depth - 1 - i]];
    return table->locations.items;
}

/* Fills table->expects_language. JIT code may get a language from its name, now or later. */
static void find_languages(struct stack_table *table, const struct sample_batch *batch)
{
    bool has_any = false;
    ARRAY_RESERVE(table->expects_language, batch->binaries.count);
    for (size_t i = 0; i < batch->binaries.count; i++) {
        const struct binary_ref *binary = &batch->binaries.items[i];
        table->expects_language.items[i] =
            code_kind_has(binary->kind, CODE_IS_JIT | CODE_IS_RUNTIME);
        has_any |= table->expects_language.items[i];
    }
    table->expects_language.count = has_any ? batch->binaries.count : 0;
}

static bool may_have_language(const struct stack_table *table, const struct sample_batch *batch,
                              const struct stack *stack)
{
    const uint32_t *indexes = &batch->stack_locations.items[stack->first];
    for (size_t i = 0; table->expects_language.count > 0 && i < stack->depth; i++)
        if (table->expects_language.items[batch->locations.items[indexes[i]].binary])
            return true;
    return false;
}

/* Stores the batch's stack with this index, and returns its new id. */
static int64_t add_stack(struct stack_table *table, const struct sample_batch *batch, size_t index,
                         const int64_t *location_ids)
{
    const struct stack *stack = &batch->stacks.items[index];
    unsigned kind = STACK_KIND(stack->method, stack->ending);
    if (may_have_language(table, batch, stack))
        kind |= STACK_MAY_HAVE_LANGUAGE;
    stack_table_restore(table, table->last_id + 1, kind,
                        locations_of(table, batch, stack, location_ids), stack->depth);
    id_cache_put(&table->stacks, table->keys.items[index], table->last_id);
    return table->last_id;
}

const int64_t *stack_table_intern(struct stack_table *table, const struct sample_batch *batch,
                                  const int64_t *location_ids)
{
    size_t count = batch->stacks.count;
    const struct stack *stacks = batch->stacks.items;
    ARRAY_RESERVE(table->keys, count);
    ARRAY_RESERVE(table->ids, count);
    struct map_key *keys = table->keys.items;
    for (size_t i = 0; i < count; i++)
        keys[i] = key_of(STACK_KIND(stacks[i].method, stacks[i].ending),
                         locations_of(table, batch, &stacks[i], location_ids), stacks[i].depth);
    AUTO_FREE uint32_t *sample_counts = NEW_ARRAY(uint32_t, count);
    ARRAY_EACH (sample, batch->samples)
        sample_counts[sample->stack]++;
    find_languages(table, batch);

    /* In a large batch, the new stacks with one sample get their ids last. Those are then
     * consecutive, which their chunks store for nothing. */
    int64_t *ids = table->ids.items;
    for (size_t i = 0; i < count; i++) {
        if (i + PREFETCH_DISTANCE < count)
            id_cache_prefetch(&table->stacks, keys[i + PREFETCH_DISTANCE]);
        ids[i] = id_cache_get(&table->stacks, keys[i]);
        if (!ids[i] && (sample_counts[i] > 1 || count < LARGE_BATCH_STACKS))
            ids[i] = add_stack(table, batch, i, location_ids);
    }
    for (size_t i = 0; i < count; i++)
        ids[i] = ids[i] ?: id_cache_get(&table->stacks, keys[i]) ?: add_stack(table, batch, i, location_ids);
    return table->ids.items;
}

/* Returns the id up to which the stacks should be in pages. */
static int64_t packed_end(const struct stack_table *table)
{
    return table->last_id + 1 - (table->last_id + 1) % STACK_PAGE_STEP;
}

void stack_table_pack_newest(struct stack_table *table)
{
    int64_t first_id = table->last_id - table->last_id % STACK_GENERATION;
    int64_t end_id =
        DB_RUN(table->db, "SELECT end_id FROM _stack_pages WHERE first_id = ?", DB_INT(first_id));
    if (packed_end(table) > 0 && table->last_id - MAX(end_id, first_id) >= STACK_PAGE_STEP / 8)
        stack_page_update(table->db, first_id, table->last_id + 1);
}

/* Updates the pages of the generations that have grown since the last flush. That reads old rows,
 * so in a damaged database it would fail every batch. Readers can do without the pages. */
static void update_pages(struct stack_table *table)
{
    if (DB_RUN(table->db, "SELECT is_summary_broken FROM _store"))
        return;
    for (int64_t id = table->flushed_id + 1; id;) {
        int64_t first_id = id - id % STACK_GENERATION;
        stack_page_update(table->db, first_id, packed_end(table));
        id = DB_RUN(table->db, "SELECT min(id) FROM _stacks WHERE id >= ?",
                    DB_INT(first_id + STACK_GENERATION));
    }
}

void stack_table_flush(struct stack_table *table)
{
    db_bulk_flush(table->db, &table->new_stacks);
    if ((table->flushed_id + 1) / STACK_PAGE_STEP != (table->last_id + 1) / STACK_PAGE_STEP)
        update_pages(table);
    table->committed_id = table->flushed_id;
    table->flushed_id = table->last_id;
}

static bool is_uncommitted(const void *context, int64_t id)
{
    const struct stack_table *table = context;
    return id > table->committed_id;
}

void stack_table_forget(struct stack_table *table)
{
    if (table->last_id == table->committed_id)
        return;
    /* Only the rolled-back stacks leave the cache. Clearing it would store all others a second
     * time. */
    id_cache_forget(&table->stacks, is_uncommitted, table);
    id_cache_clear(&table->prefixes);
    table->last_id = table->flushed_id = table->committed_id;
}

void stack_table_delete(struct stack_table *table, const id_list *ids)
{
    struct db *db = table->db;
    stack_tree_walk(db, ids, uncache_stack, &table->stacks);
    ARRAY_EACH (id, *ids) {
        DB_RUN(db, "DELETE FROM _stacks WHERE id = ? AND callers = ''", DB_INT(*id));
        if (!db_changed(db))
            DB_RUN(db, "UPDATE _stacks SET leaf = NULL WHERE id = ?", DB_INT(*id));
    }
}

static bool is_cut_off(const void *context, int64_t value)
{
    const uint32_t *needed = context;
    struct prefix prefix = unpack_prefix(value);
    return prefix.characters > needed[prefix.slot];
}

int64_t stack_table_clean_generation(struct stack_table *table, int64_t first_id,
                                     struct map *used_locations)
{
    struct db *db = table->db;
    /* For each row, how many characters of its callers it or the rows after it use. */
    AUTO_FREE uint32_t *needed = NEW_ARRAY(uint32_t, STACK_GENERATION);
    AUTO_FREE id_list to_shorten = {0};
    int64_t last_id = 0;
    sqlite3_stmt *row = DB_QUERY(
        db, "SELECT id, link, leaf, callers FROM _stacks WHERE id >= ? AND id < ? ORDER BY id DESC",
        DB_INT(first_id), DB_INT(first_id + STACK_GENERATION));
    while (db_step(db, row)) {
        int64_t slot = db_int(row, 0) - first_id, link = db_int(row, 1);
        last_id = MAX(last_id, first_id + slot);
        uint64_t leaf = db_uint(row, 2);
        const char *callers = db_text(row, 3);
        size_t length = strlen(callers);
        if (leaf)
            needed[slot] = (uint32_t)length;
        if (!leaf && (needed[slot] < length || !needed[slot])) {
            ARRAY_PUSH(to_shorten, (uint64_t)slot);
            callers += length - needed[slot];
        }
        if (!leaf && !needed[slot])
            continue;
        id_set_add(used_locations, leaf);
        for (uint64_t id; id_text_next(&callers, &id);)
            id_set_add(used_locations, id);
        int64_t base = slot - link % STACK_GENERATION;
        if (link > 0 && base >= 0)
            needed[base] = MAX(needed[base], (uint32_t)(link / STACK_GENERATION));
    }

    ARRAY_EACH (slot, to_shorten) {
        struct db_value id = DB_INT(first_id + (int64_t)*slot);
        if (needed[*slot])
            DB_RUN(db, "UPDATE _stacks SET callers = substr(callers, -?) WHERE id = ?",
                   DB_INT(needed[*slot]), id);
        else
            DB_RUN(db, "DELETE FROM _stacks WHERE id = ?", id);
    }
    if (to_shorten.count > 0 && table->last_id < first_id + STACK_GENERATION)
        id_cache_forget(&table->prefixes, is_cut_off, needed);
    stack_page_update(db, first_id, packed_end(table));
    return last_id;
}
