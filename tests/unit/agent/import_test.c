/* Tests the parts of an import that need no collector: the reader, the sorter and event names. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "agent/import/describe.h"
#include "agent/import/recording.h"
#include "agent/import/sorter.h"
#include "shared/base/files.h"

enum {
    SAMPLE_COUNT = 5,
    SAMPLE_BYTES = 16,
    FILE_HEADER_BYTES = 104,
    ATTR_ENTRY_BYTES = sizeof(struct perf_event_attr) + 16,
    DATA_OFFSET = FILE_HEADER_BYTES + ATTR_ENTRY_BYTES,
    DATA_BYTES = SAMPLE_COUNT * SAMPLE_BYTES,
};

#define APPEND_WORDS(out, ...) \
    buffer_append(out, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}))

static uint64_t sample_head(uint64_t size)
{
    return size << 48 | PERF_RECORD_SAMPLE;
}

static void build_file(struct buffer *out)
{
    buffer_append_string(out, "PERFILE2");
    APPEND_WORDS(out, FILE_HEADER_BYTES, ATTR_ENTRY_BYTES, FILE_HEADER_BYTES, ATTR_ENTRY_BYTES,
                 DATA_OFFSET, DATA_BYTES, 0, 0, 1 << FEATURE_HOSTNAME, 0, 0, 0);
    struct perf_event_attr attr = {.sample_type = PERF_SAMPLE_TIME};
    buffer_append(out, &attr, sizeof attr);
    APPEND_WORDS(out, 0, 0);
    for (uint64_t i = 0; i < SAMPLE_COUNT; i++)
        APPEND_WORDS(out, sample_head(SAMPLE_BYTES), i);
    APPEND_WORDS(out, DATA_OFFSET + DATA_BYTES + 16, 12);
    buffer_append(out, "\10\0\0\0board\0\0", 12);
}

/* Returns the number of records, or -1 if the file is refused. */
static int read_all(struct recording *recording, const uint8_t *bytes, size_t size)
{
    int fd = memfd_create("recording", MFD_CLOEXEC);
    assert_true(file_write_all(fd, bytes, size));
    struct error err;
    if (!recording_open(recording, fd, &err))
        return -1;
    int count = 0;
    for (struct cursor record; recording_next(recording, &record);)
        count++;
    return count;
}

static void every_truncation_gives_the_whole_records_before_it(void **state)
{
    (void)state;
    SCOPED_BUFFER file = {0};
    build_file(&file);
    for (size_t size = 0; size <= file.size; size++) {
        SCOPED(recording) recording = {0};
        int count = read_all(&recording, file.data, size);
        if (size < DATA_OFFSET) {
            assert_int_equal(count, -1);
            continue;
        }
        assert_int_equal(count, MIN((size - DATA_OFFSET) / SAMPLE_BYTES, SAMPLE_COUNT));
        assert_int_equal(recording.damage != NULL, size < file.size);
        assert_string_equal(recording.header.host ?: "", size < file.size ? "" : "board");
    }
}

static void the_reader_terminates_whichever_bit_is_flipped(void **state)
{
    (void)state;
    SCOPED_BUFFER file = {0};
    build_file(&file);
    for (size_t i = 0; i < 8 * file.size; i++) {
        file.data[i / 8] ^= 1 << i % 8;
        SCOPED(recording) recording = {0};
        assert_true(read_all(&recording, file.data, file.size) <= (int)file.size / 8);
        file.data[i / 8] ^= 1 << i % 8;
    }
}

struct emitted {
    struct perf_event_attr attr;
    ARRAY(uint64_t) times;
    size_t last_bytes;
    uint64_t last_stack_word;
};

static void emitted_deinit(struct emitted *emitted)
{
    ARRAY_FREE(emitted->times);
}

static void collect(void *context, const struct sorted_record *sorted)
{
    struct emitted *emitted = context;
    struct record record;
    assert_true(record_parse(&emitted->attr, sorted->bytes, &record));
    assert_int_equal(record.time_ns, sorted->time_ns);
    ARRAY_PUSH(emitted->times, record.time_ns);
    emitted->last_bytes = sorted->bytes.left;
    emitted->last_stack_word = cursor_u64(&record.sample.stack);
}

