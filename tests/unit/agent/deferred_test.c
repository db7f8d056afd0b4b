#include "tests/unit/agent/testing.h"

#include "agent/pipeline/deferred.h"
#include "shared/base/clock.h"

static struct process process = {.pid = 1, .instance = 1, .version = 1, .comm = "old"};
static struct deferred deferred;
/* Has "comm:entry,entry, " for each emitted sample, with U in place of the user marker. */
static struct buffer emitted;
static size_t emitted_count;

static void describe(void *context, uint32_t event, const struct record *record,
                     const struct thread *thread)
{
    (void)context, (void)event;
    buffer_printf(&emitted, "%s:", thread->process->comm);
    for (struct cursor chain = record->sample.chain; chain.left > 0;) {
        uint64_t entry = cursor_u64(&chain);
        if (entry == (uint64_t)PERF_CONTEXT_USER)
            buffer_append_string(&emitted, "U,");
        else if (entry != (uint64_t)PERF_CONTEXT_KERNEL)
            buffer_printf(&emitted, "%d,", (int)entry);
    }
    buffer_append_byte(&emitted, ' ');
    emitted_count++;
}

static int set_up(__attribute__((unused)) void **state)
{
    deferred = (struct deferred){.emit = describe};
    emitted_count = 0;
    return 0;
}

static int tear_down(__attribute__((unused)) void **state)
{
    deferred_deinit(&deferred);
    buffer_deinit(&emitted);
    emitted = (struct buffer){0};
    return 0;
}

static void add_sample(uint32_t tid, uint64_t kernel_frame, uint64_t cookie)
{
    uint64_t chain[] = {PERF_CONTEXT_KERNEL, kernel_frame, DEFERRED_CONTEXT, cookie};
    struct record record = {
        .tid = tid, .time_ns = NS_PER_S, .sample.chain = cursor_over(chain, sizeof chain)};
    assert_true(deferred_add_sample(&deferred, 0, &record, &(struct thread){&process, tid}));
}

static void add_chain(uint32_t tid, uint64_t frame, uint64_t cookie, const struct process *now)
{
    struct record record = {
        .tid = tid, .time_ns = NS_PER_S, .deferred = {cookie, cursor_over(&frame, sizeof frame)}};
    if (deferred_is_waiting(&deferred, &record))
        deferred_add_chain(&deferred, &record, now);
}

TEST(a_chain_is_joined_to_every_sample_of_its_thread_with_its_cookie)
{
    add_sample(1, 10, 7);
    add_sample(2, 11, 7);
    add_sample(1, 12, 7);
    add_chain(1, 98, 6, &process);
    add_chain(1, 99, 7, &process);
    add_chain(1, 99, 7, &process);
    add_sample(1, 13, 7);
    deferred_release_all(&deferred);
    assert_string_equal(buffer_string(&emitted), "old:10,U,99, old:12,U,99, old:13,U,99, old:11, ");
}

TEST(waiting_ends_at_the_next_cookie_at_an_exit_or_after_a_timeout)
{
    add_sample(1, 10, 7);
    add_sample(1, 11, 8);
    add_sample(2, 12, 9);
    deferred_note_exit(&deferred, 2, 2 * NS_PER_S);
    deferred_advance(&deferred, 3 * NS_PER_S);
    assert_string_equal(buffer_string(&emitted), "old:10, old:12, ");
    deferred_advance(&deferred, (DEFERRED_MAX_WAIT_S + 1) * NS_PER_S);
    assert_string_equal(buffer_string(&emitted), "old:10, old:12, old:11, ");
    assert_int_equal(deferred.bytes, 0);
}

TEST(a_sample_before_an_exec_does_not_get_the_new_programs_frames)
{
    add_sample(1, 10, 7);
    add_chain(1, 99, 7, &(struct process){1, 2, 2, "new"});
    assert_string_equal(buffer_string(&emitted), "old:10, ");
}

TEST(memory_is_bounded_and_no_sample_is_dropped)
{
    for (uint32_t i = 0; i < 100000; i++) {
        add_sample(i % 5000, 10, 7);
        assert_true(deferred.bytes <= DEFERRED_MAX_BYTES);
    }
    deferred_release_all(&deferred);
    assert_int_equal(emitted_count, 100000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_chain_is_joined_to_every_sample_of_its_thread_with_its_cookie),
        FIXTURE_TEST(waiting_ends_at_the_next_cookie_at_an_exit_or_after_a_timeout),
        FIXTURE_TEST(a_sample_before_an_exec_does_not_get_the_new_programs_frames),
        FIXTURE_TEST(memory_is_bounded_and_no_sample_is_dropped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
