#include "tests/unit/collector/built_samples.h"

/* Each function spans ten addresses, so WORK + 3 is an address in the function WORK. */
enum {
    ROOT = 10,
    MAIN = 20,
    ASKER = 30,
    SWITCH = 40,
    WORK = 50,
    LEAF = 60,
    SIGNAL = 70,
    END = 80,
};

static const struct arch *arch;

/* Gives the address the CFI of a function that has set up a frame record. */
static void set_framed(uint32_t address)
{
    int record_bytes = 2 * arch->word_bytes;
    save_register(set_rule(address, arch->fp, record_bytes), arch->fp, -record_bytes);
}

static struct unwind_rule *set_go_rule(uint32_t address, int cfa_offset, enum frame_record record)
{
    fixture->rules[address] = (struct unwind_rule){.hint.record = record};
    return set_rule(address, arch->sp, cfa_offset);
}

static void set_call(uint32_t return_address, uint32_t function)
{
    fixture->sites[return_address].call_target = (uint64_t)function * 16;
}

static void set_tail(const uint32_t *chain, size_t depth)
{
    fixture->sample.flags |= WIRE_SAMPLE_USER_CHAIN | WIRE_SAMPLE_CHAIN_TAIL;
    memcpy(fixture->sample.user_chain, chain, depth * sizeof *chain);
    fixture->sample.user_depth = depth;
}

/* Starts a sample in LEAF, whose record is all that the copy holds. It returns to WORK, whose own
 * record is the next. */
static void start(const struct arch *sampled)
{
    arch = sampled;
    start_sample(arch, LEAF + 1, 2 * arch->word_bytes);
    for (uint32_t i = ROOT; i < END; i++) {
        fixture->sites[i].function_start = (uint64_t)i / 10 * 10 * 16;
        fixture->sites[i].follows_call = TRISTATE_YES;
    }
    set_outermost(ROOT + 1);
    for (uint32_t function = MAIN; function <= LEAF; function += 10)
        set_framed(function + 1);
    fixture->sample.registers[arch->fp] = stack_at(0);
    put_word(0, stack_at(64));
    put_word(arch->word_bytes, code(WORK + 1));
    set_tail(ADDRESSES(MAIN + 1, ROOT + 1));
}

/* Starts a sample in WORK on Go's system stack, to which SWITCH has switched. */
static void start_on_system_stack(enum frame_record record_of_switch)
{
    start(&arch_x86_64);
    fixture->sample.ip = fixture->sample.user_pc = WORK + 1;
    fixture->sample.word_count = 0;
    put_word(8, code(SWITCH + 1));
    for (uint32_t function = MAIN; function <= WORK; function += 10)
        set_go_rule(function + 1, 16, FRAME_RECORD_OWN);
    set_go_rule(SWITCH + 1, 8, record_of_switch)->cfa.how = RULE_UNDEFINED;
}

/* Lets the test change rules that an earlier check has cached. */
static void forget_rules(void)
{
    fixture->binaries[BINARY_PROGRAM].version += 2;
}

static void the_tail_completes_a_truncated_stack(void **state)
{
    (void)state;
    const struct arch *arches[] = {&arch_x86_64, &arch_i386, &arch_arm64};
    for (size_t i = 0; i < COUNT_OF(arches); i++) {
        memset(fixture->rules, 0, sizeof fixture->rules);
        forget_rules();
        start(arches[i]);
        assert_stack(ENDING_COMPLETE, LEAF + 1, WORK + 1, MAIN + 1, ROOT + 1);
        fixture->sample.user_depth = 1;
        assert_stack(ENDING_TRUNCATED, LEAF + 1, WORK + 1, MAIN + 1);
    }
}

static void the_whole_chain_of_an_older_agent_is_no_tail(void **state)
{
    (void)state;
    start(&arch_x86_64);
    set_tail(ADDRESSES(LEAF + 1, WORK + 1, MAIN + 1, ROOT + 1));
    fixture->sample.flags &= ~WIRE_SAMPLE_CHAIN_TAIL;
    assert_stack(ENDING_TRUNCATED, LEAF + 1, WORK + 1);
}

