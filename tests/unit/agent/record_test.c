#include "tests/unit/agent/testing.h"

#include "agent/model/record.h"

static const struct perf_event_attr every_field = {
    .sample_type = PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME |
                   PERF_SAMPLE_ADDR | PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_CPU |
                   PERF_SAMPLE_PERIOD | PERF_SAMPLE_READ | PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_RAW |
                   PERF_SAMPLE_BRANCH_STACK | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
    .read_format = PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_ID,
    .branch_sample_type = PERF_SAMPLE_BRANCH_HW_INDEX,
    .sample_regs_user = 0x180,
    .sample_id_all = true,
};

static uint64_t pair(uint32_t first, uint32_t second)
{
    return (uint64_t)second << 32 | first;
}

/* Writes the record's header over the first word, which the caller has reserved for it. */
static struct cursor finish(struct buffer *bytes, uint32_t type, uint16_t misc)
{
    memcpy(bytes->data, &(struct perf_event_header){type, misc, (uint16_t)bytes->size},
           sizeof(struct perf_event_header));
    return cursor_over(bytes->data, bytes->size);
}

static void build_full_sample(struct buffer *bytes)
{
    APPEND_WORDS(bytes, 0, 9, 0x401000, pair(10, 11), 12345, 0xadd, 9, 8, 1, 777);
    APPEND_WORDS(bytes, 2, 100, 5, 9, 6, 10);                   /* A group of two counters. */
    APPEND_WORDS(bytes, 2, PERF_CONTEXT_USER, 0x401000);        /* The chain. */
    APPEND_WORDS(bytes, pair(12, 0), 0);                        /* Raw data. */
    APPEND_WORDS(bytes, 1, 31, 0x10, 0x20, 0);                  /* One branch. */
    APPEND_WORDS(bytes, PERF_SAMPLE_REGS_ABI_64, 0x7000, 0x40); /* Registers. */
    APPEND_WORDS(bytes, 24, 0xa, 0xb, 0xdead, 16);              /* The stack. */
}

TEST(a_sample_with_every_field_is_read)
{
    SCOPED_BUFFER bytes = {0};
    build_full_sample(&bytes);
    struct record record;
    assert_true(record_parse(&every_field, finish(&bytes, PERF_RECORD_SAMPLE, 0), &record));
    assert_int_equal(record.pid, 10);
    assert_int_equal(record.tid, 11);
    assert_int_equal(record.time_ns, 12345);
    assert_int_equal(record.sample.ip, 0x401000);
    assert_int_equal(record.sample.period, 777);
    assert_int_equal(record.sample.read.left, 48);
    assert_int_equal(record.sample.chain.left, 16);
    assert_int_equal(record.sample.branch_hw_index, 31);
    assert_int_equal(cursor_u64(&record.sample.branches), 0x10);
    assert_int_equal(cursor_u64(&record.sample.registers), 0x7000);
    assert_int_equal(record.sample.stack.left, 16);
    assert_int_equal(cursor_u64(&record.sample.stack), 0xa);
}

TEST(every_truncation_is_rejected)
{
    SCOPED_BUFFER bytes = {0};
    build_full_sample(&bytes);
    struct record record;
    while (--bytes.size >= sizeof(struct perf_event_header))
        assert_false(record_parse(&every_field, finish(&bytes, PERF_RECORD_SAMPLE, 0), &record));
}

TEST(a_kernel_thread_has_no_registers_or_stack_and_a_fixed_period_is_the_weight)
{
    struct perf_event_attr attr = {.sample_type = PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
                                   .sample_regs_user = 0xff,
                                   .sample_period = 100};
    SCOPED_BUFFER bytes = {0};
    APPEND_WORDS(&bytes, 0, PERF_SAMPLE_REGS_ABI_NONE, 0);
    struct record record;
    assert_true(record_parse(&attr, finish(&bytes, PERF_RECORD_SAMPLE, 0), &record));
    assert_int_equal(record.sample.registers.left + record.sample.stack.left, 0);
    assert_int_equal(record.sample.period, 100);
}

