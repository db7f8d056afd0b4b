#include "tests/unit/agent/testing.h"

#include "agent/encode/held_sample.h"

#define SP UINT64_C(0x7ffc00000000)
#define SECRET UINT64_C(0x6472307773736170)
#define WHOLE(array) cursor_over(array, sizeof(array))

static struct plan plan;
static struct process process;
static struct scrubbed_sample scrubbed;

static void map_code(uint64_t start, uint64_t end)
{
    mappings_add(&process.mappings, &(struct mapping){start, end});
}

/* Each test starts with a process that has mapped a program and two libraries. */
static int set_up(__attribute__((unused)) void **state)
{
    plan = (struct plan){0};
    process = (struct process){0};
    map_code(0x401000, 0x402000);
    map_code(0x7f0000001000, 0x7f0000002000);
    map_code(0x7f0000005000, 0x7f0000006000);
    return 0;
}

static int tear_down(__attribute__((unused)) void **state)
{
    scrubbed_sample_deinit(&scrubbed);
    mappings_release(process.mappings);
    return 0;
}

static void scrub(const struct arch *arch, uint64_t register_mask, struct record_sample sample)
{
    scrub_sample(&(struct scrubber){&plan, arch},
                 &(struct plan_event){.attr.sample_regs_user = register_mask},
                 &(struct record){.sample = sample}, &process, &scrubbed);
}

/* Scrubs a stack copy, checks how many words were kept, and returns those words. */
static const struct scrubbed_word *scrub_stack(const struct arch *arch, uint64_t sp,
                                               struct cursor stack, size_t expected_count)
{
    unsigned perf_sp = arch == &arch_arm64 ? 31 : 7;
    scrub(arch, UINT64_C(1) << perf_sp,
          (struct record_sample){.registers = cursor_over(&sp, sizeof sp), .stack = stack});
    assert_int_equal(scrubbed.stack.list.count, expected_count);
    return scrubbed.stack.list.items;
}

TEST(only_code_and_stack_addresses_are_kept)
{
    uint64_t stack[] = {SECRET,         0x401000, 0x402000,  7,       0x7f0000003000,
                        0x7f0000005fff, SP + 64,  SP - 4096, SP + GIB};
    const struct scrubbed_word *words = scrub_stack(&arch_x86_64, SP, WHOLE(stack), 3);
    assert_int_equal(words[0].position, 1);
    assert_int_equal(words[1].position, 5);
    assert_int_equal(words[1].kind, WIRE_WORD_CODE);
    assert_int_equal(words[2].position, 6);
    assert_int_equal(words[2].kind, WIRE_WORD_STACK);
}

