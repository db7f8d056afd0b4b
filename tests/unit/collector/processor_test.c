/* Runs the processor on batches that are encoded here, with a fake inspector and a fake catalog.
 *
 * Every batch has one thread and one binary. Each function in the binary has a frame of one word,
 * which is its return address, and START is the outermost function. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>

#include "collector/ingest/processor.h"
#include "shared/wire/arch.h"
#include "shared/wire/framing.h"

/* Indexes into the address table. An address's offset is 16 times its index. */
enum {
    LEAF,
    INNER,
    OUTER,
    START,
    ADDRESS_COUNT
};
enum {
    START_TIME = 1700000000,
    ARRIVAL_TIME = START_TIME + 5,
    STACK_END = 0x70000000,
    WEIGHT = 1000,
    LOST_COUNT = 3,
};

static struct fixture {
    struct processor processor;
    struct buffer columns[WIRE_COLUMN_COUNT];
    uint64_t sample_count, last_stack_end;
    struct raw_batch raw;
    struct process_options options;
    struct process_output output;
    struct error err;

    bool is_binary_pending;
    unsigned inspector_calls;
    unsigned first_failing_call; /* Counted from 1. */
    enum error_kind failure;     /* ERROR_NONE makes every call succeed. */
} fixture;

bool inspector_describe_jit_sites(struct inspector *inspector, struct jit_unwind_table table,
                                  struct site_query *query, struct error *err)
{
    (void)table;
    return inspector_describe_sites(inspector, NULL, query, err);
}

bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err)
{
    (void)inspector, (void)binary;
    fixture.inspector_calls++;
    if (fixture.failure != ERROR_NONE && fixture.inspector_calls >= fixture.first_failing_call) {
        error_set(err, fixture.failure, "the inspector failed");
        err->errno_value = ENOENT;
        return false;
    }
    struct unwind_rule rule = {.cfa = {.offset = 8, .how = RULE_REGISTER, .base = arch_x86_64.sp}};
    query->rules.count = 0;
    ARRAY_PUSH(query->rules, rule);
    rule.return_address = (struct rule_value){.offset = -8, .how = RULE_AT_CFA};
    ARRAY_PUSH(query->rules, rule);
    ARRAY_EACH (site, query->sites) {
        site->rule = site->offset / 16 == START ? 0 : 1;
        site->function_start = site->offset;
        site->call_target = SITE_NO_OFFSET;
    }
    return true;
}

void catalog_announce(struct catalog *catalog, struct binary_ref *binary, bool available,
                      struct binary_snapshot *known)
{
    (void)catalog, (void)available;
    *known = (struct binary_snapshot){
        .record = {.kind = binary->kind, .pending = fixture.is_binary_pending},
        .version = fixture.is_binary_pending ? 0 : 1,
    };
}

static void start_batch(void)
{
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        buffer_deinit(&fixture.columns[i]);
    fixture.sample_count = fixture.last_stack_end = 0;
}

static int setup(void **state)
{
    (void)state;
    fixture = (struct fixture){
        .raw.arrival_time = ARRIVAL_TIME,
        .options = {.may_wait = true, .accepts_offers = true},
    };
    processor_init(&fixture.processor, NULL, NULL, MIB);
    return 0;
}

static int teardown(void **state)
{
    (void)state;
    start_batch();
    buffer_deinit(&fixture.raw.body);
    process_output_deinit(&fixture.output);
    processor_deinit(&fixture.processor);
    return 0;
}

static void append_varints(enum wire_column column, const uint64_t *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        buffer_append_varint(&fixture.columns[column], values[i]);
}

#define APPEND(column, ...) \
    append_varints(column, (uint64_t[]){__VA_ARGS__}, COUNT_OF(((uint64_t[]){__VA_ARGS__})))

/* Adds a sample in the function `leaf`, which is called by each later function up to START. The
 * stack copy holds only the first `copied_words` return addresses. */
static void add_sample(unsigned leaf, unsigned copied_words)
{
    uint64_t end = STACK_END - 8 * (START - leaf - copied_words);
    APPEND(WIRE_COLUMN_HEADS, 0, 0, 0, WIRE_SAMPLE_USER_PC | WIRE_SAMPLE_STACK, WEIGHT + 1);
    APPEND(WIRE_COLUMN_CHAINS, leaf, 0);
    APPEND(WIRE_COLUMN_REGISTERS, 0);
    APPEND(WIRE_COLUMN_STACKS, zigzag_encode(end - fixture.last_stack_end), 8 * copied_words,
           copied_words);
    for (unsigned i = 1; i <= copied_words; i++)
        APPEND(WIRE_COLUMN_STACKS, 0, (leaf + i) * 4 + WIRE_WORD_CODE);
    fixture.last_stack_end = end;
    fixture.sample_count++;
}

