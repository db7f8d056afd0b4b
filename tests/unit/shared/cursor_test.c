#include "shared/base/buffer.h"
#include "shared/base/cursor.h"
#include "tests/unit/shared/check.h"

TEST(integers_are_little_endian)
{
    struct cursor c = cursor_over("\1\2\3\4\5\6\7\10\11\12\13\14\15\16\17", 15);
    assert_int_equal(cursor_u8(&c), 0x01);
    assert_int_equal(cursor_u16(&c), 0x0302);
    assert_int_equal(cursor_u32(&c), 0x07060504);
    assert_int_equal(cursor_u64(&c), 0x0f0e0d0c0b0a0908);
    assert_false(c.failed || c.left);
}

TEST(failure_sticks_and_yields_zeroes)
{
    struct cursor c = cursor_over("abc", 4);
    assert_int_equal(cursor_u64(&c), 0);
    assert_int_equal(cursor_u8(&c), 0);
    assert_int_equal(cursor_varint(&c), 0);
    assert_string_equal(cursor_string(&c), "");
    assert_true(cursor_split(&c, 0).failed);
}

TEST(sizes_that_overflow_are_refused)
{
    const uint8_t bytes[16] = {0};
    struct cursor c = cursor_over(bytes, sizeof bytes);
    assert_true(cursor_from(c, UINT64_MAX).failed);
    assert_false(cursor_from(c, sizeof bytes).failed);
    assert_null(cursor_take_array(&c, (UINT64_C(1) << 61) + 1, 8));
}

TEST(varints_of_every_width_come_back_and_no_truncation_does)
{
    for (unsigned bit = 0; bit < 64; bit++) {
        const uint64_t values[] = {UINT64_C(1) << bit, (UINT64_C(2) << bit) - 1};
        for (size_t i = 0; i < COUNT_OF(values); i++) {
            SCOPED_BUFFER bytes = {0};
            buffer_append_varint(&bytes, values[i]);
            assert_int_equal(bytes.size, bit / 7 + 1);
            for (size_t size = 0; size <= bytes.size; size++) {
                struct cursor c = cursor_over(bytes.data, size);
                struct cursor other = c;
                assert_int_equal(cursor_varint(&c), size == bytes.size ? values[i] : 0);
                assert_int_equal(cursor_irregular_varint(&other),
                                 size == bytes.size ? values[i] : 0);
                assert_int_equal(c.failed, size < bytes.size);
            }
        }
    }
}

TEST(irregular_varints_read_like_plain_ones)
{
    SCOPED_BUFFER bytes = {0};
    for (uint64_t i = 0; i < 1000; i++)
        buffer_append_varint(&bytes, i * 0x9e3779b97f4a7c15 >> i * 7 % 64);
    struct cursor plain = cursor_over(bytes.data, bytes.size), irregular = plain;
    while (plain.left > 0) {
        assert_int_equal(cursor_irregular_varint(&irregular), cursor_varint(&plain));
        assert_int_equal(irregular.left, plain.left);
    }
}

TEST(an_endless_varint_fails)
{
    struct cursor c = cursor_over("\x80\x80\x80\x80\x80\x80\x80\x80\x80\x80\x01", 11);
    cursor_varint(&c);
    assert_true(c.failed);
}

TEST(zigzag_alternates_signs)
{
    const int64_t numbers[] = {0, -1, 1, -2, INT64_MAX, INT64_MIN};
    const uint64_t encoded[] = {0, 1, 2, 3, UINT64_MAX - 1, UINT64_MAX};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        assert_int_equal(zigzag_encode((uint64_t)numbers[i]), encoded[i]);
        assert_int_equal(zigzag_decode(encoded[i]), numbers[i]);
    }
}

TEST(an_index_stays_below_its_limit)
{
    struct cursor c = cursor_over("\4\5", 2);
    assert_int_equal(cursor_index(&c, 5), 4);
    assert_int_equal(cursor_index(&c, 5), 0);
    assert_true(c.failed);
}

TEST(a_string_needs_its_terminator)
{
    struct cursor c = cursor_over("one\0two", 7);
    assert_string_equal(cursor_string(&c), "one");
    assert_string_equal(cursor_string(&c), "");
    assert_true(c.failed);
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(integers_are_little_endian),
                     cmocka_unit_test(failure_sticks_and_yields_zeroes),
                     cmocka_unit_test(sizes_that_overflow_are_refused),
                     cmocka_unit_test(varints_of_every_width_come_back_and_no_truncation_does),
                     cmocka_unit_test(irregular_varints_read_like_plain_ones),
                     cmocka_unit_test(an_endless_varint_fails),
                     cmocka_unit_test(zigzag_alternates_signs),
                     cmocka_unit_test(an_index_stays_below_its_limit),
                     cmocka_unit_test(a_string_needs_its_terminator));
}
