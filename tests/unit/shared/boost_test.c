#include "shared/wire/boost.h"
#include "tests/unit/shared/check.h"

static struct error err;

static struct buffer pack_example(uint32_t hz, int64_t duration_ms, enum boost_status status)
{
    SCOPED(boost) boost = {7, hz, duration_ms};
    ARRAY_PUSH(boost.services, string_copy("web.service"));
    ARRAY_PUSH(boost.labels, (struct boost_label){string_copy("region"), string_copy("eu")});
    struct buffer out = {0};
    boost_pack(&boost, &(struct boost_answer){status, 99, "why"}, &out);
    return out;
}

static bool reads(const void *bytes, size_t size, struct boost *boost, struct boost_answer *answer)
{
    AUTO_FREE void *exact = memory_copy(bytes, size); /* ASan then sees a read past the end. */
    SCOPED(document) doc = {0};
    if (!document_parse(&doc, exact, size, &err))
        return false;
    *answer = boost_read_answer(&doc);
    return boost_read(boost, &doc, &err);
}

TEST(a_boost_and_its_answer_come_back)
{
    SCOPED_BUFFER out = pack_example(499, 30000, BOOST_CAPPED);
    SCOPED(boost) boost = {0};
    struct boost_answer answer = {0};
    assert_true(reads(out.data, out.size, &boost, &answer));
    assert_int_equal(boost.id, 7);
    assert_int_equal(boost.hz, 499);
    assert_int_equal(boost.duration_ms, 30000);
    ARRAY_EACH (service, boost.services)
        assert_string_equal(*service, "web.service");
    ARRAY_EACH (label, boost.labels) {
        assert_string_equal(label->key, "region");
        assert_string_equal(label->value, "eu");
    }
    assert_int_equal(boost.services.count + boost.labels.count, 2);
    assert_int_equal(answer.status, BOOST_CAPPED);
    assert_int_equal(answer.hz, 99);
    assert_string_equal(answer.reason, "why");
}

TEST(the_reader_bounds_the_rate_the_duration_and_the_status)
{
    SCOPED_BUFFER out = pack_example(UINT32_MAX, INT64_MAX, BOOST_CANCELLED + 1);
    SCOPED(boost) boost = {0};
    struct boost_answer answer = {0};
    assert_true(reads(out.data, out.size, &boost, &answer));
    assert_int_equal(boost.hz, BOOST_MAX_HZ);
    assert_int_equal(boost.duration_ms, BOOST_MAX_DURATION_MS);
    assert_int_equal(answer.status, BOOST_UNABLE);
}

TEST(every_truncation_fails_and_no_changed_byte_escapes_the_bounds)
{
    SCOPED_BUFFER out = pack_example(499, 30000, BOOST_BOOSTED);
    struct boost_answer answer;
    for (size_t at = 0; at < out.size; at++) {
        SCOPED(boost) truncated = {0};
        assert_false(reads(out.data, at, &truncated, &answer));
        for (unsigned i = 0; i < 256; i++, out.data[at]++) {
            SCOPED(boost) boost = {0};
            if (!reads(out.data, out.size, &boost, &answer))
                continue;
            assert_in_range(boost.id, 1, UINT32_MAX);
            assert_in_range(boost.hz, 0, BOOST_MAX_HZ);
            assert_in_range(boost.duration_ms, 0, BOOST_MAX_DURATION_MS);
            assert_in_range(answer.status, 0, BOOST_CANCELLED);
        }
    }
}

TEST(a_selection_of_the_wrong_type_does_not_select_everything)
{
    SCOPED_BUFFER out = {0};
    pack_map(&out, 2);
    pack_uint_field(&out, "boost", 7);
    pack_string_field(&out, "services", "web.service");
    SCOPED(boost) boost = {0};
    assert_false(reads(out.data, out.size, &boost, &(struct boost_answer){0}));
    assert_contains(err.text, "wrong type");
}

int main(void)
{
    return RUN_TESTS(
        cmocka_unit_test(a_boost_and_its_answer_come_back),
        cmocka_unit_test(the_reader_bounds_the_rate_the_duration_and_the_status),
        cmocka_unit_test(every_truncation_fails_and_no_changed_byte_escapes_the_bounds),
        cmocka_unit_test(a_selection_of_the_wrong_type_does_not_select_everything));
}
