#include "tests/unit/agent/testing.h"

#include "agent/uplink/spool.h"

static const struct wire_uuid first_store = {{1}}, second_store = {{2}};

/* It takes 100 bytes. */
static struct batch *make_batch(uint64_t samples, uint64_t lost)
{
    struct batch *batch = NEW(struct batch);
    buffer_append(&batch->body, (char[100]){0}, 100);
    batch->sample_count = samples;
    ARRAY_PUSH(batch->samples_by_event, samples);
    losses_add(&batch->losses, (struct loss){0, LOSS_RING_FULL, 0, lost});
    return batch;
}

static uint64_t count_of(const struct losses *losses, enum loss_reason reason)
{
    ARRAY_EACH (loss, losses->list)
        if (loss->reason == reason)
            return loss->count;
    return 0;
}

TEST(a_full_spool_drops_the_oldest_unsent_batch_and_keeps_its_accounts)
{
    OWNED(spool) spool = spool_create(300);
    struct batch_id id;
    spool_add(spool, make_batch(1, 0));
    assert_non_null(spool_next(spool, &first_store, 0, &id));
    spool_rewind(spool);
    spool_add(spool, make_batch(20, 5));
    spool_add(spool, make_batch(300, 0));
    spool_add(spool, make_batch(4000, 0));

    assert_int_equal(spool_status(spool).samples, 4301);
    assert_int_equal(spool_status(spool).dropped_samples, 20);
    SCOPED(losses) losses = {0};
    assert_true(spool_take_losses(spool, &losses));
    assert_int_equal(count_of(&losses, LOSS_SPOOL_FULL), 20);
    assert_int_equal(count_of(&losses, LOSS_RING_FULL), 5);
    assert_false(spool_take_losses(spool, &losses));
}

TEST(an_unanswered_batch_goes_again_only_to_the_same_store)
{
    OWNED(spool) spool = spool_create(MIB);
    struct batch_id id, again;
    spool_add(spool, make_batch(7, 0));
    assert_non_null(spool_next(spool, &first_store, 0, &id));
    assert_null(spool_next(spool, &first_store, 0, &again));
    spool_rewind(spool);
    assert_null(spool_next(spool, &second_store, 0, &again));
    assert_false(spool_answer(spool, &id, false));
    assert_non_null(spool_next(spool, &first_store, 0, &again));
    assert_int_equal(again.sequence, id.sequence);
    assert_true(spool_answer(spool, &id, false));
    assert_false(spool_answer(spool, &id, false));
    assert_int_equal(spool_status(spool).batches, 0);
}

TEST(refused_and_abandoned_batches_become_losses)
{
    OWNED(spool) spool = spool_create(MIB);
    struct batch_id id;
    spool_add(spool, make_batch(7, 0));
    spool_add(spool, make_batch(9, 0));
    spool_next(spool, &first_store, 1000, &id);
    spool_answer(spool, &id, true);
    spool_next(spool, &first_store, 1000, &id);
    spool_rewind(spool);
    spool_abandon(spool, &first_store, 2000);
    spool_abandon(spool, &second_store, 500);
    assert_int_equal(spool_status(spool).batches, 1);
    spool_abandon(spool, &second_store, 2000);

    SCOPED(losses) losses = {0};
    spool_take_losses(spool, &losses);
    assert_int_equal(count_of(&losses, LOSS_REFUSED), 7);
    assert_int_equal(count_of(&losses, LOSS_STORE_GONE), 9);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_spool_drops_the_oldest_unsent_batch_and_keeps_its_accounts),
        cmocka_unit_test(an_unanswered_batch_goes_again_only_to_the_same_store),
        cmocka_unit_test(refused_and_abandoned_batches_become_losses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
