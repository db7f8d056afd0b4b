/* Compares packed maps, chunks of samples and the tree of stacks with plain arrays, on random
 * input. */
#include <math.h>

#include "collector/store/tables/id_set.h"
#include "tests/unit/collector/store_harness.h"

/* Returns a number of at most `bits` bits, in which each length is equally likely. */
static uint64_t random_bits(struct fixture *f, unsigned bits)
{
    uint64_t shift = 64 - bits + random_below(f, bits);
    return random_below(f, UINT64_MAX) >> shift;
}

static void assert_map_has(struct harness *b, int64_t map, const packed_entries *model,
                           uint64_t first_key, uint64_t last_key)
{
    AUTO_FREE packed_entries found = {0};
    packed_map_read(&b->db, map, first_key, last_key, &found);
    size_t count = 0;
    ARRAY_EACH (entry, *model) {
        if (entry->count == 0 || entry->key < first_key || entry->key > last_key)
            continue;
        assert_true(count < found.count);
        assert_memory_equal(&found.items[count++], entry, sizeof(*entry));
    }
    assert_int_equal(found.count, count);
}

/* Gives some entries of a random range new sums, or deletes them. */
static void change_map(struct harness *b, int64_t map, packed_entries *model)
{
    struct fixture *f = b->f;
    size_t first = random_below(f, 4) ? random_below(f, model->count) : 0;
    size_t length = random_bits(f, 13) + 1, end = MIN(first + length, model->count);
    size_t stride = random_below(f, 2) ? 1 : 1 + random_below(f, 40);
    bool deletes = random_below(f, 3) == 0;
    AUTO_FREE packed_entries changes = {0};
    for (size_t i = first; i < end; i += stride) {
        struct packed_entry *entry = &model->items[i], before = *entry;
        bool is_usual = random_below(f, 4);
        entry->count = deletes ? 0 : (int64_t)random_bits(f, is_usual ? 6 : 61);
        entry->weight = is_usual || !entry->count ? entry->count * 7 : (int64_t)random_bits(f, 63);
        ARRAY_PUSH(changes, (struct packed_entry){entry->key, entry->count - before.count,
                                                  entry->weight - before.weight});
    }
    packed_map_add(&b->db, map, changes.items, changes.count);
    for (size_t i = 0; i < changes.count; i++)
        assert_memory_equal(&changes.items[i], &model->items[first + i * stride],
                            sizeof(*changes.items));
}

static void a_packed_map_agrees_with_an_array(void **state)
{
    static const uint64_t edges[] = {0, 1, INT64_MAX, INT64_MAX + UINT64_C(1), UINT64_MAX};
    struct harness *b = *state;
    struct fixture *f = b->f;
    packed_entries models[2] = {0};
    for (size_t map = 0; map < COUNT_OF(models); map++) {
        for (size_t i = 0; i < COUNT_OF(edges); i++)
            ARRAY_PUSH(models[map], (struct packed_entry){edges[i]});
        while (models[map].count < 3000)
            for (uint64_t key = random_bits(f, 64), left = random_bits(f, 7) + 1; left > 0; left--)
                ARRAY_PUSH(models[map], (struct packed_entry){key++});
        packed_entries_merge(&models[map]);
    }

    DB_RUN(&b->db, "BEGIN");
    for (int round = 0; round < 1000; round++) {
        int64_t map = round % 2;
        packed_entries *model = &models[map];
        change_map(b, map, model);
        assert_map_has(b, map, model, 0, UINT64_MAX);
        const struct packed_entry *one = &model->items[random_below(f, model->count)];
        uint64_t other_key = model->items[random_below(f, model->count)].key;
        assert_map_has(b, map, model, one->key + random_below(f, 2), other_key);
        assert_int_equal(packed_map_get(&b->db, map, one->key), one->count);
    }
    assert_true(DB_RUN(&b->db, "SELECT count(*) FROM _maps") > 10);
    assert_in_range(DB_RUN(&b->db, "SELECT max(length(entries)) FROM _maps"), 1, KIB);

    for (size_t map = 0; map < COUNT_OF(models); map++) {
        ARRAY_EACH (entry, models[map]) {
            assert_int_equal(packed_map_get(&b->db, (int64_t)map, entry->key), entry->count);
            *entry = (struct packed_entry){entry->key, -entry->count, -entry->weight};
        }
        packed_map_add(&b->db, (int64_t)map, models[map].items, models[map].count);
        ARRAY_FREE(models[map]);
    }
    commit(b);
    assert_rows(f, "SELECT count(*) FROM _maps", "0\n");
}

