#include "collector/store/summary/hot_tables.h"

#include "shared/base/sort.h"

enum {
    /* Among 100 million named stacks, a few pairs have the same hash. Only the sums of those in
     * _hot_stacks are shown, and the chance that one of them is in such a pair is below 0.1%. */
    HASH_BITS = 48,
    /* _hot_stacks holds one row for this many stacks of the store, within these limits. */
    STACKS_PER_HOT_ROW = 250,
    LEAST_CAPACITY = 128,
    MOST_CAPACITY = 2000,
};

#define CLAMPED_ADD(column) column " = max(CAST(" column " + excluded." column " AS INTEGER), 0)"

/* SQLite turns a sum that overflows into a float, and the cast clamps that float. */
#define TOTAL "(total_weight + excluded.total_weight + excess_weight)"

static const struct db_bulk_sql upsert_functions = {
    "INSERT INTO _hot_functions",
    /* clang-format off */
    "ON CONFLICT DO UPDATE SET " CLAMPED_ADD("self_weight") ", " CLAMPED_ADD("self_count") ", "
    CLAMPED_ADD("total_count") ", total_weight = max(CAST(" TOTAL " AS INTEGER), 0),"
    " excess_weight = max(" TOTAL " - 0x7fffffffffffffff, 0)",
    /* clang-format on */
    7};

void hot_changes_add(struct hot_changes *changes, const struct named_stack *stack,
                     enum name_version version, struct packed_entry change)
{
    uint64_t hash = hash_word(named_stack_hash(stack) + (uint64_t)changes->event_id);
    ARRAY_PUSH(changes->stacks,
               (struct named_change){
                   {hash >> (64 - HASH_BITS), change.count, change.weight}, change.key, version});
    if (!change.count && !change.weight)
        return;

    while (changes->functions.count < changes->names->functions.count)
        ARRAY_PUSH(changes->functions, (struct function_change){0});
    struct function_change *functions = changes->functions.items;
    ARRAY_EACH (number, stack->frames) {
        struct function_change *function = &functions[*number];
        if (function->last_stack == changes->stacks.count)
            continue;
        function->last_stack = changes->stacks.count;
        function->total_count = db_signed_add(function->total_count, change.count);
        function->total_weight = db_signed_add(function->total_weight, change.weight);
    }
    struct function_change *leaf = &functions[stack->frames.items[stack->frames.count - 1]];
    leaf->self_count = db_signed_add(leaf->self_count, change.count);
    leaf->self_weight = db_signed_add(leaf->self_weight, change.weight);
}

static void write_functions(struct db *db, const struct hot_changes *changes)
{
    /* In the order of the table's key, SQLite visits each page once. */
    AUTO_FREE ARRAY(struct {
        uint64_t name_id;
        const struct function_change *change;
    }) order = {0};
    ARRAY_EACH (change, changes->functions) {
        if (!change->self_weight && !change->total_weight && !change->self_count &&
            !change->total_count)
            continue;
        int64_t id = changes->names->functions.items[change - changes->functions.items].name_id;
        ARRAY_PUSH(order, (__typeof__(*order.items)){(uint64_t)id, change});
    }
    RADIX_SORT(order, name_id);

    struct db_value event = DB_INT(changes->event_id);
    struct db_bulk bulk = {.sql = &upsert_functions};
    ARRAY_EACH (item, order)
        db_bulk_add(db, &bulk,
                    (struct db_value[]){
                        event, DB_INT(item->name_id), DB_INT(item->change->self_weight),
                        DB_INT(item->change->total_weight), DB_INT(item->change->self_count),
                        DB_INT(item->change->total_count), DB_INT(0)});
    db_bulk_flush(db, &bulk);
    ARRAY_EACH (item, order)
        if (item->change->total_count <= 0)
            DB_RUN(db,
                   "DELETE FROM _hot_functions WHERE (event_id, name_id) = (?, ?)"
                   " AND total_count <= 0",
                   event, DB_INT(item->name_id));
}

/* Merges the entries of changes->stacks that have the same names. Returns a copy of their sums, in
 * the same order, which the caller frees. */
static packed_entries merge_stacks(struct hot_changes *changes)
{
    RADIX_SORT(changes->stacks, sums.key);
    packed_entries sums = {0};
    ARRAY_EACH (change, changes->stacks) {
        struct packed_entry *sum = sums.count ? &sums.items[sums.count - 1] : NULL;
        if (sum && sum->key == change->sums.key) {
            sum->count = db_signed_add(sum->count, change->sums.count);
            sum->weight = db_signed_add(sum->weight, change->sums.weight);
        } else {
            ARRAY_PUSH(sums, change->sums);
            changes->stacks.items[sums.count - 1] = *change;
        }
        changes->stacks.items[sums.count - 1].sums = sums.items[sums.count - 1];
    }
    changes->stacks.count = sums.count;
    return sums;
}

static int compare_sums(struct packed_entry a, struct packed_entry b)
{
    return a.weight != b.weight ? COMPARE(a.weight, b.weight) : COMPARE(a.count, b.count);
}