TEST(a_mapping_has_an_inode_or_a_build_id_and_takes_its_time_from_the_trailer)
{
    SCOPED_BUFFER bytes = {0};
    APPEND_WORDS(&bytes, 0, pair(10, 11), 0x1000, 0x2000, 0x500, pair(4, 0x04030201), 42, 0, 5);
    buffer_append(&bytes, "/bin/sh", 8);
    APPEND_WORDS(&bytes, pair(10, 11), 999, 1, 2, 3, 4);
    struct record record;
    assert_true(record_parse(&every_field, finish(&bytes, PERF_RECORD_MMAP2, 0), &record));
    assert_int_equal(record.type, PERF_RECORD_MMAP);
    assert_int_equal(record.time_ns, 999);
    assert_int_equal(record.mapping.end, 0x3000);
    assert_int_equal(record.mapping.inode, 42);
    assert_string_equal(record.mapping.path, "/bin/sh");

    assert_true(record_parse(
        &every_field, finish(&bytes, PERF_RECORD_MMAP2, PERF_RECORD_MISC_MMAP_BUILD_ID), &record));
    assert_int_equal(record.mapping.inode, 0);
    assert_string_equal(BINARY_ID_HEX(&record.mapping.build_id), "01020304");
}

static struct record_mapping parse_flagged_mapping(bool asked_for_build_ids, uint64_t first,
                                                   uint64_t second, uint64_t third)
{
    SCOPED_BUFFER bytes = {0};
    APPEND_WORDS(&bytes, 0, pair(10, 11), 0x1000, 0x2000, 0, first, second, third, 5, 0);
    struct record record;
    assert_true(record_parse(&(struct perf_event_attr){.build_id = asked_for_build_ids},
                             finish(&bytes, PERF_RECORD_MMAP2, PERF_RECORD_MISC_MMAP_BUILD_ID),
                             &record));
    return record.mapping;
}

TEST(an_inode_that_is_flagged_as_a_build_id_is_read_as_an_inode)
{
    static const uint32_t majors[] = {0, 7, 8, 16, 20, 254, 259};
    for (size_t i = 0; i < sizeof majors / sizeof *majors; i++) {
        for (uint64_t generation = 0; generation <= UINT32_MAX; generation += UINT32_MAX) {
            struct record_mapping mapping =
                parse_flagged_mapping(false, pair(majors[i], 33), 1234, generation);
            assert_int_equal(mapping.build_id.size, 0);
            assert_int_equal(mapping.device, pair(majors[i], 33));
            assert_int_equal(mapping.inode, 1234);
            assert_int_equal(mapping.inode_generation, generation);
        }
    }
}

TEST(a_build_id_is_believed_if_it_was_asked_for_or_cannot_be_an_inode)
{
    assert_int_equal(parse_flagged_mapping(true, pair(8, 33), 1234, 0).build_id.size, 8);
    assert_int_equal(parse_flagged_mapping(false, pair(8, 0xabcdef12), 1234, 0).build_id.size, 8);
    assert_int_equal(parse_flagged_mapping(false, pair(20, 33), 1, pair(2, 3)).build_id.size, 20);
}

TEST(a_kernel_symbol_is_read_with_stale_bytes_after_its_trailer_or_without_a_trailer)
{
    SCOPED_BUFFER bytes = {0};
    APPEND_WORDS(&bytes, 0, 0xffff0000, pair(64, 1));
    buffer_append(&bytes, "bpf_prog\0\0\0\0\0\0\0", 16);
    struct record record;
    assert_true(record_parse(&every_field, finish(&bytes, PERF_RECORD_KSYMBOL, 0), &record));
    assert_string_equal(record.symbol.name, "bpf_prog");
    assert_int_equal(record.time_ns, 0);

    APPEND_WORDS(&bytes, pair(10, 11), 999, 1, 2, 3, 4, 0xdead, 0xbeef);
    assert_true(record_parse(&every_field, finish(&bytes, PERF_RECORD_KSYMBOL, 0), &record));
    assert_int_equal(record.symbol.size, 64);
    assert_int_equal(record.time_ns, 999);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(
            a_kernel_symbol_is_read_with_stale_bytes_after_its_trailer_or_without_a_trailer),
        cmocka_unit_test(an_inode_that_is_flagged_as_a_build_id_is_read_as_an_inode),
        cmocka_unit_test(a_build_id_is_believed_if_it_was_asked_for_or_cannot_be_an_inode),
        cmocka_unit_test(a_sample_with_every_field_is_read),
        cmocka_unit_test(every_truncation_is_rejected),
        cmocka_unit_test(
            a_kernel_thread_has_no_registers_or_stack_and_a_fixed_period_is_the_weight),
        cmocka_unit_test(a_mapping_has_an_inode_or_a_build_id_and_takes_its_time_from_the_trailer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