static void a_packed_map_joins_pages_that_have_lost_most_entries(void **state)
{
    struct harness *b = *state;
    AUTO_FREE packed_entries all = {0}, most = {0};
    for (uint64_t key = 0; key < 100000; key++) {
        ARRAY_PUSH(all, (struct packed_entry){key, 1, 7});
        if (key % 100)
            ARRAY_PUSH(most, (struct packed_entry){key, -1, -7});
    }
    DB_RUN(&b->db, "BEGIN");
    packed_map_add(&b->db, 0, all.items, all.count);
    /* Few at a time, or the whole map would be written anew. */
    for (size_t done = 0; done < most.count; done += 99)
        packed_map_add(&b->db, 0, most.items + done, 99);
    commit(b);
    assert_rows(b->f, "SELECT count(*) < 8 FROM _maps", "1\n");
    for (uint64_t key = 0; key < 100000; key += 50)
        assert_int_equal(packed_map_get(&b->db, 0, key), key % 100 == 0);
}

/* Stores the block in place of all others, and checks block_read and the view `samples`. Series n
 * must have the pid n. The block is used up. */
static void assert_block_survives(struct harness *b, struct block *block)
{
    block->key = (struct block_key){1, 1, 1};
    block_merge_rows(block);
    SCOPED(block) expected = {0};
    SCOPED(block) found = {0};
    block_add(&expected, block, 0);
    DB_RUN(&b->db, "DELETE FROM _blocks");
    block_table_insert(&b->writer.blocks, block);
    assert_true(block_table_find(&b->writer.blocks, block->key, &found));
    assert_int_equal(found.rows.count, expected.rows.count);
    block_merge_rows(&found);
    block_deinit(block);

    sqlite3_stmt *view = DB_QUERY(&b->db, "SELECT stack_id, pid, count, weight, thinned"
                                          " FROM samples ORDER BY pid, stack_id");
    double variance = 0, found_variance = 0;
    for (size_t i = 0; i < expected.rows.count; i++) {
        const struct thinning_row *row = &expected.rows.items[i], *read = &found.rows.items[i];
        assert_memory_equal(read, row, offsetof(struct thinning_row, variance));
        assert_int_equal(read->is_thinned, row->is_thinned);
        assert_true(read->variance >= row->variance / 4 && read->variance <= row->variance * 4);
        variance += row->variance;
        found_variance += read->variance;

        assert_true(db_step(&b->db, view));
        assert_int_equal(db_uint(view, 0), row->stack_id);
        assert_int_equal(db_uint(view, 1), row->series_id);
        assert_int_equal(db_uint(view, 2), row->count);
        assert_int_equal(db_uint(view, 3), row->weight);
        assert_int_equal(db_int(view, 4), row->is_thinned);
    }
    assert_false(db_step(&b->db, view));
    assert_true(fabs(found_variance - variance) <= variance * 1e-9);
}

static void add_series(struct harness *b, uint32_t count)
{
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 1);
    for (uint32_t pid = 1; pid <= count; pid++) {
        b->f->batch.processes.items[0].pid = pid;
        store_at(b, START_TIME);
    }
}

static void runs_of_consecutive_stacks_survive_at_every_length(void **state)
{
    struct harness *b = *state;
    add_series(b, 1);
    DB_RUN(&b->db, "BEGIN");
    for (uint64_t length = 0; length <= 2 * MAX_CHUNK_ROWS + 1; length++) {
        struct block block = {0};
        for (uint64_t i = 0; i < length; i++)
            ARRAY_PUSH(block.rows, (struct thinning_row){500 + i, 1, 1, 7});
        assert_block_survives(b, &block);
    }
    commit(b);
    assert_rows(b->f, "SELECT count(entries) FROM _chunks", "0\n");
}

