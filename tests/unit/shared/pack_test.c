#include "shared/wire/pack.h"
#include "shared/wire/wire.h"
#include "tests/unit/shared/check.h"

static struct error err;

static bool parses(const void *bytes, size_t size)
{
    /* An exact copy lets ASan see a read past the end. */
    AUTO_FREE void *exact = memory_copy(bytes, size);
    SCOPED(document) doc = {0};
    return document_parse(&doc, exact, size, &err);
}

/* Starts a map with one key, whose value the caller appends. */
static struct buffer start_map(void)
{
    struct buffer out = {0};
    pack_map(&out, 1);
    pack_string(&out, "k");
    return out;
}

TEST(fields_come_back_and_absent_ones_are_empty)
{
    SCOPED_BUFFER out = {0};
    pack_map(&out, 7);
    pack_uint_field(&out, "big", UINT64_MAX);
    pack_int_field(&out, "small", INT64_MIN);
    pack_bool_field(&out, "on", true);
    pack_string_field(&out, "text", "caf\xe9");
    pack_string_field(&out, "nil", NULL);
    pack_bytes_field(&out, "bytes", "a\0b", 3);
    pack_string(&out, "row");
    pack_array(&out, 1);
    pack_uint(&out, 5);

    SCOPED(document) doc = {0};
    assert_true(document_parse(&doc, out.data, out.size, &err));
    assert_int_equal(DOCUMENT_GET(uint, &doc, "big"), UINT64_MAX);
    assert_int_equal(DOCUMENT_GET(int, &doc, "big"), INT64_MAX);
    assert_int_equal(DOCUMENT_GET(int, &doc, "small"), INT64_MIN);
    assert_true(DOCUMENT_GET(bool, &doc, "on"));
    assert_string_equal(DOCUMENT_GET(string, &doc, "text"), "caf\\xe9");
    assert_int_equal(DOCUMENT_GET(bytes, &doc, "bytes").left, 3);
    assert_memory_equal(DOCUMENT_GET(bytes, &doc, "bytes").at, "a\0b", 3);
    assert_int_equal(DOCUMENT_AT(uint, &doc, document_field(&doc, "row"), 0), 5);

    assert_int_equal(DOCUMENT_AT(uint, &doc, document_field(&doc, "row"), 1), 0);
    assert_int_equal(DOCUMENT_GET(uint, &doc, "bi"), 0);
    assert_int_equal(DOCUMENT_GET(length, &doc, "nil"), 0);
    assert_string_equal(DOCUMENT_GET(string, &doc, "absent"), "");
    assert_false(doc.mistyped);
    assert_int_equal(DOCUMENT_GET(uint, &doc, "small"), 0);
    assert_true(doc.mistyped);
}

#define VALUE(literal)               \
    {                                \
        literal, sizeof(literal) - 1 \
    }

TEST(every_encoding_parses_and_no_truncation_does)
{
    static const struct {
        const char *bytes;
        size_t size;
    } values[] = {
        VALUE("\x7f"),
        VALUE("\xe0"),
        VALUE("\xc0"),
        VALUE("\xc3"),
        VALUE("\x80"),
        VALUE("\x90"),
        VALUE("\xa2xy"),
        VALUE("\xd9\1x"),
        VALUE("\xda\0\1x"),
        VALUE("\xdb\0\0\0\1x"),
        VALUE("\xc4\1x"),
        VALUE("\xc5\0\1x"),
        VALUE("\xc6\0\0\0\1x"),
        VALUE("\xc7\1tx"),
        VALUE("\xc8\0\1tx"),
        VALUE("\xc9\0\0\0\1tx"),
        VALUE("\xcawxyz"),
        VALUE("\xcbstuvwxyz"),
        VALUE("\xccz"),
        VALUE("\xcdyz"),
        VALUE("\xcewxyz"),
        VALUE("\xcfstuvwxyz"),
        VALUE("\xd0z"),
        VALUE("\xd1yz"),
        VALUE("\xd2wxyz"),
        VALUE("\xd3stuvwxyz"),
        VALUE("\xd4tz"),
        VALUE("\xd5tyz"),
        VALUE("\xd6twxyz"),
        VALUE("\xd7tstuvwxyz"),
        VALUE("\xd8tklmnopqrstuvwxyz"),
        VALUE("\x92\1\2"),
        VALUE("\xdc\0\1\1"),
        VALUE("\xdd\0\0\0\1\1"),
        VALUE("\x81\1\2"),
        VALUE("\xde\0\1\1\2"),
        VALUE("\xdf\0\0\0\1\1\2"),
    };
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        SCOPED_BUFFER out = start_map();
        buffer_append(&out, values[i].bytes, values[i].size);
        for (size_t size = 0; size <= out.size; size++)
            assert_int_equal(parses(out.data, size), size == out.size);
        buffer_append_byte(&out, 0);
        assert_false(parses(out.data, out.size));
    }
}

TEST(only_a_map_is_a_document)
{
    assert_false(parses("\x90", 1));
    assert_false(parses("\x81\xa1k\xc1", 4)); /* The one byte that MessagePack never uses. */
}

TEST(a_declared_count_is_not_believed)
{
    assert_false(parses("\x81\xa1k\xdd\xff\xff\xff\xff", 8));
    assert_contains(err.text, "cut short");
}

TEST(nesting_is_limited)
{
    for (int levels = WIRE_MAX_NESTING; levels <= WIRE_MAX_NESTING + 1; levels++) {
        SCOPED_BUFFER out = start_map();
        for (int i = 1; i < levels; i++)
            pack_array(&out, 1);
        pack_uint(&out, 0);
        assert_int_equal(parses(out.data, out.size), levels == WIRE_MAX_NESTING);
    }
}

TEST(the_number_of_values_is_limited)
{
    for (size_t total = WIRE_MAX_VALUES; total <= WIRE_MAX_VALUES + 1; total++) {
        SCOPED_BUFFER out = start_map();
        size_t items = total - 3; /* The map, its key and the array count as three. */
        pack_array(&out, items);
        for (size_t i = 0; i < items; i++)
            buffer_append_byte(&out, 0);
        assert_int_equal(parses(out.data, out.size), total == WIRE_MAX_VALUES);
    }
}

TEST(a_long_string_is_cut)
{
    SCOPED_BUFFER out = start_map();
    buffer_append(&out, "\xda\xff\xff", 3);
    buffer_printf(&out, "%065535d", 0);
    SCOPED(document) doc = {0};
    assert_true(document_parse(&doc, out.data, out.size, &err));
    assert_int_equal(strlen(DOCUMENT_GET(string, &doc, "k")), WIRE_MAX_STRING_BYTES);
}

int main(void)
{
    return RUN_TESTS(
        cmocka_unit_test(fields_come_back_and_absent_ones_are_empty),
        cmocka_unit_test(every_encoding_parses_and_no_truncation_does),
        cmocka_unit_test(only_a_map_is_a_document),
        cmocka_unit_test(a_declared_count_is_not_believed), cmocka_unit_test(nesting_is_limited),
        cmocka_unit_test(the_number_of_values_is_limited), cmocka_unit_test(a_long_string_is_cut));
}
