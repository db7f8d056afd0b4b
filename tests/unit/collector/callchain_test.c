#include "tests/unit/collector/built_samples.h"

/* Each function spans ten addresses, so MAIN + 3 is an address in the function MAIN. The functions
 * from SYSCALL on are in the kernel. */
enum {
    MAIN = 10,
    PARENT = 20,
    LEAF = 30,
    OTHER = 40,
    SYSCALL = 50,
    READ = 60,
    COPY = 70,
    END = 80
};
enum {
    X29 = 29,
    X30 = 30,
    ARM64_SP = 31,
    RSP = 7
};

static void start(const struct arch *arch, enum wire_method method, unsigned flags, uint32_t ip)
{
    start_sample(arch, method == WIRE_METHOD_DWARF ? ip : NOT_CODE, 128);
    fixture->sample.ip = ip;
    fixture->event = (struct sampled_event){.method = method, .flags = flags};
    for (uint32_t i = MAIN; i < END; i++) {
        fixture->sites[i].function_start = i / 10 * 10 * 16;
        fixture->addresses[i].binary = i >= SYSCALL ? BINARY_KERNEL : BINARY_PROGRAM;
    }
}

static void set_user_chain(const uint32_t *chain, size_t depth)
{
    fixture->sample.flags |= WIRE_SAMPLE_USER_CHAIN;
    memcpy(fixture->sample.user_chain, chain, depth * sizeof *chain);
    fixture->sample.user_depth = depth;
}

static void set_kernel_chain(const uint32_t *chain, size_t depth)
{
    memcpy(fixture->sample.kernel_chain, chain, depth * sizeof *chain);
    fixture->sample.kernel_depth = depth;
}

static void set_branches(const uint32_t *calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        fixture->sample.branches[i].from = calls[i];
    fixture->sample.branch_count = count;
}

static void lbr_follows_kernel_frames_and_the_leaf(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_LBR, 0, READ + 1);
    set_kernel_chain(ADDRESSES(READ + 1, SYSCALL + 1));
    set_user_chain(ADDRESSES(LEAF + 1, OTHER + 1));
    set_branches(ADDRESSES(PARENT + 1, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, READ + 1, SYSCALL + 1, LEAF + 1, PARENT + 1, MAIN + 1);
    assert_int_equal(fixture->trace.method, WIRE_METHOD_LBR);
    for (size_t i = 0; i < fixture->trace.frames.count; i++)
        assert_int_equal(fixture->trace.frames.items[i].is_return, i == 1);

    fixture->sample.flags &= ~WIRE_SAMPLE_USER_CHAIN;
    fixture->sample.user_depth = 0;
    assert_stack(ENDING_UNVERIFIED, READ + 1, SYSCALL + 1);
}