static void add_random_rows(struct fixture *f, struct block *block, uint64_t series_id)
{
    static const unsigned sizes[] = {1, 1, 3, 12, 33, 50};
    unsigned gap_bits = sizes[random_below(f, COUNT_OF(sizes))];
    unsigned count_bits = sizes[random_below(f, COUNT_OF(sizes))];
    uint64_t unit = random_bits(f, 62 - count_bits), stack_id = random_bits(f, 40);
    uint64_t odd_weights = random_below(f, 2) ? 0 : random_bits(f, 7); /* Of 128. */
    for (uint64_t left = random_bits(f, 8); left > 0; left--) {
        stack_id += random_bits(f, gap_bits) ?: 1;
        struct thinning_row row = {stack_id, series_id, random_bits(f, count_bits) ?: 1};
        row.weight = row.count * unit;
        if (random_below(f, 128) < odd_weights)
            row.weight = random_below(f, 8) ? random_bits(f, 63) : INT64_MAX;
        row.is_thinned = block->thinned_by > 1 && random_below(f, 3);
        if (row.is_thinned)
            row.variance = (double)row.weight * (double)random_bits(f, 12) / 8;
        ARRAY_PUSH(block->rows, row);
    }
}

static void random_blocks_survive(void **state)
{
    struct harness *b = *state;
    add_series(b, 3);
    DB_RUN(&b->db, "BEGIN");
    for (int round = 0; round < 1000; round++) {
        struct block block = {.thinned_by = round % 3 ? 0 : 10};
        for (uint64_t series_id = 1; series_id <= 3; series_id++)
            add_random_rows(b->f, &block, series_id);
        assert_block_survives(b, &block);
    }
    commit(b);
}

enum {
    LOCATIONS = 1200 /* Their ids have one to four digits. */
};

struct stack_model {
    struct harness *b;
    ARRAY(struct model_stack {
        uint64_t id;
        unsigned kind;
        id_list locations; /* Outermost first. */
    })
    stacks;
    /* The state of a walk. */
    ARRAY(const struct model_stack *) wanted;
    const struct model_stack *previous;
};

/* Adds a stack that mostly starts like an earlier one, and often extends the latest. */
static void add_random_stack(struct stack_model *model)
{
    struct fixture *f = model->b->f;
    struct stack_table *table = model->b->writer.stacks;
    struct model_stack stack = {(uint64_t)stack_table_last_id(table) + 1,
                                STACK_KIND(WIRE_METHOD_FP, (unsigned)random_below(f, 3))};
    size_t count = model->stacks.count;
    if (count > 0 && random_below(f, 50)) {
        bool extends = random_below(f, 8);
        const struct model_stack *base =
            &model->stacks.items[extends ? count - 1 : random_below(f, count)];
        size_t depth = base->locations.count;
        size_t shared = extends && depth < 200 ? depth : random_below(f, MIN(depth, 200) + 1);
        stack.kind = random_below(f, 30) ? base->kind : stack.kind;
        for (size_t i = 0; i < shared; i++)
            ARRAY_PUSH(stack.locations, base->locations.items[i]);
    }
    size_t depth = stack.locations.count + random_below(f, 4);
    depth = random_below(f, 400) ? MAX(depth, 1) : WIRE_MAX_CHAIN;
    while (stack.locations.count < depth)
        ARRAY_PUSH(stack.locations, 1 + random_bits(f, 14) % LOCATIONS);

    /* Some ids skip ahead, or to just before the next generation. */
    uint64_t jump = random_below(f, 500), margin = random_below(f, 20);
    if (jump == 0)
        stack.id = MAX(stack.id, (stack.id | (STACK_GENERATION - 1)) - margin);
    stack.id += jump < 20 ? jump : 0;
    stack_table_restore(table, (int64_t)stack.id, stack.kind, stack.locations.items, depth);
    ARRAY_PUSH(model->stacks, stack);
}