static void add_words(struct sorter *sorter, const uint64_t *words, size_t size)
{
    const struct emitted *emitted = sorter->context;
    struct record record;
    assert_true(record_parse(&emitted->attr, cursor_over(words, size), &record));
    sorter_add(sorter, 0, cursor_over(words, size), &record);
}

static void add_sample(struct sorter *sorter, uint64_t time_ns)
{
    add_words(sorter, (uint64_t[]){sample_head(SAMPLE_BYTES), time_ns}, SAMPLE_BYTES);
}

static void a_round_emits_only_records_as_old_as_the_previous_round(void **state)
{
    (void)state;
    SCOPED(emitted) emitted = {.attr.sample_type = PERF_SAMPLE_TIME};
    SCOPED(sorter) sorter = {MIB, collect, &emitted};
    add_sample(&sorter, 30);
    add_sample(&sorter, 10);
    sorter_end_round(&sorter);
    assert_int_equal(emitted.times.count, 0);
    add_sample(&sorter, 50);
    add_sample(&sorter, 20);
    sorter_end_round(&sorter);
    assert_int_equal(emitted.times.count, 3);
    add_sample(&sorter, 40);
    sorter_finish(&sorter);
    uint64_t expected[] = {10, 20, 30, 40, 50};
    assert_int_equal(emitted.times.count, COUNT_OF(expected));
    assert_memory_equal(emitted.times.items, expected, sizeof expected);
}

static void without_rounds_a_full_sorter_emits_in_order(void **state)
{
    (void)state;
    SCOPED(emitted) emitted = {.attr.sample_type = PERF_SAMPLE_TIME};
    SCOPED(sorter) sorter = {4 * KIB, collect, &emitted};
    for (uint64_t i = 0; i < 1024; i++) {
        add_sample(&sorter, i ^ 15);
        assert_true(sorter.bytes.size <= sorter.max_bytes);
    }
    sorter_finish(&sorter);
    assert_int_equal(emitted.times.count, 1024);
    for (size_t i = 0; i < emitted.times.count; i++)
        assert_int_equal(emitted.times.items[i], i);
}

static void only_the_used_part_of_a_stack_copy_is_kept(void **state)
{
    (void)state;
    SCOPED(emitted) emitted = {.attr.sample_type = PERF_SAMPLE_TIME | PERF_SAMPLE_STACK_USER};
    SCOPED(sorter) sorter = {MIB, collect, &emitted};
    uint64_t words[] = {sample_head(64), 1, 32, 0xabc, 0, 0, 0, 8};
    add_words(&sorter, words, sizeof words);
    sorter_finish(&sorter);
    assert_int_equal(emitted.last_bytes, 40);
    assert_int_equal(emitted.last_stack_word, 0xabc);
}

static void names_lose_only_the_terms_that_say_how_to_sample(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"cpu-clock/call-graph=dwarf,period=9/", "cpu-clock"},
        {"cycles/freq=99/ppu", "cycles:ppu"},
        {"cpu_core/cycles/Pu", "cpu_core/cycles/Pu"},
        {"cpu/event=0x3c,period=5,umask=1/", "cpu/event=0x3c,umask=1/"},
        {"sched:sched_switch", "sched:sched_switch"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        SCOPED(header) header = {0};
        ARRAY_PUSH(header.events, (struct header_event){.name = string_copy(cases[i][0])});
        AUTO_FREE char *name = describe_event(&header, 0).name;
        assert_string_equal(name, cases[i][1]);
    }
}

static void append_sized(struct buffer *out, const char *text)
{
    APPEND_WORDS(out, strlen(text));
    buffer_append_string(out, text);
}