static void add_complete_sample(unsigned leaf)
{
    add_sample(leaf, START - leaf);
}

/* Starts a table that has a single row. */
static void pack_table(struct buffer *out, const char *key, size_t row_length)
{
    pack_string(out, key);
    pack_array(out, 1);
    pack_array(out, row_length);
}

static void encode_batch(void)
{
    fixture.columns[WIRE_COLUMN_ADDRESSES].size = 0;
    for (unsigned i = 0; i < ADDRESS_COUNT; i++)
        APPEND(WIRE_COLUMN_ADDRESSES, 0, 16 * i);
    SCOPED_BUFFER body = {0};
    pack_map(&body, 10 + WIRE_COLUMN_COUNT);
    pack_string_field(&body, "host", "web-1");
    pack_string_field(&body, "arch", "x86_64");
    pack_int_field(&body, "start", START_TIME);
    pack_int_field(&body, "seconds", 1);
    pack_uint_field(&body, "count", fixture.sample_count);
    pack_table(&body, "events", 2);
    pack_string(&body, "cpu-clock");
    pack_uint(&body, WIRE_METHOD_DWARF);
    pack_table(&body, "processes", 1);
    pack_uint(&body, 42);
    pack_table(&body, "threads", 2);
    pack_uint(&body, 0);
    pack_uint(&body, 43);
    pack_table(&body, "binaries", 4);
    pack_uint(&body, CODE_ELF);
    pack_bytes(&body, "build-id", 8);
    pack_string(&body, "/opt/server");
    pack_bool(&body, true);
    pack_table(&body, "losses", 4);
    pack_uint(&body, 0);
    pack_int(&body, START_TIME);
    pack_string(&body, "ring_full");
    pack_uint(&body, LOST_COUNT);
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        pack_bytes_field(&body, wire_column_names[i], buffer_string(&fixture.columns[i]),
                         fixture.columns[i].size);
    ZSTD_CCtx *zstd = ZSTD_createCCtx();
    fixture.raw.body.size = 0;
    wire_compress(zstd, body.data, body.size, 1, &fixture.raw.body);
    ZSTD_freeCCtx(zstd);
}

static enum process_status process_bytes(void)
{
    struct process_output output = {0};
    enum process_status status =
        processor_run(&fixture.processor, &fixture.raw, &fixture.options, &output, &fixture.err);
    process_output_deinit(&fixture.output);
    fixture.output = output;
    return status;
}

static enum process_status process(void)
{
    encode_batch();
    return process_bytes();
}

/* Processes the batch, and checks the stack of its first sample. */
static void expect_stack(enum stack_ending ending, uint32_t depth)
{
    assert_int_equal(process(), PROCESS_DONE);
    const struct sample_batch *batch = &fixture.output.batch.model;
    const struct stack *stack = &batch->stacks.items[batch->samples.items[0].stack];
    assert_int_equal(stack->ending, ending);
    assert_int_equal(stack->depth, depth);
}

static void unwinds_samples_and_shares_equal_stacks(void **state)
{
    (void)state;
    add_complete_sample(LEAF);
    add_complete_sample(LEAF);
    expect_stack(ENDING_COMPLETE, 4);
    const struct sample_batch *batch = &fixture.output.batch.model;
    assert_int_equal(batch->stacks.count, 1);
    for (uint32_t i = 0; i < 4; i++) {
        struct location location = batch->locations.items[batch->stack_locations.items[i]];
        assert_true(location_equal(location, (struct location){16 * i, .is_return = i > 0}));
    }
    assert_int_equal(batch->samples.items[1].weight, WEIGHT);
    assert_int_equal(batch->arrival_time, ARRIVAL_TIME);
    assert_string_equal(batch->host.name, "web-1");
    assert_int_equal(batch->samples.count, 2);
    assert_int_equal(batch->losses.items[0].count, LOST_COUNT);
    assert_int_equal(fixture.output.missing.count, 0);
}

static void waits_for_a_missing_binary_only_if_it_may(void **state)
{
    (void)state;
    add_complete_sample(LEAF);
    fixture.is_binary_pending = true;
    assert_int_equal(process(), PROCESS_MUST_WAIT);
    assert_int_equal(fixture.output.batch.model.samples.count, 0);
    assert_int_equal(fixture.output.missing.count, 1);
    const struct missing_binary *missing = &fixture.output.missing.items[0];
    assert_string_equal(missing->ref.name, "/opt/server");
    assert_true(missing->is_offered && missing->is_required);

    fixture.options = (struct process_options){.may_wait = false, .accepts_offers = false};
    expect_stack(ENDING_NO_BINARY, 1);
    assert_false(fixture.output.missing.items[0].is_offered);
}

