#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collector/http/query_queue.h"

enum {
    REPORT = false,
    SQL = true,
};

struct fixture {
    struct query_queue queue;
    struct query_ticket tickets[2 * QUERY_MAX_WAITING];
    size_t count;
};

static void fixture_deinit(struct fixture *fixture)
{
    ARRAY_FREE(fixture->queue.tickets);
}

static void start_all(struct fixture *fixture)
{
    for (struct query_ticket *next; (next = query_queue_next(&fixture->queue));)
        next->stage = QUERY_RUNNING;
}

static struct query_ticket *arrive(struct fixture *fixture, uint64_t client, bool is_sql)
{
    struct query_ticket *ticket = &fixture->tickets[fixture->count++];
    *ticket = (struct query_ticket){client, is_sql};
    query_queue_add(&fixture->queue, ticket);
    start_all(fixture);
    return ticket;
}

static void end(struct fixture *fixture, const struct query_ticket *ticket)
{
    query_queue_remove(&fixture->queue, ticket);
    start_all(fixture);
}

static void run_out_of_memory(struct fixture *fixture, struct query_ticket *ticket)
{
    ticket->is_large = true;
    ticket->stage = QUERY_WAITING;
    start_all(fixture);
}

static void sql_leaves_room_for_other_clients_and_for_reports(void **state)
{
    (void)state;
    SCOPED(fixture) fixture = {0};
    arrive(&fixture, 1, SQL);
    assert_int_equal(arrive(&fixture, 1, SQL)->stage, QUERY_RUNNING);
    assert_int_equal(arrive(&fixture, 1, SQL)->stage, QUERY_WAITING);
    assert_int_equal(arrive(&fixture, 2, SQL)->stage, QUERY_RUNNING);
    assert_int_equal(arrive(&fixture, 3, SQL)->stage, QUERY_WAITING);
    assert_int_equal(arrive(&fixture, 1, REPORT)->stage, QUERY_RUNNING);
    assert_int_equal(arrive(&fixture, 4, REPORT)->stage, QUERY_WAITING);
}

static void the_client_with_the_fewest_slots_goes_first(void **state)
{
    (void)state;
    SCOPED(fixture) fixture = {0};
    for (int i = 0; i < QUERY_SLOTS + 2; i++)
        arrive(&fixture, 1, REPORT);
    struct query_ticket *other = arrive(&fixture, 2, REPORT);
    end(&fixture, &fixture.tickets[0]);
    assert_int_equal(other->stage, QUERY_RUNNING);
    end(&fixture, other);
    assert_int_equal(fixture.tickets[QUERY_SLOTS].stage, QUERY_RUNNING);
    assert_int_equal(fixture.tickets[QUERY_SLOTS + 1].stage, QUERY_WAITING);
}

static void reports_pass_a_large_query_that_waits_for_sql(void **state)
{
    (void)state;
    SCOPED(fixture) fixture = {0};
    struct query_ticket *slow = arrive(&fixture, 1, SQL), *large = arrive(&fixture, 2, REPORT);
    run_out_of_memory(&fixture, large);
    assert_int_equal(arrive(&fixture, 3, SQL)->stage, QUERY_WAITING);
    struct query_ticket *first = arrive(&fixture, 3, REPORT), *second = arrive(&fixture, 3, REPORT);
    assert_int_equal(first->stage, QUERY_RUNNING);
    end(&fixture, slow);
    end(&fixture, first);
    assert_int_equal(large->stage, QUERY_RUNNING);
    assert_int_equal(second->stage, QUERY_WAITING);
}

static void large_sql_leaves_a_slot_for_reports(void **state)
{
    (void)state;
    SCOPED(fixture) fixture = {0};
    struct query_ticket *large = arrive(&fixture, 1, SQL);
    run_out_of_memory(&fixture, large);
    assert_int_equal(large->stage, QUERY_RUNNING);
    assert_int_equal(arrive(&fixture, 2, SQL)->stage, QUERY_WAITING);
    assert_int_equal(arrive(&fixture, 2, REPORT)->stage, QUERY_RUNNING);
}

static void a_full_queue_refuses_whoever_filled_it(void **state)
{
    (void)state;
    SCOPED(fixture) fixture = {0};
    struct query_ticket *last = NULL;
    for (int i = 0; i < QUERY_SLOTS + QUERY_MAX_WAITING; i++)
        last = arrive(&fixture, 1, REPORT);
    assert_null(query_queue_excess(&fixture.queue));
    arrive(&fixture, 2, REPORT);
    assert_ptr_equal(query_queue_excess(&fixture.queue), last);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sql_leaves_room_for_other_clients_and_for_reports),
        cmocka_unit_test(the_client_with_the_fewest_slots_goes_first),
        cmocka_unit_test(reports_pass_a_large_query_that_waits_for_sql),
        cmocka_unit_test(large_sql_leaves_a_slot_for_reports),
        cmocka_unit_test(a_full_queue_refuses_whoever_filled_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