static void lbr_of_a_user_sample_starts_at_its_ip(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_LBR, WIRE_EVENT_PRECISE, LEAF + 1);
    set_user_chain(ADDRESSES(LEAF + 4, OTHER + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 1);
    set_branches(ADDRESSES(PARENT + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 1, PARENT + 1);
    fixture->event.method = WIRE_METHOD_FP;
    assert_stack(ENDING_UNVERIFIED, LEAF + 1, OTHER + 1);
}

static void arm64_takes_the_link_register_only_when_the_cfi_says_so(void **state)
{
    (void)state;
    start(&arch_arm64, WIRE_METHOD_FP, 0, LEAF + 1);
    set_rule(LEAF + 1, ARM64_SP, 0)->return_address = (struct rule_value){0, RULE_REGISTER, X30};
    set_rule(LEAF + 2, ARM64_SP, 16);
    fixture->sample.registers[X30] = code(PARENT + 1);

    set_user_chain(ADDRESSES(LEAF + 1, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 1, PARENT + 1, MAIN + 1);
    set_user_chain(ADDRESSES(LEAF + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 1, PARENT + 1);
    set_user_chain(ADDRESSES(LEAF + 1, PARENT + 1, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 1, PARENT + 1, MAIN + 1);
    set_user_chain(ADDRESSES(LEAF + 2, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 2, MAIN + 1);
    set_user_chain(ADDRESSES(LEAF + 3, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 3, MAIN + 1);
}

static void arm64_finds_sp_again_after_a_frame_record(void **state)
{
    (void)state;
    start(&arch_arm64, WIRE_METHOD_DWARF, 0, LEAF + 1);
    struct unwind_rule *rule = set_rule(PARENT + 1, ARM64_SP, 48);
    rule->return_address.offset = -40;
    save_register(rule, X29, -48);
    set_outermost(MAIN + 1);
    fixture->sample.registers[X29] = stack_at(0);
    put_word(0, stack_at(64));
    put_word(8, code(PARENT + 1));
    put_word(72, code(MAIN + 1));
    assert_stack(ENDING_COMPLETE, LEAF + 1, PARENT + 1, MAIN + 1);
}

static void arm64_ends_at_a_link_register_of_zero(void **state)
{
    (void)state;
    start(&arch_arm64, WIRE_METHOD_DWARF, 0, MAIN);
    set_rule(MAIN, ARM64_SP, 0)->return_address = (struct rule_value){0, RULE_REGISTER, X30};
    fixture->sample.registers[X30] = WORD_NUMBER(0);
    assert_stack(ENDING_COMPLETE, MAIN);
}

static void skid_within_a_function_replaces_the_leaf(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_FP, WIRE_EVENT_PRECISE, LEAF + 1);
    set_user_chain(ADDRESSES(LEAF + 5, LEAF + 2, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 1, LEAF + 2, MAIN + 1);
}

static void skid_across_a_call_drops_the_callee(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_FP, WIRE_EVENT_PRECISE, PARENT + 1);
    fixture->sites[MAIN + 1].call_target = PARENT * 16;
    set_user_chain(ADDRESSES(LEAF + 3, PARENT + 2, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, PARENT + 1, MAIN + 1);
    set_user_chain(ADDRESSES(LEAF, MAIN + 1)); /* The callee has no frame yet. */
    assert_stack(ENDING_UNVERIFIED, PARENT + 1, MAIN + 1);
}

static void skid_across_a_return_invents_no_call(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_FP, WIRE_EVENT_PRECISE, LEAF + 9);
    fixture->sites[PARENT + 2].call_target = LEAF * 16;
    set_user_chain(ADDRESSES(PARENT + 2, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 9, PARENT + 2, MAIN + 1);
    assert_true(fixture->trace.frames.items[1].is_return);
    set_user_chain(ADDRESSES(PARENT + 5, MAIN + 1));
    assert_stack(ENDING_BAD_DATA, LEAF + 9);
}

static void skid_across_the_kernel_boundary_follows_the_ip(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_FP, WIRE_EVENT_PRECISE, LEAF + 1);
    set_kernel_chain(ADDRESSES(SYSCALL + 1));
    set_user_chain(ADDRESSES(LEAF + 2, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, LEAF + 1, MAIN + 1);
    fixture->sample.ip = SYSCALL + 9;
    fixture->sample.kernel_depth = 0;
    assert_stack(ENDING_UNVERIFIED, SYSCALL + 9, LEAF + 2, MAIN + 1);
    fixture->sample.ip = COPY + 9;
    set_kernel_chain(ADDRESSES(READ + 1, SYSCALL + 1));
    assert_stack(ENDING_BAD_DATA, COPY + 9, LEAF + 2, MAIN + 1);
}

static void skid_without_function_bounds_takes_the_nearer_frame(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_FP, WIRE_EVENT_PRECISE, PARENT + 1);
    fixture->binaries[BINARY_PROGRAM].version = 0;
    set_user_chain(ADDRESSES(PARENT + 3, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, PARENT + 1, MAIN + 1);
    set_user_chain(ADDRESSES(OTHER, PARENT + 2, MAIN + 1));
    assert_stack(ENDING_UNVERIFIED, PARENT + 1, MAIN + 1);
}

static void precise_dwarf_checks_its_first_step(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_DWARF, WIRE_EVENT_PRECISE, LEAF + 1);
    set_rule(LEAF + 1, RSP, 8);
    set_outermost(MAIN + 1);
    set_outermost(OTHER);
    fixture->sites[MAIN + 1].follows_call = TRISTATE_YES;
    fixture->sites[OTHER].follows_call = TRISTATE_NO;
    assert_stack(ENDING_BAD_DATA, LEAF + 1);
    put_word(0, code(OTHER));
    assert_stack(ENDING_BAD_DATA, LEAF + 1);
    put_word(0, code(MAIN + 1));
    assert_stack(ENDING_COMPLETE, LEAF + 1, MAIN + 1);
    fixture->sample.ip = LEAF + 4;
    assert_stack(ENDING_COMPLETE, LEAF + 4, MAIN + 1);
    fixture->sample.copy_bytes = 0;
    assert_stack(ENDING_BAD_DATA, LEAF + 4);
}

static void a_precise_leaf_whose_frame_exceeds_the_copy_is_truncated(void **state)
{
    (void)state;
    start(&arch_x86_64, WIRE_METHOD_DWARF, WIRE_EVENT_PRECISE, LEAF + 1);
    set_rule(LEAF + 1, RSP, 4096);
    assert_stack(ENDING_TRUNCATED, LEAF + 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(lbr_follows_kernel_frames_and_the_leaf),
        FIXTURE_TEST(lbr_of_a_user_sample_starts_at_its_ip),
        FIXTURE_TEST(arm64_takes_the_link_register_only_when_the_cfi_says_so),
        FIXTURE_TEST(arm64_finds_sp_again_after_a_frame_record),
        FIXTURE_TEST(arm64_ends_at_a_link_register_of_zero),
        FIXTURE_TEST(skid_within_a_function_replaces_the_leaf),
        FIXTURE_TEST(skid_across_a_call_drops_the_callee),
        FIXTURE_TEST(skid_across_a_return_invents_no_call),
        FIXTURE_TEST(skid_across_the_kernel_boundary_follows_the_ip),
        FIXTURE_TEST(skid_without_function_bounds_takes_the_nearer_frame),
        FIXTURE_TEST(precise_dwarf_checks_its_first_step),
        FIXTURE_TEST(a_precise_leaf_whose_frame_exceeds_the_copy_is_truncated),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
