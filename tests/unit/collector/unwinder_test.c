#include <dwarf.h>

#include "collector/unwind/expression.h"
#include "tests/unit/collector/built_samples.h"

enum {
    LEAF = 1,
    CALLER,
    START,
    TRAMPOLINE,
    DATA,
    SYSCALL,
    ENTRY
};
enum {
    RDI = 5,
    R8 = 8,
    R9 = 9,
    RBP = 6,
    RSP = 7
};

static void build_three_frames(const struct arch *arch)
{
    unsigned word = arch->word_bytes;
    start_sample(arch, LEAF, 16 * word);
    set_rule(LEAF, arch->sp, 2 * (int)word);
    set_rule(CALLER, arch->sp, 4 * (int)word);
    set_outermost(START);
    put_word(word, code(CALLER));
    put_word(5 * word, code(START));
}

static void follows_rules_with_either_word_size(void **state)
{
    build_three_frames(&arch_x86_64);
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
    assert_false(fixture->trace.frames.items[0].is_return);
    assert_true(fixture->trace.frames.items[1].is_return);
    fixture_teardown(state);
    fixture_setup(state);
    build_three_frames(&arch_i386);
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
}

static void caches_rules_until_the_files_of_the_binary_change(void **state)
{
    (void)state;
    build_three_frames(&arch_x86_64);
    merge_sample();
    merge_sample();
    assert_int_equal(fixture->inspector_calls, 1);
    fixture->binaries[BINARY_PROGRAM].version = 7;
    set_outermost(CALLER);
    assert_stack(ENDING_COMPLETE, LEAF, CALLER);
}

static void reports_why_a_stack_ends(void **state)
{
    (void)state;
    build_three_frames(&arch_x86_64);
    fixture->sample.copy_bytes = 40;
    assert_stack(ENDING_TRUNCATED, LEAF, CALLER);
    fixture->sample.copy_bytes = 128;
    fixture->sample.word_count = 1;
    assert_stack(ENDING_SCRUBBED, LEAF, CALLER);
    put_word(40, stack_at(64));
    assert_stack(ENDING_BAD_DATA, LEAF, CALLER);
    fixture->addresses[CALLER].binary = BINARY_ABSENT;
    assert_stack(ENDING_NO_BINARY, LEAF, CALLER);
    fixture->addresses[CALLER].binary = BINARY_JIT;
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF, CALLER);
}

static void follows_a_long_jump_whose_buffer_was_scrubbed(void **state)
{
    (void)state;
    build_three_frames(&arch_x86_64);
    struct unwind_rule *rule = set_rule(LEAF, RDI, 0);
    rule->return_address = (struct rule_value){0, RULE_REGISTER, R9};
    fixture->sample.registers[R9] = code(CALLER);
    rule->registers[rule->register_count++] = (struct rule_register){{0, RULE_REGISTER, R8}, RSP};
    fixture->sample.registers[R8] = stack_at(16);
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
}

static void keeps_a_register_that_the_epilogue_has_restored(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 128);
    save_register(set_rule(LEAF, RSP, 8), RBP, -16);
    set_rule(CALLER, RBP, 16);
    set_outermost(START);
    fixture->sample.registers[RBP] = stack_at(32);
    put_word(0, code(CALLER));
    put_word(40, code(START));
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
}

static void follows_frame_pointers_only_to_return_addresses(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 128);
    set_outermost(START);
    fixture->sites[DATA].follows_call = TRISTATE_NO;
    fixture->sample.registers[RBP] = stack_at(16);
    put_word(16, stack_at(48));
    put_word(24, code(CALLER));
    put_word(56, code(START));
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
    fixture->sample.words[2] = code(DATA);
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF, CALLER);
    fixture->sample.words[0] = stack_at(16);
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF, CALLER);
}

static void an_inferred_rule_must_lead_to_just_after_a_call(void **state)
{
    (void)state;
    build_three_frames(&arch_x86_64);
    fixture->rules[LEAF].source = RULE_FROM_CODE;
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
    fixture->sites[DATA].follows_call = TRISTATE_NO;
    fixture->binaries[BINARY_PROGRAM].version += 2;
    fixture->sample.words[0] = code(DATA);
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF);
    fixture->sample.words[0] = WORD_NUMBER(0);
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF);
}

