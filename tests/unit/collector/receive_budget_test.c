#include "collector/ingest/receive_budget.h"
#include "tests/unit/shared/check.h"

enum {
    TICK_MS = 250,
    TICKS_PER_S = 1000 / TICK_MS,
    ROUNDS_PER_TICK = 64,
    MAX_SENDERS = 2100,
};

#define STEP_BYTES (256 * KIB) /* What a socket holds. */
#define LARGEST (16 * MIB)

/* A sender sends its first bytes at once, and the rest of its frame at a fixed rate. */
struct sender {
    struct receive_share share;
    size_t frame_bytes, first_bytes, bytes_per_s;
    size_t sent, received;
    bool reconnects, is_done, is_gone;
    unsigned closed_count;
};

static struct receive_budget budget;
static struct sender senders[MAX_SENDERS];
static size_t sender_count;
static bool is_store_stuck;

static void on_granted(struct receive_share *share)
{
    assert_false(share->is_waiting);
}

static void reset(void)
{
    receive_budget_init(&budget, on_granted);
    sender_count = 0;
    is_store_stuck = false;
}

static struct sender *add(size_t count, size_t frame_bytes, size_t first_bytes, size_t bytes_per_s)
{
    struct sender *first = &senders[sender_count];
    while (count-- > 0)
        senders[sender_count++] = (struct sender){.frame_bytes = frame_bytes,
                                                  .first_bytes = first_bytes,
                                                  .bytes_per_s = bytes_per_s,
                                                  .sent = first_bytes};
    return first;
}

static void close_sender(struct sender *sender)
{
    receive_budget_release(&budget, &sender->share);
    sender->closed_count++;
    sender->is_gone = !sender->reconnects;
    sender->sent = sender->first_bytes;
    sender->received = 0;
}

static void read_from(struct sender *sender)
{
    size_t arrived = MIN(sender->sent, sender->received + STEP_BYTES);
    if (sender->is_done || sender->is_gone ||
        !receive_budget_request(&budget, &sender->share, sender->frame_bytes, arrived))
        return;
    sender->received = arrived;
    assert_true(sender->share.granted_bytes >= arrived);
    assert_true(budget.receiving_bytes + budget.queued_bytes <= RECEIVE_BUDGET_BYTES);
    if (arrived < sender->frame_bytes)
        return;
    sender->is_done = true;
    receive_budget_hold_batch(&budget, arrived);
    receive_budget_release(&budget, &sender->share);
    if (!is_store_stuck)
        receive_budget_release_batch(&budget, arrived);
}

static void run_ticks(int ticks)
{
    while (ticks-- > 0) {
        for (int round = 0; round < ROUNDS_PER_TICK; round++)
            for (size_t i = 0; i < sender_count; i++)
                read_from(&senders[i]);
        for (struct sender *sender = senders; sender < senders + sender_count; sender++) {
            if (sender->is_done || sender->is_gone || sender->share.is_waiting)
                continue;
            if (!receive_share_keeps_pace(&sender->share, sender->received, TICK_MS))
                close_sender(sender);
            sender->sent =
                MIN(sender->sent + sender->bytes_per_s / TICKS_PER_S, sender->frame_bytes);
        }
        for (struct receive_share *share; (share = receive_budget_find_obstacle(&budget));)
            close_sender((struct sender *)share);
    }
}

TEST(no_number_of_stalled_senders_delays_a_smaller_frame)
{
    const size_t counts[] = {7, 100, 2000}, sizes[] = {256 * KIB, 2 * MIB, LARGEST};
    for (size_t i = 0; i < COUNT_OF(counts) * COUNT_OF(sizes) * 2; i++) {
        size_t size = sizes[i / 2 % COUNT_OF(sizes)];
        reset();
        add(counts[i / 2 / COUNT_OF(sizes)], size, i % 2 ? size - 1 : 64 * KIB, 0);
        run_ticks(1);
        const struct sender *healthy = add(1, size / 2, size / 2, 0);
        run_ticks(1);
        assert_true(healthy->is_done);
    }
}

TEST(stalled_senders_give_way_to_a_frame_of_their_size)
{
    reset();
    add(7, LARGEST, LARGEST - 1, 0);
    run_ticks(1);
    const struct sender *healthy = add(1, LARGEST, LARGEST, 0);
    run_ticks(6 * TICKS_PER_S);
    assert_true(healthy->is_done);
    assert_int_equal(healthy->closed_count, 0);
}

TEST(a_trickle_is_timed_out_even_after_a_fast_start)
{
    reset();
    const struct sender *trickle = add(1, LARGEST, 8 * MIB, 40);
    run_ticks(19 * TICKS_PER_S);
    assert_false(trickle->is_gone);
    run_ticks(3 * TICKS_PER_S);
    assert_true(trickle->is_gone);
    assert_int_equal(budget.receiving_bytes + budget.partial_bytes, 0);
}

TEST(a_slow_link_gets_through_while_larger_senders_are_closed)
{
    reset();
    const struct sender *honest = add(1, 200 * KIB, 0, 2 * KIB);
    struct sender *stalled = add(20, LARGEST, LARGEST - 1, 0);
    for (size_t i = 0; i < 20; i++)
        stalled[i].reconnects = true;
    run_ticks(102 * TICKS_PER_S);
    assert_true(honest->is_done);
    assert_int_equal(honest->closed_count, 0);
    assert_true(stalled->closed_count > 0);
}

TEST(half_received_frames_do_not_deadlock)
{
    reset();
    add(40, LARGEST, 0, 4 * MIB);
    run_ticks(60 * TICKS_PER_S);
    for (size_t i = 0; i < sender_count; i++)
        assert_true(senders[i].is_done && senders[i].closed_count == 0);
}

TEST(many_slow_links_all_get_through_in_the_end)
{
    reset();
    add(12, LARGEST, 15 * MIB, 16 * KIB);
    for (size_t i = 0; i < sender_count; i++)
        senders[i].reconnects = true;
    run_ticks(12 * 70 * TICKS_PER_S);
    for (size_t i = 0; i < sender_count; i++)
        assert_true(senders[i].is_done);
}

TEST(those_who_wait_for_the_store_are_served_in_order)
{
    reset();
    is_store_stuck = true;
    add(94, MIB, MIB, 0);
    run_ticks(1);
    const struct sender *large = add(1, 4 * MIB, 4 * MIB, 0);
    const struct sender *small = add(1, KIB, KIB, 0);
    run_ticks(60 * TICKS_PER_S);
    assert_true(large->share.is_waiting && small->share.is_waiting);
    for (int i = 0; i < 8; i++)
        receive_budget_release_batch(&budget, MIB);
    run_ticks(1);
    assert_true(large->is_done && small->is_done);
    assert_int_equal(large->closed_count + small->closed_count, 0);
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(no_number_of_stalled_senders_delays_a_smaller_frame),
                     cmocka_unit_test(stalled_senders_give_way_to_a_frame_of_their_size),
                     cmocka_unit_test(a_trickle_is_timed_out_even_after_a_fast_start),
                     cmocka_unit_test(a_slow_link_gets_through_while_larger_senders_are_closed),
                     cmocka_unit_test(half_received_frames_do_not_deadlock),
                     cmocka_unit_test(many_slow_links_all_get_through_in_the_end),
                     cmocka_unit_test(those_who_wait_for_the_store_are_served_in_order));
}
