#include "tests/unit/agent/testing.h"

#include "agent/perf/event_spec.h"
#include "agent/perf/streams.h"

static const struct event_defaults defaults = {&arch_arm64, 499, WIRE_METHOD_DWARF,
                                               EVENT_MAX_STACK_BYTES};

TEST(each_event_has_its_own_rate_and_call_graph)
{
    SCOPED(plan) plan = {0};
    struct error err;
    assert_true(event_spec_parse("cpu-clock,page-faults/period=100,call-graph=fp/:u,"
                                 "cycles/freq=99,stack-size=1001,name=hot/k",
                                 &defaults, &plan, &err));
    assert_int_equal(plan.events.count, 3);
    const struct plan_event *clock = plan.events.items, *faults = clock + 1, *hot = clock + 2;

    assert_string_equal(clock->name, "cpu-clock");
    assert_int_equal(clock->attr.sample_freq, 499);
    assert_int_equal(clock->attr.sample_stack_user, EVENT_MAX_STACK_BYTES);
    assert_true(!clock->attr.exclude_callchain_user && !clock->attr.exclude_kernel);

    assert_string_equal(faults->name, "page-faults:u");
    assert_int_equal(faults->method, WIRE_METHOD_FP);
    assert_int_equal(faults->attr.sample_period, 100);
    assert_false(faults->attr.sample_type & (PERF_SAMPLE_PERIOD | PERF_SAMPLE_STACK_USER));
    assert_int_equal(faults->attr.sample_regs_user, 1 << arch_arm64.lr);
    assert_true(faults->attr.exclude_kernel && !faults->attr.exclude_callchain_user);

    assert_string_equal(hot->name, "hot");
    assert_int_equal(hot->attr.type, PERF_TYPE_HARDWARE);
    assert_int_equal(hot->attr.sample_stack_user, 1008);
    assert_true(hot->attr.exclude_user);
}

TEST(the_members_of_a_group_are_events_with_its_modifiers_added)
{
    SCOPED(plan) plan = {0};
    struct error err;
    assert_true(event_spec_parse("{cycles:pp,faults/period=9,call-graph=fp/}:u,{cs},cpu-clock",
                                 &defaults, &plan, &err));
    static const char *const names[] = {"cycles:ppu", "faults:u", "cs", "cpu-clock"};
    assert_int_equal(plan.events.count, COUNT_OF(names));
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_string_equal(plan.events.items[i].name, names[i]);
        assert_int_equal(plan.events.items[i].attr.exclude_kernel, i < 2);
    }
}

TEST(mistakes_are_usage_errors_that_say_what_to_write)
{
    static const char *const cases[][2] = {
        {"cpu-clok", "did you mean 'cpu-clock'"},
        {"cs,", "stray comma"},
        {"{cs,faults", "write a group as"},
        {"{cs,{faults}}", "write a group as"},
        {"{cs,faults}:S", "'S' is not a modifier"},
        {"faults/period=1", "closing '/'"},
        {"faults/period/", "needs a value"},
        {"faults/rate=1/", "unknown term 'rate'"},
        {"faults/call-graph=x/", "dwarf, fp, lbr or none"},
        {"faults/stack-size=1M/", "65528"},
        {"cpu-clock/period=1/", "10000"},
        {"cycles:z", "'z' is not a modifier"},
        {"cs,cs", "/name=NAME/"},
        {"cycles:pppp", "is ppp"},
        {"cs/call-graph=dwarf,defer/", "fp,defer"},
        {"cyclez:pp", "did you mean 'cycles'"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        SCOPED(plan) plan = {0};
        struct error err;
        assert_false(event_spec_parse(cases[i][0], &defaults, &plan, &err));
        assert_int_equal(err.kind, ERROR_USAGE);
        if (!strstr(err.text, cases[i][1]))
            fail_msg("%s gave: %s", cases[i][0], err.text);
    }
}

TEST(a_ring_holds_a_quarter_second_and_sixteen_records_within_its_budget)
{
    struct perf_event_attr attr = {.freq = true, .sample_stack_user = EVENT_MAX_STACK_BYTES};
    attr.sample_freq = 19;
    assert_int_equal(stream_ring_bytes(&attr, 16 * MIB), MIB);
    attr.sample_freq = 499;
    assert_int_equal(stream_ring_bytes(&attr, 16 * MIB), 8 * MIB);
    assert_int_equal(stream_ring_bytes(&attr, 3 * MIB), 2 * MIB);
}

TEST(a_ring_wakes_the_sampler_later_only_if_a_quarter_second_still_fits)
{
    struct perf_event_attr attr = {.freq = true, .sample_stack_user = EVENT_MAX_STACK_BYTES};
    for (uint64_t hz = 1; hz <= 128; hz++) {
        attr.sample_freq = hz;
        size_t size = stream_ring_bytes(&attr, 16 * MIB);
        assert_int_equal(stream_wake_bytes(&attr, size), size / 2);
        assert_true(size / 2 >= hz / 4 * 64 * KIB);
        assert_int_equal(stream_wake_bytes(&attr, size / 2), size / 8);
    }
    attr.sample_freq = 499;
    assert_int_equal(stream_wake_bytes(&attr, 8 * MIB), 2 * MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_event_has_its_own_rate_and_call_graph),
        cmocka_unit_test(the_members_of_a_group_are_events_with_its_modifiers_added),
        cmocka_unit_test(mistakes_are_usage_errors_that_say_what_to_write),
        cmocka_unit_test(a_ring_holds_a_quarter_second_and_sixteen_records_within_its_budget),
        cmocka_unit_test(a_ring_wakes_the_sampler_later_only_if_a_quarter_second_still_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
