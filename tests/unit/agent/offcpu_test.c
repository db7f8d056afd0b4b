#include "tests/unit/agent/testing.h"

#include "agent/perf/event_spec.h"
#include "agent/pipeline/offcpu.h"
#include "shared/base/clock.h"

#define MS ((uint64_t)NS_PER_MS)
#define SECOND ((uint64_t)NS_PER_S)

enum {
    TID = 10,
    KERNEL_TID = 5010,
    KERNEL_SLEEPING = 1,
    KERNEL_UNINTERRUPTIBLE = 2,
};

/* The tests tell stacks apart by their ip, which is one of these numbers. */
enum place {
    NOWHERE,
    FIRST,
    OTHER,
    INSPECTED,
    PLACE_COUNT,
};

static struct plan plan;
static struct plan_event event;
static struct process process;
static struct thread thread;
static struct offcpu offcpu;
static struct wait_snapshot snapshot;
static uint64_t now_ns, times_ns[PLACE_COUNT][THREAD_STATE_COUNT];

static const struct thread *find_thread(void *context, uint32_t pid, uint32_t tid)
{
    (void)context, (void)pid, (void)tid;
    return &thread;
}

static void add_up(void *context, const struct scrubbed_sample *sample, const struct thread *who,
                   enum thread_state state)
{
    (void)context, (void)who;
    times_ns[sample->header.ip][state] += sample->header.weight;
}

static void read_wait(struct system *system, uint32_t pid, uint32_t tid, size_t stack_bytes,
                      struct wait_snapshot *out)
{
    (void)system, (void)pid, (void)tid, (void)stack_bytes;
    *out = snapshot;
    out->time_ns = now_ns + MS;
}

static int set_up(__attribute__((unused)) void **state)
{
    static struct system system = {.read_wait = read_wait};
    static const struct scrubber scrubber = {&plan, &arch_x86_64};
    plan = (struct plan){.arch = "x86_64"};
    event = (struct plan_event){.offcpu = {.state = {0, 4}, .tid = {4, 4}, .woken_tid = {0, 4}}};
    process = (struct process){TID, 1, 1};
    mappings_add(&process.mappings, &(struct mapping){0x401000, 0x402000});
    thread = (struct thread){&process, TID, 1};
    snapshot = (struct wait_snapshot){THREAD_STATE_SLEEP, .pc = INSPECTED};
    now_ns = 100 * SECOND;
    memset(times_ns, 0, sizeof times_ns);
    offcpu = (struct offcpu){.scrubber = &scrubber,
                             .event = &event,
                             .system = &system,
                             .find_thread = find_thread,
                             .emit = add_up};
    return 0;
}

static int tear_down(__attribute__((unused)) void **state)
{
    offcpu_deinit(&offcpu);
    mappings_release(process.mappings);
    return 0;
}

static void note(uint32_t type, uint16_t misc)
{
    assert_true(offcpu_add_switch(&offcpu, &(struct record){type, misc, TID, TID, now_ns}));
}

static void switch_out(enum place place, uint32_t kernel_state)
{
    uint32_t raw[] = {kernel_state, KERNEL_TID};
    struct record_sample sample = {place, .raw = cursor_over(raw, sizeof raw)};
    if (place != NOWHERE)
        offcpu_add_stack(
            &offcpu, &(struct record){PERF_RECORD_SAMPLE, 0, TID, TID, now_ns, .sample = sample});
    note(PERF_RECORD_SWITCH,
         PERF_RECORD_MISC_SWITCH_OUT | (kernel_state ? 0 : PERF_RECORD_MISC_SWITCH_OUT_PREEMPT));
}

static void switch_in_after(uint64_t length_ns)
{
    now_ns += length_ns;
    note(PERF_RECORD_SWITCH, 0);
}

static void sleep_at(enum place place, uint64_t length_ns)
{
    switch_out(place, KERNEL_SLEEPING);
    switch_in_after(length_ns);
}

static void flush_after(uint64_t length_ns)
{
    offcpu_flush(&offcpu, now_ns += length_ns);
}

static void inspect_after(uint64_t length_ns)
{
    offcpu_inspect(&offcpu, now_ns += length_ns);
}

TEST(a_wait_is_split_at_its_wake_up)
{
    uint32_t woken = KERNEL_TID;
    switch_out(FIRST, KERNEL_UNINTERRUPTIBLE);
    offcpu_add_wakeup(&offcpu, &(struct record){.time_ns = now_ns + 7 * MS,
                                                .sample.raw = cursor_over(&woken, sizeof woken)});
    switch_in_after(10 * MS);
    switch_out(OTHER, 0);
    switch_in_after(5 * MS);
    flush_after(SECOND);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_IO], 7 * MS);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_RUNNABLE], 3 * MS);
    assert_int_equal(times_ns[OTHER][THREAD_STATE_RUNNABLE], 5 * MS);
}

