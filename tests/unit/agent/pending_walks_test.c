#include "tests/unit/agent/testing.h"

#include "agent/runtimes/pending_walks.h"

#define US UINT64_C(1000)
#define MS (1000 * US)

/* The walk's target_id is its start, so that tests can tell the walks apart. */
static void add(struct pending_walks *pending, uint32_t tid, uint64_t start_ns, uint64_t end_ns,
                uint32_t frame_count)
{
    SCOPED_BUFFER bytes = {0};
    struct walk_record record = {.tid = tid,
                                 .start_ns = start_ns,
                                 .end_ns = end_ns,
                                 .target_id = start_ns,
                                 .frame_count = frame_count};
    buffer_append(&bytes, &record, sizeof record);
    for (uint32_t i = 0; i < frame_count; i++)
        buffer_append(&bytes, &(struct walk_frame){.key = start_ns + i}, sizeof(struct walk_frame));
    pending_walks_add(pending, cursor_over(bytes.data, bytes.size));
}

/* Returns the start of the walk that a sample takes, or 0. */
static uint64_t take(struct pending_walks *pending, uint32_t tid, uint64_t time_ns)
{
    const struct walk_record *record = pending_walks_take(pending, tid, time_ns);
    for (uint32_t i = 0; record && i < record->frame_count; i++)
        assert_int_equal(((const struct walk_frame *)(record + 1))[i].key, record->target_id + i);
    return record ? record->target_id : 0;
}

TEST(a_sample_takes_the_nearest_walk_of_its_thread_once)
{
    SCOPED(pending_walks) pending = {0};
    add(&pending, 1, MS, MS + 5 * US, 1);
    add(&pending, 2, MS + 6 * US, MS + 7 * US, 1);
    add(&pending, 1, MS + 20 * US, MS + 25 * US, 1);
    assert_int_equal(take(&pending, 3, MS), 0);
    assert_int_equal(take(&pending, 1, MS + 6 * US), MS);
    assert_int_equal(take(&pending, 1, MS + 19 * US), MS + 20 * US);
    assert_int_equal(take(&pending, 1, MS + 30 * US), 0);
    assert_int_equal(take(&pending, 2, MS + 8 * US), MS + 6 * US);
}

TEST(the_typical_duration_follows_the_walks_but_not_a_single_stall)
{
    SCOPED(pending_walks) pending = {0};
    for (uint64_t i = 1; i <= 100; i++)
        add(&pending, 1, i * MS, i * MS + 100 * US, 1);
    assert_in_range(pending.typical_ns, 95 * US, 100 * US);
    add(&pending, 1, 200 * MS, 250 * MS, 1);
    assert_in_range(pending.typical_ns, 100 * US, 120 * US);
}

TEST(a_sample_without_a_walk_leaves_the_others_alone)
{
    SCOPED(pending_walks) pending = {0};
    add(&pending, 1, MS, MS + US, 1);
    add(&pending, 1, 5 * MS, 5 * MS + US, 1);
    assert_int_equal(take(&pending, 1, 3 * MS - 10 * US), 0);
    assert_int_equal(take(&pending, 1, 4 * MS), 0);
    assert_int_equal(take(&pending, 1, 5 * MS), 5 * MS);
}

TEST(a_missing_walk_does_not_shift_a_fast_series)
{
    /* The clock is read long before the walk at a tracepoint, else just before or just after it. */
    const int64_t offsets_ns[] = {-6000, -300, 2300};
    for (size_t i = 0; i < COUNT_OF(offsets_ns); i++) {
        SCOPED(pending_walks) pending = {0};
        for (uint64_t start_ns = MS; start_ns < 2 * MS; start_ns += 10 * US)
            if (start_ns != MS + 100 * US)
                add(&pending, 1, start_ns, start_ns + 2 * US, 1);
        for (uint64_t start_ns = MS; start_ns < 2 * MS; start_ns += 10 * US) {
            uint64_t taken = take(&pending, 1, start_ns + (uint64_t)offsets_ns[i]);
            assert_true(taken == start_ns || start_ns == MS + 100 * US);
        }
    }
}

TEST(a_long_walk_belongs_to_a_sample_at_either_end)
{
    SCOPED(pending_walks) pending = {0};
    add(&pending, 1, MS, 3 * MS, 0);
    add(&pending, 1, 4 * MS, 6 * MS, 0);
    assert_int_equal(take(&pending, 1, MS - US), MS);
    assert_int_equal(take(&pending, 1, 6 * MS + US), 4 * MS);
}

TEST(walks_are_dropped_beyond_the_budget_and_taken_again_later)
{
    SCOPED(pending_walks) pending = {0};
    for (uint64_t i = 1; i <= 2000; i++)
        add(&pending, 1, i * MS, i * MS, WALK_MAX_FRAMES);
    assert_in_range(pending.records.size, MIB, 33 * MIB);
    assert_int_equal(take(&pending, 1, MS), MS);
    assert_int_equal(take(&pending, 1, 2000 * MS), 0);
    pending_walks_expire(&pending, 2001 * MS);
    assert_int_equal(pending.records.size, 0);
    add(&pending, 1, 2002 * MS, 2002 * MS, 1);
    assert_int_equal(take(&pending, 1, 2002 * MS), 2002 * MS);
}

/* Walks run ahead of samples, either may be lost, and the kernel may read the clock at either end.
 */
TEST(every_sample_gets_its_own_walk_or_none)
{
    enum {
        COUNT = 20000
    };
    static struct {
        uint64_t start_ns;
        uint32_t tid;
        bool has_walk;
    } samples[COUNT];
    SCOPED(pending_walks) pending = {0};
    uint64_t seed = 1;
    for (size_t added = 0, taken = 0; taken < COUNT;) {
        for (size_t n = next_random(&seed) % 40; n > 0 && added < COUNT; n--, added++) {
            samples[added].tid = 1 + next_random(&seed) % 5;
            samples[added].start_ns = (added + 1) * MS;
            samples[added].has_walk = next_random(&seed) % 8 > 0;
            if (samples[added].has_walk)
                add(&pending, samples[added].tid, samples[added].start_ns,
                    samples[added].start_ns + 9 * US, next_random(&seed) % 6);
        }
        for (size_t n = next_random(&seed) % 40; n > 0 && taken < added; n--, taken++) {
            uint64_t start_ns = samples[taken].start_ns;
            uint64_t time_ns = next_random(&seed) % 2 ? start_ns - US : start_ns + 10 * US;
            if (next_random(&seed) % 8 > 0)
                assert_int_equal(take(&pending, samples[taken].tid, time_ns),
                                 samples[taken].has_walk ? start_ns : 0);
        }
        pending_walks_expire(&pending, taken * MS + 500 * US);
    }
    assert_int_equal(pending.walks.count, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sample_takes_the_nearest_walk_of_its_thread_once),
        cmocka_unit_test(the_typical_duration_follows_the_walks_but_not_a_single_stall),
        cmocka_unit_test(a_sample_without_a_walk_leaves_the_others_alone),
        cmocka_unit_test(a_missing_walk_does_not_shift_a_fast_series),
        cmocka_unit_test(a_long_walk_belongs_to_a_sample_at_either_end),
        cmocka_unit_test(walks_are_dropped_beyond_the_budget_and_taken_again_later),
        cmocka_unit_test(every_sample_gets_its_own_walk_or_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