static void tracing_data_names_tracepoints(void **state)
{
    (void)state;
    SCOPED_BUFFER data = {0};
    buffer_append(&data, "\27\10Dtracing0.6\0\0\10\0\20\0\0header_page", 32);
    append_sized(&data, "field: ...");
    buffer_append(&data, "header_event", 13);
    append_sized(&data, "type_len: ...");
    buffer_append(&data, "\0\0\0\0\1\0\0\0sched\0\1\0\0\0", 18);
    append_sized(&data, "name: sched_switch\nID: 316\nformat:\n");

    SCOPED(header) header = {0};
    ARRAY_PUSH(header.events, (struct header_event){{PERF_TYPE_TRACEPOINT, .config = 316}});
    header_read_feature(&header, FEATURE_TRACING_DATA, cursor_over(data.data, data.size));
    assert_string_equal(header.events.items[0].name ?: "", "sched:sched_switch");
}

/* Appends a sample whose callchain and stack words contain its number, so that a mix-up shows. */
static void append_stack_sample(struct buffer *out, uint64_t number, uint64_t depth, uint64_t used)
{
    const uint64_t reserved = 40000;
    APPEND_WORDS(out, sample_head(8 * (depth + 4) + reserved), depth);
    for (uint64_t i = 0; i < depth; i++)
        APPEND_WORDS(out, number);
    APPEND_WORDS(out, reserved);
    for (uint64_t at = 0; at < reserved; at += 8)
        APPEND_WORDS(out, number << 32 | at);
    APPEND_WORDS(out, used);
}

static void sparse_reading_keeps_the_used_part_of_large_samples(void **state)
{
    (void)state;
    static const uint64_t depths[] = {0, 3, 509, 510, 2000}, uses[] = {0, 8, 4096, 39504, 40000};
    const size_t count = COUNT_OF(depths) * COUNT_OF(uses);
    struct perf_event_attr attr = {.sample_type = PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_STACK_USER};
    SCOPED_BUFFER file = {0};
    buffer_append_string(&file, "PERFILE2");
    APPEND_WORDS(&file, FILE_HEADER_BYTES, ATTR_ENTRY_BYTES, FILE_HEADER_BYTES, ATTR_ENTRY_BYTES,
                 DATA_OFFSET, 0, 0, 0, 0, 0, 0, 0);
    buffer_append(&file, &attr, sizeof attr);
    APPEND_WORDS(&file, 0, 0);
    for (size_t i = 0; i < 2 * count; i++)
        append_stack_sample(&file, i, depths[i % count / COUNT_OF(uses)], uses[i % COUNT_OF(uses)]);

    /* /tmp may be a tmpfs, where samples are always read whole. */
    char path[] = "/var/tmp/farstack-test-XXXXXX";
    int fd = mkstemp(path);
    assert_true(unlink(path) == 0 && file_write_all(fd, file.data, file.size - 8));
    SCOPED(recording) recording = {0};
    struct error err;
    assert_true(recording_open(&recording, fd, &err));
    uint64_t number = 0;
    for (struct cursor bytes; recording_next(&recording, &bytes); number++) {
        struct record record;
        assert_true(record_parse(&attr, bytes, &record));
        assert_int_equal(record.sample.chain.left, 8 * depths[number % count / COUNT_OF(uses)]);
        while (record.sample.chain.left > 0)
            assert_int_equal(cursor_u64(&record.sample.chain), number);
        assert_int_equal(record.sample.stack.left, uses[number % COUNT_OF(uses)]);
        for (uint64_t at = 0; record.sample.stack.left > 0; at += 8)
            assert_int_equal(cursor_u64(&record.sample.stack), number << 32 | at);
    }
    assert_int_equal(number, 2 * count - 1); /* The last sample is cut short. */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_truncation_gives_the_whole_records_before_it),
        cmocka_unit_test(the_reader_terminates_whichever_bit_is_flipped),
        cmocka_unit_test(a_round_emits_only_records_as_old_as_the_previous_round),
        cmocka_unit_test(without_rounds_a_full_sorter_emits_in_order),
        cmocka_unit_test(only_the_used_part_of_a_stack_copy_is_kept),
        cmocka_unit_test(sparse_reading_keeps_the_used_part_of_large_samples),
        cmocka_unit_test(names_lose_only_the_terms_that_say_how_to_sample),
        cmocka_unit_test(tracing_data_names_tracepoints),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