static void the_walk_stops_at_a_function_without_a_record(void **state)
{
    (void)state;
    start(&arch_x86_64);
    fixture->rules[MAIN + 1].cfa.base = arch->sp;
    set_call(ROOT + 1, MAIN);
    assert_stack(ENDING_TRUNCATED, LEAF + 1, WORK + 1, MAIN + 1);
}

static void the_walk_stops_at_an_address_that_follows_no_call(void **state)
{
    (void)state;
    start(&arch_x86_64);
    fixture->sites[MAIN + 1].follows_call = TRISTATE_NO;
    assert_stack(ENDING_TRUNCATED, LEAF + 1, WORK + 1);
}

static void a_walk_from_a_reused_frame_pointer_is_ignored(void **state)
{
    (void)state;
    start(&arch_x86_64);
    fixture->sample.ip = fixture->sample.user_pc = LEAF + 2;
    fixture->sample.copy_bytes = 24;
    fixture->sample.word_count = 0;
    fixture->sample.registers[arch->fp] = WORD_UNKNOWN;
    set_rule(LEAF + 2, arch->sp, 8);
    put_word(0, code(ASKER + 2));
    put_word(8, stack_at(64));
    put_word(16, code(WORK + 1));
    struct unwind_rule *rule = set_rule(ASKER + 2, arch->sp, 16);
    save_register(rule, arch->fp, -16);
    set_call(MAIN + 1, WORK);
    assert_stack(ENDING_TRUNCATED, LEAF + 2, ASKER + 2, WORK + 1);

    forget_rules(); /* Functions that leave the frame pointer alone do no harm. */
    rule->register_count = 0;
    fixture->sample.registers[arch->fp] = stack_at(64);
    assert_stack(ENDING_COMPLETE, LEAF + 2, ASKER + 2, WORK + 1, MAIN + 1, ROOT + 1);
}

static void arm64_cfi_that_counts_from_sp_needs_a_direct_call(void **state)
{
    (void)state;
    start(&arch_arm64);
    fixture->rules[MAIN + 1].cfa.base = arch->sp;
    assert_stack(ENDING_TRUNCATED, LEAF + 1, WORK + 1, MAIN + 1);
    forget_rules();
    set_call(ROOT + 1, MAIN);
    assert_stack(ENDING_COMPLETE, LEAF + 1, WORK + 1, MAIN + 1, ROOT + 1);
}

static void arm64_passes_the_record_of_a_signal_frame(void **state)
{
    (void)state;
    start(&arch_arm64);
    fixture->sample.copy_bytes = 64;
    fixture->sample.word_count = 0;
    put_word(0, stack_at(48));
    put_word(8, code(SIGNAL + 1));
    put_word(24, code(WORK + 1));
    put_word(56, code(WORK + 5)); /* The interrupted link register is stale. */
    struct unwind_rule *rule = set_rule(SIGNAL + 1, arch->sp, 16);
    rule->is_signal_frame = true;
    save_register(rule, arch->fp, 0);
    save_register(rule, arch->sp, 8);
    assert_stack(ENDING_COMPLETE, LEAF + 1, SIGNAL + 1, WORK + 1, MAIN + 1, ROOT + 1);
}

static void a_switch_with_a_record_must_have_been_called(void **state)
{
    (void)state;
    start_on_system_stack(FRAME_RECORD_OWN);
    assert_stack(ENDING_OTHER_STACK, WORK + 1, SWITCH + 1);
    forget_rules();
    set_call(MAIN + 1, SWITCH);
    assert_stack(ENDING_COMPLETE, WORK + 1, SWITCH + 1, MAIN + 1, ROOT + 1);
}

static void the_caller_of_a_switch_without_a_record_is_inferred(void **state)
{
    (void)state;
    start_on_system_stack(FRAME_RECORD_OF_CALLER);
    assert_stack(ENDING_OTHER_STACK, WORK + 1, SWITCH + 1);

    forget_rules();
    set_call(MAIN + 1, ASKER);
    assert_stack(ENDING_COMPLETE, WORK + 1, SWITCH + 1, NOT_CODE, MAIN + 1, ROOT + 1);
    assert_int_equal(fixture->trace.inferred[0].offset, ASKER * 16 + 1);

    forget_rules();
    fixture->rules[WORK + 1].hint.caller_start = (ASKER - WORK) * 16;
    fixture->rules[WORK + 1].hint.caller_return = (ASKER + 4 - WORK) * 16;
    fixture->sites[MAIN + 1].call_target = SITE_NO_OFFSET;
    assert_stack(ENDING_COMPLETE, WORK + 1, SWITCH + 1, NOT_CODE, MAIN + 1, ROOT + 1);
    assert_int_equal(fixture->trace.inferred[0].offset, (ASKER + 4) * 16);

    forget_rules(); /* The goroutine's stack has moved, and another has taken its place. */
    set_call(MAIN + 1, LEAF);
    assert_stack(ENDING_OTHER_STACK, WORK + 1, SWITCH + 1);
}