TEST(an_open_wait_is_emitted_every_second)
{
    switch_out(FIRST, KERNEL_SLEEPING);
    for (uint64_t seconds = 1; seconds <= 100; seconds++) {
        inspect_after(0);
        flush_after(SECOND);
        assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], seconds * SECOND);
    }
    switch_in_after(MS);
    flush_after(SECOND);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], 100 * SECOND + MS);
}

TEST(a_stack_is_the_fallback_only_for_waits_of_similar_length)
{
    for (int i = 0; i < 1000; i++)
        sleep_at(i % 100 == 50 ? FIRST : NOWHERE, 5000);
    sleep_at(OTHER, 100 * MS);
    sleep_at(NOWHERE, 5000);
    sleep_at(NOWHERE, 120 * MS);
    sleep_at(NOWHERE, 2 * MS);
    flush_after(0);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], 1001 * 5000);
    assert_int_equal(times_ns[OTHER][THREAD_STATE_SLEEP], 220 * MS);
    assert_int_equal(times_ns[NOWHERE][THREAD_STATE_SLEEP], 2 * MS);
}

TEST(an_inspection_counts_only_if_the_wait_outlasts_it)
{
    switch_out(NOWHERE, KERNEL_SLEEPING);
    inspect_after(2 * MS);
    switch_in_after(0);
    switch_out(NOWHERE, KERNEL_SLEEPING);
    inspect_after(10 * MS);
    switch_in_after(90 * MS);
    flush_after(0);
    assert_int_equal(times_ns[NOWHERE][THREAD_STATE_SLEEP], 2 * MS);
    assert_int_equal(times_ns[INSPECTED][THREAD_STATE_SLEEP], 100 * MS);
}

TEST(a_thread_that_has_exited_does_not_wait)
{
    sleep_at(FIRST, MS);
    note(PERF_RECORD_EXIT, 0);
    switch_out(NOWHERE, KERNEL_SLEEPING);
    flush_after(SECOND);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], MS);
    assert_int_equal(times_ns[NOWHERE][THREAD_STATE_SLEEP], 0);
}

TEST(a_wait_whose_end_was_lost_stops_counting)
{
    switch_out(FIRST, KERNEL_SLEEPING);
    flush_after(SECOND);
    offcpu_note_gap(&offcpu, now_ns, now_ns);
    snapshot.state = THREAD_STATE_RUNNABLE;
    inspect_after(MS);
    flush_after(SECOND);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], SECOND);
}

TEST(a_wait_whose_start_was_lost_is_found)
{
    sleep_at(FIRST, MS);
    offcpu_note_gap(&offcpu, now_ns, now_ns + 100 * MS);
    inspect_after(200 * MS);
    flush_after(800 * MS);
    assert_int_equal(times_ns[INSPECTED][THREAD_STATE_SLEEP], 900 * MS);
}

TEST(a_wait_stops_counting_if_its_thread_runs_without_records)
{
    switch_out(FIRST, KERNEL_SLEEPING);
    for (int i = 0; i < 200; i++, snapshot.run_count++) {
        inspect_after(0);
        flush_after(SECOND);
    }
    assert_in_range(times_ns[FIRST][THREAD_STATE_SLEEP], SECOND, 61 * SECOND);
}

TEST(only_the_io_waits_of_a_kernel_thread_are_counted)
{
    mappings_release(TAKE(process.mappings));
    sleep_at(FIRST, MS);
    switch_out(FIRST, KERNEL_UNINTERRUPTIBLE);
    switch_in_after(MS);
    flush_after(0);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], 0);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_IO], MS);
}

TEST(event_options_that_do_not_apply_to_offcpu_are_rejected)
{
    static const char *const texts[] = {"offcpu,offcpu:u", "offcpu:k", "offcpu/call-graph=lbr/"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        SCOPED(plan) parsed = {0};
        struct error err;
        assert_false(
            event_spec_parse(texts[i], &(struct event_defaults){&arch_x86_64, 19}, &parsed, &err));
        assert_int_equal(err.kind, ERROR_USAGE);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_wait_is_split_at_its_wake_up),
        FIXTURE_TEST(an_open_wait_is_emitted_every_second),
        FIXTURE_TEST(a_stack_is_the_fallback_only_for_waits_of_similar_length),
        FIXTURE_TEST(an_inspection_counts_only_if_the_wait_outlasts_it),
        FIXTURE_TEST(a_thread_that_has_exited_does_not_wait),
        FIXTURE_TEST(a_wait_whose_end_was_lost_stops_counting),
        FIXTURE_TEST(a_wait_whose_start_was_lost_is_found),
        FIXTURE_TEST(a_wait_stops_counting_if_its_thread_runs_without_records),
        FIXTURE_TEST(only_the_io_waits_of_a_kernel_thread_are_counted),
        FIXTURE_TEST(event_options_that_do_not_apply_to_offcpu_are_rejected),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