static void a_guessed_step_is_dropped_unless_the_next_steps_confirm_it(void **state)
{
    (void)state;
    build_three_frames(&arch_x86_64);
    fixture->rules[LEAF].source = RULE_GUESSED;
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
    fixture->sample.word_count = 1;
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF);
}

static void a_guessed_step_does_not_end_at_a_call_of_another_function(void **state)
{
    (void)state;
    build_three_frames(&arch_x86_64);
    fixture->rules[LEAF].source = RULE_GUESSED;
    fixture->sites[CALLER].call_target = 4096;
    fixture->sites[CALLER].calls_cfi = true;
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF);
}

static void cfi_that_misses_the_return_address_gives_way_to_the_code(void **state)
{
    (void)state;
    build_three_frames(&arch_x86_64);
    set_rule(LEAF, RSP, 8);
    assert_stack(ENDING_SCRUBBED, LEAF);
    set_rule(DATA, RSP, 16)->source = RULE_FROM_CODE;
    fixture->inferred_like[LEAF] = DATA;
    fixture->binaries[BINARY_PROGRAM].version += 2;
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
    unsigned calls = fixture->inspector_calls;
    merge_sample();
    assert_int_equal(fixture->inspector_calls, calls);
}

static void finds_a_cfa_that_cfi_keeps_in_the_red_zone(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 256);
    *set_rule(LEAF, RSP, 0) = (struct unwind_rule){
        .cfa = {.how = RULE_EXPRESSION, .operation_count = 3},
        .return_address = {-8, RULE_AT_CFA},
        .operation_count = 3,
        .operations = {{-8, 0, DW_OP_breg7}, {0, 0, DW_OP_deref}, {8, 0, DW_OP_plus_uconst}},
    };
    set_rule(CALLER, RSP, 32);
    set_outermost(START);
    put_word(32, stack_at(200));
    put_word(128, code(CALLER));
    put_word(160, code(START));
    assert_stack(ENDING_OTHER_STACK, LEAF);
    put_word(64, stack_at(128));
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
}

/* A leaf in generated code, with the record at offset 128 and two callers. */
static void build_generated_frames(void)
{
    start_sample(&arch_x86_64, LEAF, 256);
    fixture->addresses[LEAF].binary = fixture->addresses[CALLER].binary = BINARY_JIT;
    fixture->addresses[DATA].binary = BINARY_JIT;
    set_outermost(START);
    fixture->sample.registers[RBP] = stack_at(128);
    put_word(128, stack_at(192));
    put_word(136, code(CALLER));
    put_word(200, code(START));
}

static void a_record_is_verified_only_if_no_return_address_lies_below_it(void **state)
{
    (void)state;
    build_generated_frames();
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
    fixture->sites[ENTRY].follows_call = TRISTATE_NO;
    fixture->binaries[BINARY_PROGRAM].version += 2;
    put_word(40, code(ENTRY));
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
    fixture->sample.registers[R8] = code(DATA);
    assert_stack(ENDING_UNVERIFIED, LEAF, CALLER, START);
    fixture->sample.registers[R8] = WORD_UNKNOWN;
    put_word(24, code(DATA));
    assert_stack(ENDING_UNVERIFIED, LEAF, CALLER, START);
}

static void does_not_skip_compiled_java_methods_to_reach_the_interpreter(void **state)
{
    (void)state;
    build_generated_frames();
    put_word(16, stack_at(128));
    put_word(24, code(DATA));
    assert_stack(ENDING_UNVERIFIED, LEAF, CALLER, START);
    put_word(120, stack_at(144));
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF);
}

static void does_not_skip_compiled_code_that_leaves_the_frame_pointer_alone(void **state)
{
    (void)state;
    build_generated_frames();
    fixture->addresses[CALLER].binary = BINARY_PROGRAM;
    save_register(set_rule(CALLER, RBP, 16), RBP, -16);
    set_rule(ENTRY, RSP, 112);
    put_word(40, code(ENTRY));
    assert_stack(ENDING_COMPLETE, LEAF, CALLER, START);
    put_word(24, code(ENTRY));
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF);
}

