#include "tests/unit/agent/testing.h"

#include "agent/perf/budgets.h"

#define RING_BYTES 65536
#define START_MS 100000

static int wake(struct wake_budget *budget, size_t filled_bytes, int64_t now_ms)
{
    wake_budget_note(budget, filled_bytes, RING_BYTES);
    return wake_budget_charge(budget, now_ms);
}

static void use_up_burst(struct wake_budget *budget, int64_t now_ms)
{
    for (int i = 0; i < WAKE_BUDGET_BURST; i++)
        assert_int_equal(wake(budget, 100, now_ms), 0);
}

TEST(a_burst_is_read_at_once_and_a_steady_flood_after_short_delays)
{
    struct wake_budget budget = {0};
    use_up_burst(&budget, START_MS);
    for (int i = 0; i < 1000; i++)
        assert_int_equal(wake(&budget, 100, START_MS), WAKE_BUDGET_DELAY_MS);
    use_up_burst(&budget, START_MS + 1000);
}

TEST(there_is_no_delay_after_an_empty_or_a_filling_ring)
{
    struct wake_budget budget = {0};
    use_up_burst(&budget, START_MS);
    assert_int_equal(wake(&budget, 0, START_MS), 0);
    assert_int_equal(wake(&budget, RING_BYTES / 4, START_MS), 0);
    assert_int_equal(wake(&budget, 100, START_MS), WAKE_BUDGET_DELAY_MS);
}

TEST(an_unlimited_budget_never_delays)
{
    struct wake_budget budget = {.is_unlimited = true};
    use_up_burst(&budget, START_MS);
    use_up_burst(&budget, START_MS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_burst_is_read_at_once_and_a_steady_flood_after_short_delays),
        cmocka_unit_test(there_is_no_delay_after_an_empty_or_a_filling_ring),
        cmocka_unit_test(an_unlimited_budget_never_delays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
