#include "tests/unit/agent/testing.h"

#include "agent/encode/held_sample.h"
#include "agent/perf/event_spec.h"
#include "agent/pipeline/offcpu.h"
#include "shared/base/clock.h"

#define MS ((uint64_t)NS_PER_MS)
#define SECOND ((uint64_t)NS_PER_S)
#define SP UINT64_C(0x7ffc00000000)
#define SECRET UINT64_C(0x6472307773736170)

enum {
    TID = 10,
    KERNEL_TID = 5010,
    KERNEL_SLEEPING = 1,
    KERNEL_UNINTERRUPTIBLE = 2,
};

/* Each stands for a stack, and is its ip. */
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
static struct offcpu *offcpu;
static struct wait_snapshot snapshot;
static uint64_t now_ns, times_ns[PLACE_COUNT][THREAD_STATE_COUNT];

static const struct thread *find_thread(void *context, uint32_t pid, uint32_t tid)
{
    (void)context, (void)pid, (void)tid;
    return &thread;
}

static void add_up(void *context, const struct record *record, const struct thread *who,
                   enum thread_state state)
{
    (void)context, (void)who;
    times_ns[record->sample.ip][state] += record->sample.period;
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
    plan = (struct plan){.arch = "x86_64"};
    event = (struct plan_event){.offcpu = {.state = {0, 4}, .tid = {4, 4}, .woken_tid = {0, 4}}};
    process = (struct process){TID, 1, 1};
    mappings_add(&process.mappings, &(struct mapping){0x401000, 0x402000});
    thread = (struct thread){&process, TID, 1};
    snapshot = (struct wait_snapshot){THREAD_STATE_SLEEP, .pc = INSPECTED};
    now_ns = 100 * SECOND;
    memset(times_ns, 0, sizeof times_ns);
    offcpu = offcpu_create(&(struct offcpu_setup){&plan, &event, &system, find_thread, add_up});
    return 0;
}

static int tear_down(__attribute__((unused)) void **state)
{
    offcpu_destroy(offcpu);
    mappings_release(process.mappings);
    return 0;
}

static void note(uint32_t type, uint16_t misc)
{
    assert_true(offcpu_add_switch(offcpu, &(struct record){type, misc, TID, TID, now_ns}));
}

static void switch_out(enum place place, uint32_t kernel_state)
{
    uint32_t raw[] = {kernel_state, KERNEL_TID};
    struct record_sample sample = {place, .raw = cursor_over(raw, sizeof raw)};
    if (place != NOWHERE)
        offcpu_add_stack(
            offcpu, &(struct record){PERF_RECORD_SAMPLE, 0, TID, TID, now_ns, .sample = sample});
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

static void settle_after(uint64_t length_ns)
{
    offcpu_settle(offcpu, now_ns += length_ns);
}

static void inspect_after(uint64_t length_ns)
{
    offcpu_inspect(offcpu, now_ns += length_ns);
}

TEST(a_wait_is_split_at_its_wake_up)
{
    uint32_t woken = KERNEL_TID;
    switch_out(FIRST, KERNEL_UNINTERRUPTIBLE);
    offcpu_add_wakeup(offcpu, &(struct record){.time_ns = now_ns + 7 * MS,
                                               .sample.raw = cursor_over(&woken, sizeof woken)});
    switch_in_after(10 * MS);
    switch_out(OTHER, 0);
    switch_in_after(5 * MS);
    settle_after(SECOND);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_IO], 7 * MS);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_RUNNABLE], 3 * MS);
    assert_int_equal(times_ns[OTHER][THREAD_STATE_RUNNABLE], 5 * MS);
}

TEST(an_open_wait_is_passed_on_as_it_goes)
{
    switch_out(FIRST, KERNEL_SLEEPING);
    for (uint64_t seconds = 1; seconds <= 100; seconds++) {
        inspect_after(0);
        settle_after(SECOND);
        assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], seconds * SECOND);
    }
    switch_in_after(MS);
    settle_after(SECOND);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], 100 * SECOND + MS);
}

TEST(a_stack_stands_in_only_for_waits_of_similar_length)
{
    for (int i = 0; i < 1000; i++)
        sleep_at(i % 100 == 50 ? FIRST : NOWHERE, 5000);
    sleep_at(OTHER, 100 * MS);
    sleep_at(NOWHERE, 5000);
    sleep_at(NOWHERE, 120 * MS);
    sleep_at(NOWHERE, 2 * MS);
    settle_after(0);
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
    settle_after(0);
    assert_int_equal(times_ns[NOWHERE][THREAD_STATE_SLEEP], 2 * MS);
    assert_int_equal(times_ns[INSPECTED][THREAD_STATE_SLEEP], 100 * MS);
}