static void does_not_skip_the_caller_of_a_prologue(void **state)
{
    (void)state;
    build_generated_frames();
    put_word(0, stack_at(128));
    put_word(8, code(DATA));
    assert_stack(ENDING_NO_UNWIND_INFO, LEAF);

    /* At a function's entry, the stack pointer is 8 more than a multiple of 16. */
    start_sample(&arch_x86_64, LEAF, 256);
    fixture->sample.sp += 8;
    fixture->sample.registers[RBP] = stack_at(128);
    put_word(0, code(DATA));
    put_word(128, code(START));
    assert_stack(ENDING_UNVERIFIED, LEAF, DATA, START);
}

static void keeps_the_interrupted_frame_under_an_alternate_stack(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 256);
    set_rule(LEAF, RSP, 8);
    struct unwind_rule *rule = set_rule(TRAMPOLINE, RSP, 0);
    *rule = (struct unwind_rule){
        .cfa = {.how = RULE_EXPRESSION, .operation_count = 2},
        .return_address = {.how = RULE_AT_EXPRESSION, .first_operation = 2, .operation_count = 1},
        .is_signal_frame = true,
        .operation_count = 3,
        .operations = {{160, 0, DW_OP_breg7}, {0, 0, DW_OP_deref}, {168, 0, DW_OP_breg7}},
    };
    put_word(0, code(TRAMPOLINE));
    put_word(176, code(CALLER));
    assert_stack(ENDING_OTHER_STACK, LEAF, TRAMPOLINE, CALLER);
    assert_false(fixture->trace.frames.items[2].is_return);
}

static void stops_at_a_rule_that_does_not_move_the_stack_pointer(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 64);
    set_rule(LEAF, RSP, 8);
    set_rule(CALLER, RSP, 0);
    put_word(0, code(CALLER));
    assert_stack(ENDING_BAD_DATA, LEAF, CALLER);
}

static void puts_kernel_frames_above_user_frames(void **state)
{
    (void)state;
    build_three_frames(&arch_x86_64);
    fixture->addresses[SYSCALL].binary = fixture->addresses[ENTRY].binary = BINARY_KERNEL;
    fixture->sample.ip = fixture->sample.kernel_chain[0] = SYSCALL;
    fixture->sample.kernel_chain[1] = ENTRY;
    fixture->sample.kernel_depth = 2;
    assert_stack(ENDING_COMPLETE, SYSCALL, ENTRY, LEAF, CALLER, START);
    assert_false(fixture->trace.frames.items[2].is_return);
    fixture->sample.user_pc = NOT_CODE;
    assert_stack(ENDING_UNVERIFIED, SYSCALL, ENTRY);
}

static struct frame_state state_of_sample(void)
{
    struct frame_state frame = {.sample = &fixture->sample, .pc = code(LEAF)};
    memcpy(frame.registers, fixture->sample.registers, sizeof frame.registers);
    frame.registers[RSP] = stack_at(0);
    return frame;
}

#define OP(atom, operand) ((struct rule_operation){operand, 0, DW_OP_##atom})
#define EVALUATE(frame, ...)                                           \
    expression_evaluate(frame, (struct rule_operation[]){__VA_ARGS__}, \
                        COUNT_OF(((struct rule_operation[]){__VA_ARGS__})))

static void evaluates_the_plt_expression(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 64);
    struct frame_state frame = state_of_sample();
    for (unsigned byte = 0; byte < 16; byte++) {
        frame.pc.value = 0x1020 + byte;
        struct word cfa = EVALUATE(&frame, OP(breg7, 8), OP(breg16, 0), OP(lit15, 0), OP(and, 0),
                                   OP(lit11, 0), OP(ge, 0), OP(lit3, 0), OP(shl, 0), OP(plus, 0));
        assert_int_equal(cfa.value, STACK_BASE + (byte >= 11 ? 16 : 8));
    }
}