static void insert_stack(struct hot_changes *changes, const struct named_change *change)
{
    struct function_table *functions = changes->names->table;
    AUTO_FREE id_list locations = {0};
    unsigned kind;
    if (!stack_tree_read(functions->db, (int64_t)change->stack_id, &locations, &kind))
        return;
    id_list_reverse(&locations);
    struct walked_stack stack = {.locations = locations.items, .depth = locations.count};
    stack_names_advance(changes->names, &stack);
    const struct named_stack *named = stack_names_get(changes->names, &stack, change->version);

    SCOPED_BUFFER text = {0};
    ARRAY_EACH (number, named->frames) {
        int64_t name_id = changes->names->functions.items[*number].name_id;
        function_table_keep(functions, name_id);
        buffer_append_byte(&text, text.size ? ',' : '[');
        buffer_append_decimal(&text, (uint64_t)name_id);
    }
    buffer_append_byte(&text, ']');
    DB_RUN(functions->db, "INSERT INTO _hot_stacks VALUES (?, ?, ?, ?, ?)",
           DB_INT(change->sums.key), DB_INT(changes->event_id), DB_INT(change->sums.weight),
           DB_INT(change->sums.count), DB_TEXT(buffer_string(&text)));
}

/* Updates the sums of the named stacks, and the rows of those that are in _hot_stacks. Leaves in
 * changes->stacks the others that have reached the floor, lightest first, and returns how many. */
static size_t update_stacks(struct db *db, struct hot_changes *changes, struct packed_entry floor)
{
    AUTO_FREE packed_entries sums = merge_stacks(changes);
    packed_map_add(db, packed_map_of(MAP_NAMED_SUMS, changes->event_id), sums.items, sums.count);
    size_t rising = 0;
    for (size_t i = 0; i < sums.count; i++) {
        struct named_change change = changes->stacks.items[i];
        struct packed_entry after = sums.items[i];
        struct packed_entry before = {.count = db_signed_add(after.count, -change.sums.count),
                                      .weight = db_signed_add(after.weight, -change.sums.weight)};
        bool may_be_in =
            before.count > 0 && (compare_sums(before, floor) >= 0 || after.weight == INT64_MAX);
        bool belongs = after.count > 0 && compare_sums(after, floor) >= 0;
        if (may_be_in && belongs)
            DB_RUN(db, "UPDATE _hot_stacks SET weight = ?, count = ? WHERE id = ?",
                   DB_INT(after.weight), DB_INT(after.count), DB_INT(after.key));
        else if (may_be_in)
            DB_RUN(db, "DELETE FROM _hot_stacks WHERE id = ?", DB_INT(after.key));
        change.sums = after;
        if (belongs && !(may_be_in && db_changed(db)))
            changes->stacks.items[rising++] = change;
    }
    changes->stacks.count = rising;
    RADIX_SORT(changes->stacks, sums.count);
    RADIX_SORT(changes->stacks, sums.weight);
    return rising;
}

static void write_stacks(struct db *db, struct hot_changes *changes)
{
    struct db_value event = DB_INT(changes->event_id);
    int64_t stacks = DB_RUN(db, "SELECT max(id) FROM _stacks");
    int64_t capacity = MIN(MAX(stacks / STACKS_PER_HOT_ROW, LEAST_CAPACITY), MOST_CAPACITY);
    struct packed_entry floor = {0};
    DB_FETCH(db, DB_QUERY(db, "SELECT floor_weight, floor_count FROM _events WHERE id = ?", event),
             &floor.weight, &floor.count);
    size_t left = update_stacks(db, changes, floor);

    /* Each newcomer, heaviest first, takes a free row or that of a lighter stack. */
    int64_t rows = DB_RUN(db, "SELECT count(*) FROM _hot_stacks WHERE event_id = ?", event);
    for (; left > 0 && !db->failed; left--) {
        const struct named_change *change = &changes->stacks.items[left - 1];
        int64_t lightest_id = 0;
        struct packed_entry lightest = {0};
        if (rows >= capacity) {
            sqlite3_stmt *row = DB_QUERY(db,
                                         "SELECT id, weight, count FROM _hot_stacks"
                                         " WHERE event_id = ? ORDER BY weight, count LIMIT 1",
                                         event);
            DB_FETCH(db, row, &lightest_id, &lightest.weight, &lightest.count);
            if (compare_sums(change->sums, lightest) <= 0) {
                floor = compare_sums(change->sums, floor) > 0 ? change->sums : floor;
                break;
            }
            floor = lightest;
            DB_RUN(db, "DELETE FROM _hot_stacks WHERE id = ?", DB_INT(lightest_id));
            rows--;
        }
        insert_stack(changes, change);
        rows++;
    }
    DB_RUN(db, "UPDATE _events SET floor_weight = ?, floor_count = ? WHERE id = ?",
           DB_INT(floor.weight), DB_INT(floor.count), event);
}

void hot_changes_write(struct hot_changes *changes)
{
    struct db *db = changes->names->table->db;
    if (changes->stacks.count > 0) {
        write_functions(db, changes);
        write_stacks(db, changes);
    }
    ARRAY_FREE(changes->stacks);
    ARRAY_FREE(changes->functions);
}