static void delete_random_stacks(struct stack_model *model)
{
    AUTO_FREE id_list ids = {0};
    uint64_t percent = random_below(model->b->f, 100);
    size_t kept = 0;
    ARRAY_EACH (stack, model->stacks) {
        if (random_below(model->b->f, 100) >= percent) {
            model->stacks.items[kept++] = *stack;
            continue;
        }
        ARRAY_PUSH(ids, stack->id);
        ARRAY_FREE(stack->locations);
    }
    model->stacks.count = kept;
    stack_table_delete(model->b->writer.stacks, &ids);
}

/* Cleans all generations, which must leave exactly the locations of the remaining stacks. */
static void clean_generations(struct stack_model *model)
{
    struct stack_table *table = model->b->writer.stacks;
    SCOPED(map) used = {0};
    SCOPED(map) expected = {0};
    for (int64_t id = 0; id <= stack_table_last_id(table); id += STACK_GENERATION)
        stack_table_clean_generation(table, id, &used);
    ARRAY_EACH (stack, model->stacks)
        ARRAY_EACH (id, stack->locations)
            id_set_add(&expected, *id);
    for (uint64_t id = 1; id <= LOCATIONS; id++)
        assert_int_equal(id_set_has(&used, id), id_set_has(&expected, id));
}

static void check_walked_stack(void *context, const struct walked_stack *found)
{
    struct stack_model *model = context;
    const struct model_stack *stack = TAKE(model->wanted.items[found->index]);
    assert_non_null(stack);
    assert_int_equal(found->kind, stack->kind);
    assert_int_equal(found->depth, stack->locations.count);
    assert_memory_equal(found->locations, stack->locations.items, found->depth * sizeof(uint64_t));
    assert_true(found->shared <= (model->previous ? model->previous->locations.count : 0));
    if (found->shared > 0)
        assert_memory_equal(found->locations, model->previous->locations.items,
                            found->shared * sizeof(uint64_t));
    model->previous = stack;
}

/* Walks over about one stack in `sparseness`. */
static void check_walk(struct stack_model *model, uint64_t sparseness)
{
    AUTO_FREE id_list ids = {0};
    model->wanted.count = 0;
    model->previous = NULL;
    ARRAY_EACH (stack, model->stacks) {
        if (random_below(model->b->f, sparseness) > 0)
            continue;
        ARRAY_PUSH(ids, stack->id);
        ARRAY_PUSH(model->wanted, stack);
    }
    stack_tree_walk(&model->b->db, &ids, check_walked_stack, model);
    ARRAY_EACH (stack, model->wanted)
        assert_null(*stack);
}

static void check_stacks(struct stack_model *model)
{
    struct db *db = &model->b->db;
    check_walk(model, 1);
    check_walk(model, 20);
    assert_int_equal(DB_RUN(db, "SELECT count(*) FROM stacks"), model->stacks.count);
    AUTO_FREE id_list found = {0};
    ARRAY_EACH (stack, model->stacks) {
        unsigned kind = 0;
        size_t depth = stack->locations.count;
        assert_true(stack_tree_read(db, (int64_t)stack->id, &found, &kind));
        id_list_reverse(&found);
        assert_int_equal(kind, stack->kind);
        assert_int_equal(found.count, depth);
        assert_memory_equal(found.items, stack->locations.items, depth * sizeof(uint64_t));
        if (random_below(model->b->f, 20) > 0)
            continue;

        SCOPED_BUFFER folded = {0};
        ARRAY_EACH (id, stack->locations)
            buffer_printf(&folded, "%sapp+0x%jx", folded.size ? ";" : "", (uintmax_t)*id);
        assert_true(DB_RUN(db, "SELECT depth = ? AND folded = ? FROM stacks WHERE stack_id = ?",
                           DB_INT(depth), DB_TEXT(buffer_string(&folded)), DB_INT(stack->id)));
        sqlite3_stmt *frame = DB_QUERY(
            db, "SELECT depth, address FROM stack_frames WHERE stack_id = ?", DB_INT(stack->id));
        size_t frames = 0;
        for (; db_step(db, frame); frames++)
            assert_int_equal(db_uint(frame, 1), found.items[depth - 1 - db_uint(frame, 0)]);
        assert_int_equal(frames, depth);
    }
}