static void a_second_record_without_a_return_address_is_passed_only_in_go(void **state)
{
    (void)state;
    start_on_system_stack(FRAME_RECORD_OWN);
    fixture->binaries[BINARY_ABSENT].record.kind = CODE_UNKNOWN;
    fixture->addresses[END].binary = BINARY_ABSENT;
    set_tail(ADDRESSES(ASKER + 1, END, MAIN + 1, ROOT + 1));
    set_call(ASKER + 1, SWITCH);
    assert_stack(ENDING_OTHER_STACK, WORK + 1, SWITCH + 1, ASKER + 1);
    forget_rules();
    set_call(MAIN + 1, ASKER);
    assert_stack(ENDING_COMPLETE, WORK + 1, SWITCH + 1, ASKER + 1, MAIN + 1, ROOT + 1);
    forget_rules();
    fixture->rules[ASKER + 1].hint.record = FRAME_RECORD_UNKNOWN;
    set_framed(ASKER + 1);
    assert_stack(ENDING_OTHER_STACK, WORK + 1, SWITCH + 1, ASKER + 1);
}

static void an_unverified_step_keeps_a_continued_stack_from_being_complete(void **state)
{
    (void)state;
    start(&arch_x86_64);
    fixture->addresses[LEAF + 1].binary = BINARY_JIT;
    fixture->addresses[END].binary = BINARY_JIT;
    fixture->sample.registers[0] = code(END); /* The leaf may return through this register. */
    assert_stack(ENDING_UNVERIFIED, LEAF + 1, WORK + 1, MAIN + 1, ROOT + 1);
}

static void the_scheduler_is_not_attached_to_the_goroutine_that_it_left(void **state)
{
    (void)state;
    start_on_system_stack(FRAME_RECORD_STALE);
    set_call(MAIN + 1, SWITCH);
    assert_stack(ENDING_COMPLETE, WORK + 1, SWITCH + 1);
    fixture->sample.ip = fixture->sample.user_pc = SWITCH + 1;
    assert_stack(ENDING_OTHER_STACK, SWITCH + 1);
}

static void records_that_form_a_circle_end(void **state)
{
    (void)state;
    start_on_system_stack(FRAME_RECORD_OWN);
    set_call(MAIN + 1, SWITCH);
    fixture->sample.copy_bytes = 64;
    put_word(0, stack_at(32));
    put_word(32, stack_at(32));
    put_word(40, code(MAIN + 1));
    merge_sample();
    assert_in_range(fixture->trace.frames.count, 3, 8);
    assert_int_equal(fixture->trace.ending, ENDING_OTHER_STACK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(the_tail_completes_a_truncated_stack),
        FIXTURE_TEST(the_whole_chain_of_an_older_agent_is_no_tail),
        FIXTURE_TEST(the_walk_stops_at_a_function_without_a_record),
        FIXTURE_TEST(the_walk_stops_at_an_address_that_follows_no_call),
        FIXTURE_TEST(a_walk_from_a_reused_frame_pointer_is_ignored),
        FIXTURE_TEST(arm64_cfi_that_counts_from_sp_needs_a_direct_call),
        FIXTURE_TEST(arm64_passes_the_record_of_a_signal_frame),
        FIXTURE_TEST(a_switch_with_a_record_must_have_been_called),
        FIXTURE_TEST(the_caller_of_a_switch_without_a_record_is_inferred),
        FIXTURE_TEST(a_second_record_without_a_return_address_is_passed_only_in_go),
        FIXTURE_TEST(an_unverified_step_keeps_a_continued_stack_from_being_complete),
        FIXTURE_TEST(the_scheduler_is_not_attached_to_the_goroutine_that_it_left),
        FIXTURE_TEST(records_that_form_a_circle_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
