/* Tests rollups, expiry and sweeping. The tests run one step at a time and choose the time
 * themselves. */
#include "collector/store/tables/receipts.h"
#include "tests/unit/collector/store_harness.h"

static void rollup_merges_old_buckets_and_late_samples(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    add_sample(f, ADD_STACK(f, 0, 1, 2), 0, 100);
    for (int64_t time = MINUTE_START; time < MINUTE_START + 30; time += RESOLUTION_S) {
        f->batch.processes.items[0].pid++;
        f->batch.losses.count = 0;
        ARRAY_PUSH(f->batch.losses, (struct sample_loss){time, 0, "ring_full", 2});
        store_at(b, time);
    }
    f->batch.losses.count = 0;
    const char *samples =
        "SELECT time % 60, duration, pid, thread, comm, count, weight FROM samples ORDER BY 1";

    assert_false(roll_up(b, 60, MINUTE_START + 9));
    assert_true(roll_up(b, 60, MINUTE_START + 20));
    assert_false(roll_up(b, 60, MINUTE_START + 20));
    assert_rows(f, samples, "0|60|NULL|NULL|app|2|200\n20|10|45|worker|app|1|100\n");
    assert_rows(f, "SELECT time % 60, count FROM losses ORDER BY 1", "0|4\n20|2\n");

    store_at(b, MINUTE_START + 10);
    assert_true(roll_up(b, 60, MINUTE_START + 30));
    assert_rows(f, samples, "0|60|NULL|NULL|app|4|400\n");
    assert_rows(f, "SELECT watched, sampled FROM coverage", "30.0|10\n");
    assert_consistent(b);
}

static void rollup_as_wide_as_the_resolution_drops_threads(void **state)
{
    struct harness *b = *state;
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    store_at(b, START_TIME);
    assert_false(roll_up(b, RESOLUTION_S / 2, INT32_MAX));
    assert_true(roll_up(b, RESOLUTION_S, INT32_MAX));
    assert_false(roll_up(b, RESOLUTION_S, INT32_MAX));
    assert_rows(b->f, "SELECT duration, pid, count FROM samples", "10|NULL|1\n");
}

static void a_large_bucket_is_consistent_after_each_step(void **state)
{
    static const char *const hosts[] = {"a", "b", "c"};
    struct harness *b = *state;
    struct fixture *f = b->f;
    for (uint64_t i = 0; i < 700; i++)
        ADD_STACK(f, 0, i % 100, 1000 + i / 100);
    for (uint32_t thread = 1; thread <= 100; thread++) {
        struct sampled_process process = f->batch.processes.items[0];
        process.pid += thread;
        ARRAY_PUSH(f->batch.processes, process);
        ARRAY_PUSH(f->batch.threads, (struct sampled_thread){thread, "worker", ""});
        for (uint32_t i = 0; i < 700; i++)
            ARRAY_PUSH(f->batch.samples,
                       (struct sample){.weight = i, .stack = i, .thread = thread});
    }
    for (int64_t time = START_TIME; time <= START_TIME + 60; time += 60)
        for (size_t i = 0; i < COUNT_OF(hosts); i++) {
            f->batch.host.name = hosts[i];
            store_at(b, time);
        }

    assert_true(roll_up(b, 60, START_TIME + RESOLUTION_S));
    assert_rows(f, "SELECT duration, sum(count) FROM samples GROUP BY 1", "10|280000\n60|140000\n");
    assert_true(roll_up(b, 60, START_TIME + RESOLUTION_S));
    assert_true(expire(b, INT32_MAX));
    assert_rows(f, "SELECT duration, sum(count) FROM samples", "10|70000\n");
    assert_rows(f, "SELECT duration, sum(sampled) FROM coverage", "10|70000\n");
    assert_consistent(b);
    assert_true(expire(b, INT32_MAX));
    assert_int_equal(b->dropped.samples, 420000);
    assert_int_equal(b->dropped.buckets, 2);
}

static void recordings_age_from_their_import(void **state)
{
    struct harness *b = *state;
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    b->f->batch.imported = true;
    store_at(b, 1000);
    int64_t incoming_file = b->f->batch.arrival_time;
    assert_false(expire(b, incoming_file));
    assert_true(roll_up(b, 60, incoming_file + 1));
    assert_false(expire(b, incoming_file));
    assert_true(expire(b, incoming_file + 1));
}

static void eviction_takes_the_oldest_and_spares_the_last(void **state)
{
    struct harness *b = *state;
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    for (int64_t i = 3; i >= 0; i--)
        store_at(b, START_TIME + i * RESOLUTION_S);
    assert_true(STEP(b, aging_evict(&b->aging, 1, &b->dropped)));
    assert_rows(b->f, "SELECT min(time) % 100 FROM samples", "10\n");
    assert_true(STEP(b, aging_evict(&b->aging, GIB, &b->dropped)));
    assert_false(STEP(b, aging_evict(&b->aging, GIB, &b->dropped)));
    assert_rows(b->f, "SELECT time % 100 FROM samples", "30\n");
}

static void eviction_keeps_the_unsent_coverage_of_remaining_buckets(void **state)
{
    struct harness *b = *state;
    forwarding_apply(&b->db, &(struct forwarding_update){FORWARDING_ON});
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    b->f->batch.imported = true;
    for (int64_t i = 0; i < 3; i++)
        store_at(b, START_TIME + i * RESOLUTION_S);
    assert_true(STEP(b, aging_evict(&b->aging, 1, &b->dropped)));
    assert_int_equal(b->dropped.unsent_samples, 1);

    struct error err;
    struct unsent_reader *reader = unsent_reader_create(b->f->dir, &err);
    SCOPED_BUFFER times = {0};
    unsent_begin(reader);
    for (struct unsent_block block; unsent_next_block(reader, &block);)
        if (block.content->has_coverage)
            buffer_printf(&times, "%d ", (int)(block.time % 100));
    assert_true(unsent_end(reader, &err));
    unsent_reader_destroy(reader);
    assert_string_equal(buffer_string(&times), "10 20 ");
}