TEST(an_unaligned_stack_address_is_kept_only_as_the_sp_of_a_signal_frame)
{
    uint64_t stack[] = {SP + 65, SP + 64, SP + 67, 0, 0x401001, SP + 68, 0x401002, SP + 69};
    static const uint32_t expected[] = {1, 4, 5, 6};
    const struct scrubbed_word *words =
        scrub_stack(&arch_x86_64, SP, WHOLE(stack), COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(words[i].position, expected[i]);
}

TEST(an_executable_stack_is_not_code_but_the_next_mapping_is)
{
    map_code(SP - 0x1000, SP + 0x1000);
    map_code(SP + 0x2000, SP + 0x3000);
    uint64_t stack[] = {SP - 8, SP + 0x2000};
    const struct scrubbed_word *words = scrub_stack(&arch_x86_64, SP, WHOLE(stack), 2);
    assert_null(words[0].mapping);
    assert_non_null(words[1].mapping);
}

TEST(a_mapping_within_the_copy_is_stale_once_it_holds_stack_data)
{
    map_code(SP + 0x1000, SP + 0x2000);
    static uint64_t stack[0x3000 / 8] = {SP + 0x1800, [0x2800 / 8] = 0x401000};
    assert_non_null(scrub_stack(&arch_x86_64, SP, WHOLE(stack), 2)[0].mapping);

    stack[0x1800 / 8] = SP + 0x27f8;
    const struct scrubbed_word *words = scrub_stack(&arch_x86_64, SP, WHOLE(stack), 3);
    assert_null(words[0].mapping);
    assert_non_null(words[2].mapping);
}

TEST(signed_return_addresses_lose_their_signature_however_wide_it_is)
{
    static const unsigned address_bits[] = {39, 42, 48, 52};
    for (size_t i = 0; i < COUNT_OF(address_bits); i++) {
        uint64_t top = UINT64_C(1) << address_bits[i], signature = (UINT64_C(1) << 55) - top;
        mappings_release(TAKE(process.mappings));
        map_code(0x401000, 0x402000);
        map_code(top - GIB, top - GIB + 0x1000);
        uint64_t stack[] = {signature | 0x401010, signature | (top - GIB)};
        const struct scrubbed_word *words = scrub_stack(&arch_arm64, top - MIB, WHOLE(stack), 2);
        assert_int_equal(words[0].value, 0x401010);
        assert_int_equal(words[1].value, top - GIB);
    }
}

TEST(words_of_a_32_bit_process_have_four_bytes)
{
    uint32_t stack[] = {0x74786574, 0x401234, 0xffd00010};
    const struct scrubbed_word *words = scrub_stack(&arch_i386, 0xffd00000, WHOLE(stack), 2);
    assert_int_equal(words[0].value, 0x401234);
    assert_int_equal(words[1].position, 2);
}

static void assert_same_words(const struct scrubbed_words *a, const struct scrubbed_words *b)
{
    assert_int_equal(a->list.count, b->list.count);
    assert_memory_equal(a->list.items, b->list.items, a->list.count * sizeof *a->list.items);
}

TEST(a_held_sample_unpacks_to_what_was_scrubbed)
{
    uint64_t chain[] = {PERF_CONTEXT_USER, 0x401000, 0x401020, SECRET};
    uint64_t registers[] = {SECRET, 3, SP + 16, SP, 0x401000}; /* ax, bx, bp, sp and ip. */
    uint64_t stack[] = {SECRET, 0x401010, SP + 24, SECRET};
    SCOPED_BUFFER held = {0};
    SCOPED(scrubbed_sample) unpacked = {0};
    for (int is_raw = 0; is_raw <= 1; is_raw++) {
        plan.keeps_raw_stacks = is_raw;
        scrub(&arch_x86_64, 0x1c3,
              (struct record_sample){
                  .chain = WHOLE(chain), .registers = WHOLE(registers), .stack = WHOLE(stack)});
        held_sample_pack(&scrubbed, &held);
        held_sample_unpack(&held, process.mappings, &unpacked);
        assert_int_equal(unpacked.header.sp, SP);
        assert_int_equal(unpacked.user_chain.count, 2);
        assert_int_equal(unpacked.registers.list.count, is_raw ? 3 : 2);
        assert_same_words(&unpacked.registers, &scrubbed.registers);
        assert_same_words(&unpacked.stack, &scrubbed.stack);
        assert_int_equal(unpacked.raw_stack.left, is_raw ? sizeof stack : 0);
        assert_int_equal(memmem(held.data, held.size, stack, sizeof *stack) != NULL, is_raw);
    }

    held_sample_unpack(&held, NULL, &unpacked); /* The code has been unmapped meanwhile. */
    assert_int_equal(unpacked.stack.list.count, 1);
    assert_int_equal(unpacked.stack.list.items[0].value, SP + 24);
}

/* Scrubs a DWARF sample whose pc is 0x401000, and checks the tail of its chain. */
static void check_tail(uint64_t fp, struct cursor stack, struct cursor chain, struct cursor tail)
{
    uint64_t registers[] = {fp, SP, 0x401000}; /* bp, sp and ip. */
    struct record_sample sample = {.chain = chain, .registers = WHOLE(registers), .stack = stack};
    scrub_sample(&(struct scrubber){&plan, &arch_x86_64},
                 &(struct plan_event){.method = WIRE_METHOD_DWARF, .attr.sample_regs_user = 0x1c0},
                 &(struct record){.sample = sample}, &process, &scrubbed);
    const unsigned flags = WIRE_SAMPLE_USER_CHAIN | WIRE_SAMPLE_CHAIN_TAIL;
    assert_int_equal(scrubbed.header.parts & flags, tail.left > 0 ? flags : 0);
    assert_int_equal(scrubbed.user_chain.count * sizeof(uint64_t), tail.left);
    assert_memory_equal(scrubbed.user_chain.items, tail.at, tail.left);
}

#define WORDS(...) WHOLE(((uint64_t[]){__VA_ARGS__}))
#define CHAIN(...) WORDS(PERF_CONTEXT_USER, 0x401000, __VA_ARGS__)
#define NO_TAIL ((struct cursor){0})

TEST(beside_a_stack_copy_only_the_callers_outside_it_are_kept)
{
    struct cursor stack = WORDS(SECRET, SP + 24, 0x401010, SP + GIB, 0x401020);
    check_tail(SP + 8, stack, CHAIN(0x401010, 0x401020, 0x401030, 0x401040),
               WORDS(0x401030, 0x401040));
    check_tail(SP + 8, stack, CHAIN(0x401010, 0x401020), NO_TAIL);
    check_tail(SP + GIB, stack, CHAIN(0x401030), WORDS(0x401030));
    check_tail(SP + 32, stack, CHAIN(0x401030), WORDS(0x401030)); /* Half a record is copied. */
}

TEST(a_tail_holds_no_word_of_data)
{
    struct cursor stack = WORDS(SECRET, SECRET);
    check_tail(SP + GIB, stack, CHAIN(SECRET, 0x401030), NO_TAIL);
    check_tail(SP + GIB, stack, CHAIN(0x401030, SECRET), WORDS(0x401030));
    check_tail(SP + GIB, stack, CHAIN(0x401030, SP + 8, SECRET, 0x401040), WORDS(0x401030));
    check_tail(SP + GIB, stack, CHAIN(0x401030, SECRET, 0x401040), WORDS(0x401030, 0, 0x401040));
    map_code(SP, SP + 4096); /* On an executable stack, its addresses are still no callers. */
    check_tail(SP + GIB, stack, CHAIN(SP + 8), NO_TAIL);
}

TEST(a_chain_that_contradicts_the_stack_copy_has_no_tail)
{
    struct cursor stack = WORDS(SP + GIB, 0x401010, 0);
    check_tail(SP, stack, CHAIN(0x401011, 0x401020), NO_TAIL);
    check_tail(SP, stack, WORDS(PERF_CONTEXT_USER, 0x401001, 0x401010, 0x401020), NO_TAIL);
}

TEST(a_frame_record_just_below_the_copy_is_passed_over)
{
    struct cursor stack = WORDS(SECRET, SP + GIB, 0x401010);
    check_tail(SP - 16, stack, CHAIN(SECRET, 0x401010, 0x401020), WORDS(0x401020));
    assert_int_equal(scrubbed.registers.list.items[0].value, SP + 8);
    check_tail(SP - 16, stack, CHAIN(SECRET, 0x401011, 0x401020), NO_TAIL);
    assert_int_equal(scrubbed.registers.list.items[0].value, SP - 16);
}

TEST(registers_from_before_an_exec_are_dropped_even_if_they_point_into_the_new_code)
{
    uint64_t registers[] = {SP, 0x401000}, stack[] = {0}; /* sp and ip. */
    struct plan_event event = {.attr = {.sample_regs_user = 0x180, .sample_stack_user = 8}};
    struct record record = {.sample = {.ip = UINT64_MAX - MIB, .registers = WHOLE(registers)}};
    process.is_starting = true;
    scrub_sample(&(struct scrubber){&plan, &arch_x86_64}, &event, &record, &process, &scrubbed);
    assert_false(scrubbed.header.parts & WIRE_SAMPLE_USER_PC);
    record.sample.stack = WHOLE(stack);
    scrub_sample(&(struct scrubber){&plan, &arch_x86_64}, &event, &record, &process, &scrubbed);
    assert_true(scrubbed.header.parts & WIRE_SAMPLE_USER_PC);
}

TEST(a_stack_in_a_programs_own_data_does_not_hide_its_code)
{
    static struct binary program = {.references = 1};
    mappings_add(&process.mappings, &(struct mapping){SP - MIB, SP + MIB, .binary = &program});
    const struct scrubbed_word *words = scrub_stack(&arch_arm64, SP, WORDS(SP + 16, SP - MIB), 2);
    assert_int_equal(words[0].kind, WIRE_WORD_STACK);
    assert_int_equal(words[1].kind, WIRE_WORD_CODE);
}

TEST(the_vector_filter_equals_the_plain_one)
{
    uint64_t seed = 2, passed = 0;
    for (int round = 0; round < 2000; round++) {
        struct scrub_range ranges[3];
        for (size_t i = 0; i < COUNT_OF(ranges); i++)
            ranges[i] = (struct scrub_range){next_random(&seed) >> (round % 20),
                                             next_random(&seed) >> (next_random(&seed) % 64)};
        struct scrub_filter filter = {
            round % 2 ? UINT64_MAX : UINT64_MAX >> 16, {ranges[0], ranges[1]}, ranges[2]};
        uint64_t words[SCRUB_BLOCK_WORDS];
        for (size_t i = 0; i < COUNT_OF(words); i++) /* Each word is near a range's edge. */
            words[i] =
                ranges[i % 3].start + (i % 2) * ranges[i % 3].size + next_random(&seed) % 3 - 1;
        const uint8_t *bytes = (const uint8_t *)words;
        uint64_t plain = scrub_filter_block_plain(&filter, bytes, COUNT_OF(words), 8);
        assert_int_equal(scrub_filter_block(&filter, bytes, COUNT_OF(words), 8), plain);
        passed |= plain;
    }
    assert_int_equal(passed, UINT64_MAX);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(only_code_and_stack_addresses_are_kept),
        FIXTURE_TEST(an_unaligned_stack_address_is_kept_only_as_the_sp_of_a_signal_frame),
        FIXTURE_TEST(an_executable_stack_is_not_code_but_the_next_mapping_is),
        FIXTURE_TEST(a_mapping_within_the_copy_is_stale_once_it_holds_stack_data),
        FIXTURE_TEST(signed_return_addresses_lose_their_signature_however_wide_it_is),
        FIXTURE_TEST(words_of_a_32_bit_process_have_four_bytes),
        FIXTURE_TEST(a_held_sample_unpacks_to_what_was_scrubbed),
        FIXTURE_TEST(beside_a_stack_copy_only_the_callers_outside_it_are_kept),
        FIXTURE_TEST(a_tail_holds_no_word_of_data),
        FIXTURE_TEST(a_chain_that_contradicts_the_stack_copy_has_no_tail),
        FIXTURE_TEST(a_frame_record_just_below_the_copy_is_passed_over),
        FIXTURE_TEST(
            registers_from_before_an_exec_are_dropped_even_if_they_point_into_the_new_code),
        FIXTURE_TEST(a_stack_in_a_programs_own_data_does_not_hide_its_code),
        FIXTURE_TEST(the_vector_filter_equals_the_plain_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