static void refuses_malformed_samples_even_if_the_batch_could_wait(void **state)
{
    (void)state;
    add_complete_sample(LEAF);
    fixture.sample_count++;
    assert_int_equal(process(), PROCESS_INVALID);
    fixture.is_binary_pending = true;
    assert_int_equal(process(), PROCESS_INVALID);
}

static void refuses_every_truncation_of_the_body(void **state)
{
    (void)state;
    add_complete_sample(LEAF);
    encode_batch();
    while (fixture.raw.body.size > 0) {
        fixture.raw.body.size--;
        assert_int_equal(process_bytes(), PROCESS_INVALID);
    }
}

static void refuses_a_batch_from_another_host(void **state)
{
    (void)state;
    fixture.options.required_host = "WEB-1";
    assert_int_equal(process(), PROCESS_DONE);
    fixture.options.required_host = "web-2";
    assert_int_equal(process(), PROCESS_INVALID);
    assert_int_equal(fixture.err.kind, ERROR_USAGE);
}

static void corrects_a_skew_of_five_seconds_or_more(void **state)
{
    (void)state;
    static const struct {
        int64_t skew_ms, shift_s;
    } cases[] = {{4999, 0}, {5000, -5}, {-7500, 8}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        fixture.raw.skew_ms = cases[i].skew_ms;
        assert_int_equal(process(), PROCESS_DONE);
        const struct sample_batch *batch = &fixture.output.batch.model;
        assert_int_equal(batch->host.skew_ms, cases[i].skew_ms);
        assert_int_equal(batch->start_time, START_TIME + cases[i].shift_s);
        assert_int_equal(batch->losses.items[0].time, START_TIME + cases[i].shift_s);
    }
}

static void fails_while_the_inspector_is_unavailable_and_then_recovers(void **state)
{
    (void)state;
    add_complete_sample(LEAF);
    fixture.failure = ERROR_SYSTEM;
    assert_int_equal(process(), PROCESS_FAILED);
    assert_int_equal(fixture.output.batch.model.samples.count, 0);
    fixture.failure = ERROR_BUSY;
    assert_int_equal(process(), PROCESS_FAILED);
    fixture.failure = ERROR_NONE;
    expect_stack(ENDING_COMPLETE, 4);
}

static void unwinds_without_cfi_if_the_file_is_to_blame(void **state)
{
    (void)state;
    add_complete_sample(LEAF);
    fixture.failure = ERROR_TIMEOUT;
    expect_stack(ENDING_NO_UNWIND_INFO, 1);
    expect_stack(ENDING_NO_UNWIND_INFO, 1);
    assert_int_equal(fixture.inspector_calls, 1);
}

/* Stitching trusts a stack only once it has seen it several times. */
static void add_trusted_samples(unsigned leaf)
{
    for (int i = 0; i < 8; i++)
        add_complete_sample(leaf);
}

static void stitches_a_truncated_stack_to_an_earlier_batch(void **state)
{
    (void)state;
    add_sample(LEAF, 1);
    add_trusted_samples(LEAF);
    expect_stack(ENDING_STITCHED, 4);
    start_batch();
    add_sample(LEAF, 1);
    expect_stack(ENDING_STITCHED, 4);
}

static void never_stitches_to_a_batch_that_failed(void **state)
{
    (void)state;
    /* The truncated sample puts the thread in the history, which then records the complete one. */
    add_sample(INNER, 0);
    add_trusted_samples(INNER);
    /* INNER is a leaf above, so the first call to the inspector does not fetch it as a return
     * address. This sample therefore needs a second call, in the middle of unwinding. */
    add_complete_sample(LEAF);
    fixture.failure = ERROR_SYSTEM;
    fixture.first_failing_call = 2;
    assert_int_equal(process(), PROCESS_FAILED);
    assert_int_equal(fixture.inspector_calls, 2);

    fixture.failure = ERROR_NONE;
    start_batch();
    add_sample(INNER, 1);
    expect_stack(ENDING_TRUNCATED, 2);
}

#define PROCESSOR_TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        PROCESSOR_TEST(unwinds_samples_and_shares_equal_stacks),
        PROCESSOR_TEST(waits_for_a_missing_binary_only_if_it_may),
        PROCESSOR_TEST(refuses_malformed_samples_even_if_the_batch_could_wait),
        PROCESSOR_TEST(refuses_every_truncation_of_the_body),
        PROCESSOR_TEST(refuses_a_batch_from_another_host),
        PROCESSOR_TEST(corrects_a_skew_of_five_seconds_or_more),
        PROCESSOR_TEST(fails_while_the_inspector_is_unavailable_and_then_recovers),
        PROCESSOR_TEST(unwinds_without_cfi_if_the_file_is_to_blame),
        PROCESSOR_TEST(stitches_a_truncated_stack_to_an_earlier_batch),
        PROCESSOR_TEST(never_stitches_to_a_batch_that_failed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