static void name_location(struct harness *b, const char *function)
{
    struct naming naming = {.binary_row = 1};
    ARRAY_PUSH(naming.locations, (struct named_location){.id = 1, .frame_count = 1});
    ARRAY_PUSH(naming.frames, (struct frame){.function = function, .file = function});
    DB_RUN(&b->db, "BEGIN");
    frame_table_rename(&b->writer.functions, &b->writer.blocks.log, &naming, 1);
    commit(b);
    ARRAY_FREE(naming.locations);
    ARRAY_FREE(naming.frames);
}

static void a_name_that_is_reused_during_a_sweep_is_kept(void **state)
{
    struct harness *b = *state;
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    store_at(b, START_TIME);
    for (int moment = 0; moment < 4; moment++) {
        name_location(b, "old");
        name_location(b, "new");
        summarize(b);
        for (int step = 0; sweep_step(b); step++)
            if (step == moment)
                name_location(b, "old");
        assert_rows(b->f, "SELECT function, file FROM stack_frames", "old|old\n");
        sweep(b);
        assert_rows(b->f,
                    "SELECT DISTINCT name FROM _functions UNION ALL SELECT path FROM _source_files",
                    "old\nold\n");
    }
}

static void swept_rows_are_stored_again_when_they_reappear(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    ARRAY_PUSH(f->batch.binaries, (struct binary_ref){CODE_JIT_FUNCTION, .name = "f"});
    add_sample(f, ADD_STACK(f, 0, 1, 2), 0, 100);
    add_sample(f, ADD_STACK(f, 1, 1), 0, 50);
    store_at(b, START_TIME);
    assert_true(expire(b, INT32_MAX));
    sweep(b);
    assert_rows(
        f,
        "SELECT 1 FROM _stacks UNION SELECT 2 FROM _location_runs UNION SELECT 3 FROM _frames"
        " UNION SELECT 4 FROM _functions UNION SELECT 5 FROM _series"
        " UNION SELECT 6 FROM _workloads UNION SELECT 7 FROM _binaries WHERE last_location",
        "");

    /* The namer delivers a name for a location that was swept while it was working. */
    name_location(b, "late");
    assert_rows(f, "SELECT * FROM _frames", "");

    store_at(b, START_TIME);
    assert_rows(f, "SELECT comm, folded FROM samples JOIN stacks USING (stack_id) ORDER BY 2",
                "app|app+0x2;app+0x1\napp|f\n");
}

static void any_order_of_steps_keeps_the_totals_right(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    static const char *const names[] = {"a", "b", "c", "d", "e"};
    unsigned seed = 5;
    uint64_t stored = 0;
    for (int64_t now = START_TIME; now < START_TIME + 300; now += 5) {
        clear_samples(f);
        f->batch.host.name = names[rand_r(&seed) % 2];
        f->batch.processes.items[0].comm = names[rand_r(&seed) % 5];
        f->batch.processes.items[0].pid = (uint32_t)rand_r(&seed) % 3;
        uint32_t stack = ADD_STACK(f, 0, rand_r(&seed) % 10, rand_r(&seed) % 10);
        for (int i = rand_r(&seed) % 3; i >= 0; i--, stored++)
            add_sample(f, stack, (uint32_t)rand_r(&seed) % RESOLUTION_S, (uint64_t)rand_r(&seed));
        store_at(b, now - rand_r(&seed) % 50);

        if (rand_r(&seed) % 3 == 0)
            roll_up(b, rand_r(&seed) % 2 ? 20 : 40, now - 20);
        if (rand_r(&seed) % 5 == 0)
            expire(b, now - 40);
        sweep_step(b);
        assert_consistent(b);
        assert_int_equal(DB_RUN(&b->db, "SELECT sum(count) FROM samples"),
                         stored - b->dropped.samples);
        assert_int_equal(DB_RUN(&b->db, "SELECT sum(sampled) FROM coverage"),
                         stored - b->dropped.samples);
    }
    assert_true(b->dropped.samples > stored / 2);
}

static void old_receipts_are_forgotten_unless_parked(void **state)
{
    struct db *db = &((struct harness *)*state)->db;
    struct batch_id stored = {{{1}}, 1}, parked = {{{2}}, 1};
    assert_true(receipts_add(db, &stored) && receipts_park(db, &parked, NULL));
    assert_false(receipts_expire(db, START_TIME));
    assert_true(receipts_expire(db, INT64_MAX));
    assert_true(receipts_add(db, &stored));
    assert_false(receipts_add(db, &parked));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        HARNESS_TEST(rollup_merges_old_buckets_and_late_samples),
        HARNESS_TEST(rollup_as_wide_as_the_resolution_drops_threads),
        HARNESS_TEST(a_large_bucket_is_consistent_after_each_step),
        HARNESS_TEST(recordings_age_from_their_import),
        HARNESS_TEST(eviction_takes_the_oldest_and_spares_the_last),
        HARNESS_TEST(eviction_keeps_the_unsent_coverage_of_remaining_buckets),
        HARNESS_TEST(swept_rows_are_stored_again_when_they_reappear),
        HARNESS_TEST(a_name_that_is_reused_during_a_sweep_is_kept),
        HARNESS_TEST(any_order_of_steps_keeps_the_totals_right),
        HARNESS_TEST(old_receipts_are_forgotten_unless_parked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