static void treats_a_scrubbed_value_as_unknown(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 128);
    put_word(56, stack_at(96));
    struct frame_state frame = state_of_sample();
    const struct rule_operation by_count[] = {OP(breg7, 8), OP(breg9, 0), OP(lit8, 0),
                                              OP(mul, 0),   OP(plus, 0),  OP(deref, 0)};
    assert_false(expression_evaluate(&frame, by_count, COUNT_OF(by_count)).known);
    assert_int_equal(frame.unknown_reason, ENDING_SCRUBBED);
    frame.registers[R9] = WORD_NUMBER(6);
    assert_int_equal(expression_evaluate(&frame, by_count, COUNT_OF(by_count)).value,
                     STACK_BASE + 96);
}

static void evaluates_stack_operations_and_branches(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 0);
    struct frame_state frame = state_of_sample();
    assert_int_equal(
        EVALUATE(&frame, OP(lit1, 0), OP(lit7, 0), OP(lit9, 0), OP(rot, 0), OP(minus, 0)).value,
        -6);
    assert_int_equal(EVALUATE(&frame, OP(lit2, 0), OP(consts, -8), OP(swap, 0), OP(div, 0)).value,
                     -4);
    assert_int_equal(EVALUATE(&frame, OP(lit5, 0), OP(lit1, 0), OP(bra, 4), OP(neg, 0)).value, 5);
    assert_int_equal(EVALUATE(&frame, OP(lit5, 0), OP(lit0, 0), OP(bra, 4), OP(neg, 0)).value, -5);
}

static void rejects_broken_expressions(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, LEAF, 0);
    struct frame_state frame = state_of_sample();
    assert_false(EVALUATE(&frame, OP(plus, 0)).known);
    assert_false(EVALUATE(&frame, OP(lit1, 0), OP(skip, 1)).known);
    assert_false(EVALUATE(&frame, OP(lit1, 0), OP(skip, 0)).known);
    assert_false(EVALUATE(&frame, OP(lit1, 0), OP(lit0, 0), OP(div, 0)).known);
    assert_false(EVALUATE(&frame, OP(lit1, 0), OP(pick, -1)).known);
    assert_int_equal(frame.unknown_reason, ENDING_BAD_DATA);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(follows_rules_with_either_word_size),
        FIXTURE_TEST(caches_rules_until_the_files_of_the_binary_change),
        FIXTURE_TEST(reports_why_a_stack_ends),
        FIXTURE_TEST(follows_a_long_jump_whose_buffer_was_scrubbed),
        FIXTURE_TEST(keeps_a_register_that_the_epilogue_has_restored),
        FIXTURE_TEST(follows_frame_pointers_only_to_return_addresses),
        FIXTURE_TEST(an_inferred_rule_must_lead_to_just_after_a_call),
        FIXTURE_TEST(a_guessed_step_is_dropped_unless_the_next_steps_confirm_it),
        FIXTURE_TEST(a_guessed_step_does_not_end_at_a_call_of_another_function),
        FIXTURE_TEST(cfi_that_misses_the_return_address_gives_way_to_the_code),
        FIXTURE_TEST(finds_a_cfa_that_cfi_keeps_in_the_red_zone),
        FIXTURE_TEST(a_record_is_verified_only_if_no_return_address_lies_below_it),
        FIXTURE_TEST(does_not_skip_compiled_java_methods_to_reach_the_interpreter),
        FIXTURE_TEST(does_not_skip_compiled_code_that_leaves_the_frame_pointer_alone),
        FIXTURE_TEST(does_not_skip_the_caller_of_a_prologue),
        FIXTURE_TEST(keeps_the_interrupted_frame_under_an_alternate_stack),
        FIXTURE_TEST(stops_at_a_rule_that_does_not_move_the_stack_pointer),
        FIXTURE_TEST(puts_kernel_frames_above_user_frames),
        FIXTURE_TEST(evaluates_the_plt_expression),
        FIXTURE_TEST(treats_a_scrubbed_value_as_unknown),
        FIXTURE_TEST(evaluates_stack_operations_and_branches),
        FIXTURE_TEST(rejects_broken_expressions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