static void random_stacks_survive_deleting_and_cleaning(void **state)
{
    struct harness *b = *state;
    /* Each location's address is its id. */
    for (uint64_t id = 1; id <= LOCATIONS; id++)
        ARRAY_PUSH(b->f->batch.locations, (struct location){id});
    store_at(b, START_TIME);

    struct stack_model model = {b};
    for (int round = 0; round < 16; round++) {
        DB_RUN(&b->db, "BEGIN");
        for (int i = 0; i < 300; i++)
            add_random_stack(&model);
        stack_table_flush(b->writer.stacks);
        check_stacks(&model);
        delete_random_stacks(&model);
        if (round % 3)
            clean_generations(&model);
        check_stacks(&model);
        commit(b);
        if (round % 7 == 6)
            restart_writer(b);
    }
    assert_true(stack_table_last_id(b->writer.stacks) > STACK_GENERATION);

    DB_RUN(&b->db, "BEGIN");
    while (model.stacks.count > 0)
        delete_random_stacks(&model);
    clean_generations(&model);
    commit(b);
    assert_rows(b->f, "SELECT count(*) FROM _stacks", "0\n");
    ARRAY_FREE(model.stacks);
    ARRAY_FREE(model.wanted);
}

static void new_stacks_share_the_callers_that_cleaning_has_left(void **state)
{
    struct harness *b = *state;
    struct stack_table *table = b->writer.stacks;
    unsigned kind = STACK_KIND(WIRE_METHOD_FP, 0);
    DB_RUN(&b->db, "BEGIN");
    stack_table_restore(table, 1, kind, (uint64_t[]){1, 2, 3, 4}, 4);
    stack_table_restore(table, 2, kind, (uint64_t[]){1, 2, 5}, 3);
    stack_table_flush(table);
    stack_table_delete(table, &(id_list){.items = (uint64_t[]){1}, .count = 1});
    SCOPED(map) used = {0};
    stack_table_clean_generation(table, 0, &used);
    stack_table_restore(table, 3, kind, (uint64_t[]){1, 2, 3, 6}, 4);
    commit(b);
    assert_rows(b->f, "SELECT callers FROM _stacks ORDER BY id", ",2,1\n\n,3\n");
}

static void a_full_chain_does_not_repeat_a_long_row(void **state)
{
    struct harness *b = *state;
    uint64_t locations[128];
    for (size_t i = 0; i < COUNT_OF(locations); i++)
        locations[i] = i + 1;
    /* Each stack extends the one before by one caller, but the tenth by a hundred. */
    DB_RUN(&b->db, "BEGIN");
    for (size_t id = 1, depth = 1; id <= STACK_MAX_LINKS + 2; id++) {
        depth += id == 10 ? 100 : 1;
        stack_table_restore(b->writer.stacks, (int64_t)id, 0, locations, depth);
    }
    commit(b);
    assert_rows(b->f, "SELECT callers FROM _stacks WHERE id >= 13", ",112\n,113,112,111,110\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        HARNESS_TEST(a_packed_map_agrees_with_an_array),
        HARNESS_TEST(a_packed_map_joins_pages_that_have_lost_most_entries),
        HARNESS_TEST(runs_of_consecutive_stacks_survive_at_every_length),
        HARNESS_TEST(random_blocks_survive),
        HARNESS_TEST(random_stacks_survive_deleting_and_cleaning),
        HARNESS_TEST(new_stacks_share_the_callers_that_cleaning_has_left),
        HARNESS_TEST(a_full_chain_does_not_repeat_a_long_row),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
