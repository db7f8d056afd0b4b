#include "tests/unit/agent/testing.h"

#include "agent/encode/scrub.h"

#define SP UINT64_C(0x7ffc00000000)

static struct mappings *map_program(void)
{
    struct mappings *mappings = NULL;
    mappings_add(&mappings, &(struct mapping){0x401000, 0x402000});
    mappings_add(&mappings, &(struct mapping){0x7f0000001000, 0x7f0000002000});
    mappings_add(&mappings, &(struct mapping){0x7f0000005000, 0x7f0000006000});
    return mappings;
}

TEST(only_code_and_stack_addresses_are_kept)
{
    struct mappings *mappings = map_program();
    struct scrubber scrubber;
    scrubber_init(&scrubber, &arch_x86_64, mappings, SP, (struct cursor){0});
    uint64_t stack[] = {0x6472307773736170, 0x401000, 0x402000,  7,       0x7f0000003000,
                        0x7f0000005fff,     SP + 64,  SP - 4096, SP + GIB};
    struct scrub_word words[COUNT_OF(stack)];
    assert_int_equal(scrubber_scan(&scrubber, cursor_over(stack, sizeof stack), words), 3);
    assert_int_equal(words[0].position, 1);
    assert_int_equal(words[1].position, 5);
    assert_non_null(words[1].mapping);
    assert_int_equal(words[2].position, 6);
    assert_null(words[2].mapping);
    mappings_release(mappings);
}

TEST(an_unaligned_stack_address_is_kept_only_as_the_sp_of_a_signal_frame)
{
    struct mappings *mappings = map_program();
    struct scrubber scrubber;
    scrubber_init(&scrubber, &arch_x86_64, mappings, SP, (struct cursor){0});
    uint64_t stack[] = {SP + 65, SP + 64, SP + 67, 0, 0x401001, SP + 68, 0x401002, SP + 69};
    static const uint32_t expected[] = {1, 4, 5, 6};
    struct scrub_word words[COUNT_OF(stack)];
    assert_int_equal(scrubber_scan(&scrubber, cursor_over(stack, sizeof stack), words),
                     COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(words[i].position, expected[i]);
    mappings_release(mappings);
}

TEST(an_executable_stack_is_not_code_but_the_next_mapping_is)
{
    struct mappings *mappings = map_program();
    mappings_add(&mappings, &(struct mapping){SP - 0x1000, SP + 0x1000});
    mappings_add(&mappings, &(struct mapping){SP + 0x2000, SP + 0x3000});
    struct scrubber scrubber;
    struct scrub_word word;
    scrubber_init(&scrubber, &arch_x86_64, mappings, SP, (struct cursor){0});
    assert_true(scrubber_keep(&scrubber, SP - 8, &word));
    assert_null(word.mapping);
    assert_true(scrubber_keep(&scrubber, SP + 0x2000, &word));
    assert_non_null(word.mapping);
    mappings_release(mappings);
}

TEST(a_mapping_within_the_copy_is_stale_once_it_holds_stack_data)
{
    struct mappings *mappings = map_program();
    mappings_add(&mappings, &(struct mapping){SP + 0x1000, SP + 0x2000});
    static uint64_t stack[0x3000 / 8] = {SP + 0x1800, [0x2800 / 8] = 0x401000};
    static struct scrub_word words[COUNT_OF(stack)];
    struct cursor copy = cursor_over(stack, sizeof stack);
    struct scrubber scrubber;
    scrubber_init(&scrubber, &arch_x86_64, mappings, SP, copy);
    assert_int_equal(scrubber_scan(&scrubber, copy, words), 2);
    assert_non_null(words[0].mapping);

    stack[0x1800 / 8] = SP + 0x27f8;
    scrubber_init(&scrubber, &arch_x86_64, mappings, SP, copy);
    assert_int_equal(scrubber_scan(&scrubber, copy, words), 3);
    assert_null(words[0].mapping);
    assert_non_null(words[2].mapping);
    mappings_release(mappings);
}

TEST(signed_return_addresses_lose_their_signature_however_wide_it_is)
{
    static const unsigned address_bits[] = {39, 42, 48, 52};
    for (size_t i = 0; i < COUNT_OF(address_bits); i++) {
        uint64_t top = UINT64_C(1) << address_bits[i], signature = (UINT64_C(1) << 55) - top;
        struct mappings *mappings = NULL;
        mappings_add(&mappings, &(struct mapping){0x401000, 0x402000});
        mappings_add(&mappings, &(struct mapping){top - GIB, top - GIB + 0x1000});
        struct scrubber scrubber;
        scrubber_init(&scrubber, &arch_arm64, mappings, top - MIB, (struct cursor){0});
        uint64_t stack[] = {signature | 0x401010, signature | (top - GIB)};
        struct scrub_word words[COUNT_OF(stack)];
        assert_int_equal(scrubber_scan(&scrubber, cursor_over(stack, sizeof stack), words), 2);
        assert_int_equal(words[0].value, 0x401010);
        assert_int_equal(words[1].value, top - GIB);
        mappings_release(mappings);
    }
}

TEST(words_of_a_32_bit_process_have_four_bytes)
{
    struct mappings *mappings = map_program();
    struct scrubber scrubber;
    scrubber_init(&scrubber, &arch_i386, mappings, 0xffd00000, (struct cursor){0});
    uint32_t stack[] = {0x74786574, 0x401234, 0xffd00010};
    struct scrub_word words[COUNT_OF(stack)];
    assert_int_equal(scrubber_scan(&scrubber, cursor_over(stack, sizeof stack), words), 2);
    assert_int_equal(words[0].value, 0x401234);
    assert_int_equal(words[1].position, 2);
    mappings_release(mappings);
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
        for (size_t i = 0; i < COUNT_OF(words); i++) /* At and beside the ranges' edges. */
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
        cmocka_unit_test(only_code_and_stack_addresses_are_kept),
        cmocka_unit_test(an_unaligned_stack_address_is_kept_only_as_the_sp_of_a_signal_frame),
        cmocka_unit_test(an_executable_stack_is_not_code_but_the_next_mapping_is),
        cmocka_unit_test(a_mapping_within_the_copy_is_stale_once_it_holds_stack_data),
        cmocka_unit_test(signed_return_addresses_lose_their_signature_however_wide_it_is),
        cmocka_unit_test(words_of_a_32_bit_process_have_four_bytes),
        cmocka_unit_test(the_vector_filter_equals_the_plain_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
