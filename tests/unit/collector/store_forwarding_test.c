/* Tests that forwarding delivers everything exactly once, while blocks are merged and thinned. */
#include "tests/unit/collector/store_harness.h"

enum {
    HOSTS = 2,
    BATCH_SECONDS = 5,
};

/* What one host has stored or delivered. */
struct totals {
    uint64_t count, weight, lost, sampled, watched_ms;
};

struct forwarder {
    struct harness *b;
    bool is_on;
    struct totals stored[HOSTS], delivered[HOSTS];
    int64_t last_read; /* The last block of the insert that is on its way, or 0. */
};

static void update(struct harness *b, enum forwarding_update_kind kind, int64_t last_block)
{
    DB_RUN(&b->db, "BEGIN");
    forwarding_apply(&b->db, &(struct forwarding_update){kind, .last_block = last_block});
    commit(b);
}

static void store_random_batch(struct forwarder *forwarder, size_t host, int64_t time)
{
    struct fixture *f = forwarder->b->f;
    struct totals *totals = &forwarder->stored[host];
    clear_samples(f);
    f->batch.host.name = host ? "1" : "0";
    f->batch.seconds = BATCH_SECONDS;
    f->batch.processes.items[0].pid = (uint32_t)random_below(f, 1000);
    for (uint64_t left = random_below(f, 3) * 20; left > 0; left--) {
        uint64_t weight = random_below(f, 1000);
        add_sample(f, ADD_STACK(f, 0, random_below(f, 3000), left), 0, weight);
        totals->weight += weight;
    }
    uint64_t lost = random_below(f, 3);
    f->batch.losses.count = 0;
    ARRAY_PUSH(f->batch.losses, (struct sample_loss){time - (int64_t)random_below(f, 30), 0,
                                                     lost == 1 ? "ring" : "spool", lost});
    totals->count += f->batch.samples.count;
    totals->lost += lost;
    totals->sampled += f->batch.samples.count + lost;
    totals->watched_ms += (uint64_t)BATCH_SECONDS * 1000;
    store_at(forwarder->b, time);
}

static void deliver(struct forwarder *forwarder, struct unsent_reader *reader,
                    const struct unsent_block *block)
{
    struct totals *totals = &forwarder->delivered[block->host[0] == '1'];
    ARRAY_EACH (row, block->content->rows) {
        struct stored_stack stack;
        struct stored_location location;
        assert_true(unsent_find_stack(reader, (int64_t)row->stack_id, &stack));
        assert_true(unsent_find_location(reader, (int64_t)stack.location_ids[0], &location));
        assert_string_equal(unsent_find_series(reader, (int64_t)row->series_id).host, block->host);
        totals->count += row->count;
        totals->weight += row->weight;
    }
    const char *reason;
    json_t *count;
    json_object_foreach(block->content->losses, reason, count) totals->lost +=
        (uint64_t)json_integer_value(count);
    totals->sampled += block->content->coverage.sampled;
    totals->watched_ms += (uint64_t)block->content->coverage.watched_ms;
}

static void finish_insert(struct forwarder *forwarder)
{
    if (forwarder->last_read)
        update(forwarder->b, FORWARDING_DONE, forwarder->last_read);
    forwarder->last_read = 0;
}

/* Reads at most that many blocks. The store learns of it only in finish_insert. */
static void start_insert(struct forwarder *forwarder, uint64_t blocks)
{
    finish_insert(forwarder);
    struct error err;
    struct unsent_reader *reader = unsent_reader_create(forwarder->b->f->dir, &err);
    unsent_begin(reader);
    for (struct unsent_block block; blocks > 0 && unsent_next_block(reader, &block); blocks--) {
        deliver(forwarder, reader, &block);
        forwarder->last_read = block.content->id;
    }
    assert_true(unsent_end(reader, &err));
    unsent_reader_destroy(reader);
}

static void switch_forwarding(struct forwarder *forwarder, bool is_on)
{
    finish_insert(forwarder);
    forwarder->is_on = is_on;
    update(forwarder->b, is_on ? FORWARDING_ON : FORWARDING_OFF, 0);
}

static void age(struct harness *b, int64_t now)
{
    static const struct store_policy policy = {.thinnings = {{2, 40}, {6, 150}},
                                               .thinning_count = 2};
    if (random_below(b->f, 2))
        roll_up(b, 30, now - 20);
    if (random_below(b->f, 2))
        roll_up(b, 120, now - 100);
    if (random_below(b->f, 2))
        STEP(b, aging_thin(&b->aging, &policy, now));
    if (random_below(b->f, 4) == 0)
        sweep(b);
}

static void assert_all_is_delivered(struct forwarder *forwarder)
{
    switch_forwarding(forwarder, true);
    start_insert(forwarder, UINT64_MAX);
    finish_insert(forwarder);
    assert_memory_equal(forwarder->delivered, forwarder->stored, sizeof(forwarder->stored));
    assert_rows(forwarder->b->f, "SELECT count(*) FROM _outbox", "0\n");
    assert_int_equal(pending_work(forwarder->b->f).unsent_parts, 0);
    assert_consistent(forwarder->b);
}

static void everything_is_delivered_once_in_any_order_of_steps(void **state)
{
    struct harness *b = *state;
    struct forwarder forwarder = {b};
    for (int64_t step = 0; step < 400; step++) {
        /* The second host's batches come out of order, but no two of them overlap. */
        int64_t now = START_TIME + step * BATCH_SECONDS;
        store_random_batch(&forwarder, 0, now);
        store_random_batch(&forwarder, 1, START_TIME + (step ^ 29) * BATCH_SECONDS - 150);
        age(b, now);
        if (random_below(b->f, 15) == 0)
            switch_forwarding(&forwarder, !forwarder.is_on);
        if (forwarder.is_on && random_below(b->f, 2))
            start_insert(&forwarder, random_below(b->f, 60));
        if (random_below(b->f, 3) == 0)
            finish_insert(&forwarder);
    }
    assert_all_is_delivered(&forwarder);
    assert_rows(b->f, "SELECT max(thinned), max(duration) FROM samples", "1|120\n");
}

static void the_outbox_stops_growing_while_forwarding_is_off(void **state)
{
    struct harness *b = *state;
    struct forwarder forwarder = {b};
    int64_t outbox_rows = 0;
    for (int64_t step = 0; step < 200; step++) {
        int64_t now = START_TIME + step * BATCH_SECONDS;
        store_random_batch(&forwarder, 0, now);
        age(b, now);
        if (step == 30) {
            assert_rows(b->f, "SELECT count(*) FROM _outbox", "0\n");
            assert_all_is_delivered(&forwarder);
            switch_forwarding(&forwarder, false);
        }
        /* By then, all that shares a wide bucket with what was sent has been merged with it. */
        if (step == 100)
            outbox_rows = DB_RUN(&b->db, "SELECT count(*) FROM _outbox");
    }
    assert_int_equal(DB_RUN(&b->db, "SELECT count(*) FROM _outbox"), outbox_rows);
    assert_all_is_delivered(&forwarder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        HARNESS_TEST(everything_is_delivered_once_in_any_order_of_steps),
        HARNESS_TEST(the_outbox_stops_growing_while_forwarding_is_off),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