TEST(a_thread_that_has_exited_does_not_wait)
{
    sleep_at(FIRST, MS);
    note(PERF_RECORD_EXIT, 0);
    switch_out(NOWHERE, KERNEL_SLEEPING);
    settle_after(SECOND);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], MS);
    assert_int_equal(times_ns[NOWHERE][THREAD_STATE_SLEEP], 0);
}

TEST(a_wait_whose_end_was_lost_stops_counting)
{
    switch_out(FIRST, KERNEL_SLEEPING);
    settle_after(SECOND);
    offcpu_note_gap(offcpu, now_ns, now_ns);
    snapshot.state = THREAD_STATE_RUNNABLE;
    inspect_after(MS);
    settle_after(SECOND);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], SECOND);
}

TEST(a_wait_whose_start_was_lost_is_found)
{
    sleep_at(FIRST, MS);
    offcpu_note_gap(offcpu, now_ns, now_ns + 100 * MS);
    inspect_after(200 * MS);
    settle_after(800 * MS);
    assert_int_equal(times_ns[INSPECTED][THREAD_STATE_SLEEP], 900 * MS);
}

TEST(a_thread_that_runs_unseen_stops_counting)
{
    switch_out(FIRST, KERNEL_SLEEPING);
    for (int i = 0; i < 200; i++, snapshot.run_count++) {
        inspect_after(0);
        settle_after(SECOND);
    }
    assert_in_range(times_ns[FIRST][THREAD_STATE_SLEEP], SECOND, 61 * SECOND);
}

TEST(a_kernel_thread_does_not_sleep_but_may_wait_for_io)
{
    mappings_release(TAKE(process.mappings));
    sleep_at(FIRST, MS);
    switch_out(FIRST, KERNEL_UNINTERRUPTIBLE);
    switch_in_after(MS);
    settle_after(0);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_SLEEP], 0);
    assert_int_equal(times_ns[FIRST][THREAD_STATE_IO], MS);
}

TEST(a_held_sample_keeps_only_addresses)
{
    SCOPED(sample_holder) holder = {&arch_x86_64, 0x1c3}; /* ax, bx, bp, sp and ip. */
    uint64_t chain[] = {PERF_CONTEXT_USER, 0x401000, 0x401020, SECRET};
    uint64_t registers[] = {SECRET, 3, SP + 16, SP, 0x401000};
    uint64_t stack[] = {SECRET, 0x401010, SP + 24, SECRET};
    SCOPED_BUFFER held = {0};
    held_sample_pack(&holder,
                     &(struct record_sample){.chain = cursor_over(chain, sizeof chain),
                                             .registers = cursor_over(registers, sizeof registers),
                                             .stack = cursor_over(stack, sizeof stack)},
                     process.mappings, &held);
    assert_null(memmem(held.data, held.size, stack, sizeof *stack));

    struct record_sample sample = held_sample_unpack(&holder, &held);
    registers[0] = RECORD_UNKNOWN_REGISTER;
    stack[0] = stack[3] = 0;
    assert_int_equal(sample.chain.left, sizeof chain - sizeof *chain);
    assert_memory_equal(sample.registers.at, registers, sizeof registers);
    assert_int_equal(sample.stack.left, sizeof stack);
    assert_memory_equal(sample.stack.at, stack, sizeof stack);
}

TEST(spellings_that_make_no_sense_for_a_wait_are_refused)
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

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_wait_is_split_at_its_wake_up),
        CASE(an_open_wait_is_passed_on_as_it_goes),
        CASE(a_stack_stands_in_only_for_waits_of_similar_length),
        CASE(an_inspection_counts_only_if_the_wait_outlasts_it),
        CASE(a_thread_that_has_exited_does_not_wait),
        CASE(a_wait_whose_end_was_lost_stops_counting),
        CASE(a_wait_whose_start_was_lost_is_found),
        CASE(a_thread_that_runs_unseen_stops_counting),
        CASE(a_kernel_thread_does_not_sleep_but_may_wait_for_io),
        CASE(a_held_sample_keeps_only_addresses),
        CASE(spellings_that_make_no_sense_for_a_wait_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
