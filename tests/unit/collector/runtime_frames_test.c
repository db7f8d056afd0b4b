/* Stacks are written root first. A native frame is a letter:
 *
 *   L, c  the loop, and its cold part       M  a second loop function
 *   n     other code of the program         k  the kernel
 *   C     the C library                     g  greenlet
 *
 * The digits in a result are the runtime's groups, where 0 is the innermost. */
#include "tests/unit/collector/built_samples.h"

#include "collector/unwind/runtime_frames.h"
#include "shared/base/buffer.h"

enum {
    FRAME_BYTES = 64,
    /* These stand for boundaries. Any other number is a stack address in that frame from the leaf.
     */
    BY_LOOP = -1,
    BY_OTHER_LOOP = -2,
    UNKNOWN = -3,
    NO_BOUNDARY = -4,
};

static struct sample_batch batch;
static struct placement placement;
static struct buffer text;
static const char *native;

static int setup(void **state)
{
    fixture_setup(state);
    ARRAY_PUSH(batch.binaries, (struct binary_ref){.name = "/usr/bin/interpreter"});
    ARRAY_PUSH(batch.binaries, (struct binary_ref){.name = "/lib/libc.so.6"});
    ARRAY_PUSH(batch.binaries, (struct binary_ref){.name = "/lib/_greenlet.cpython-39.so"});
    ARRAY_PUSH(batch.binaries, (struct binary_ref){.kind = CODE_KERNEL, .name = "[kernel]"});
    for (uint64_t i = 0; i < ADDRESS_COUNT; i++) {
        uint32_t binary = i == 'C' ? 1 : i == 'g' ? 2 : i == 'k' ? BINARY_KERNEL : BINARY_PROGRAM;
        ARRAY_PUSH(batch.locations, (struct location){i * 16 + 4, binary});
        fixture->sites[i].function_start = i * 16;
        fixture->functions[i] = (struct function_code){{{i * 16, 16}}, 1};
    }
    fixture->functions['L'] = (struct function_code){{{'L' * 16UL, 16}, {'c' * 16UL, 16}}, 2};
    return 0;
}

static int teardown(void **state)
{
    ARRAY_FREE(batch.binaries);
    ARRAY_FREE(batch.locations);
    ARRAY_FREE(fixture->trace.locations);
    placement_deinit(&placement);
    memset(&placement, 0, sizeof placement);
    buffer_deinit(&text);
    return fixture_teardown(state);
}

#define PLACEMENT_TEST(name) cmocka_unit_test_setup_teardown(name, setup, teardown)

static void set_native(const char *frames, enum wire_method method, enum stack_ending ending)
{
    struct trace *trace = &fixture->trace;
    start_sample(&arch_x86_64, 0, 0);
    native = frames;
    trace->frames.count = trace->locations.count = trace->outermost.cfa = 0;
    trace->method = method;
    trace->ending = ending;
    uint64_t sp = STACK_BASE;
    for (size_t i = strlen(frames); i-- > 0;) {
        bool has_sp = method == WIRE_METHOD_DWARF && frames[i] != 'k';
        ARRAY_PUSH(trace->frames, (struct trace_frame){has_sp ? sp : 0, (uint8_t)frames[i]});
        ARRAY_PUSH(trace->locations, (uint8_t)frames[i]);
        sp += has_sp ? FRAME_BYTES : 0;
    }
}

static void unwound(const char *frames, enum stack_ending ending)
{
    set_native(frames, WIRE_METHOD_DWARF, ending);
}

static void add_group(int boundary)
{
    struct decoded_sample *sample = &fixture->sample;
    sample->runtime_stack[sample->runtime_depth++].kind = WIRE_ITEM_FRAME;
    struct runtime_item item = {STACK_BASE + (uint64_t)boundary * FRAME_BYTES + 8,
                                .kind = WIRE_ITEM_AT_STACK};
    if (boundary == BY_LOOP || boundary == BY_OTHER_LOOP)
        item = (struct runtime_item){0, boundary == BY_LOOP ? 'L' : 'M', WIRE_ITEM_AT_FUNCTION};
    if (boundary == UNKNOWN)
        item.kind = WIRE_ITEM_AT_UNKNOWN;
    if (boundary != NO_BOUNDARY)
        sample->runtime_stack[sample->runtime_depth++] = item;
}

static const char *place(const int *boundaries, size_t count)
{
    for (size_t i = count; i-- > 0;)
        add_group(boundaries[i]);
    rule_cache_begin(&fixture->cache, fixture->binaries, fixture->addresses, ADDRESS_COUNT);
    runtime_frames_fetch(&fixture->cache, &fixture->sample);
    if (!runtime_frames_place(&placement, &fixture->cache, &batch, &fixture->sample,
                              &fixture->trace))
        return "refuted";
    text.size = 0;
    size_t depth = strlen(native), shown = 0;
    for (size_t g = placement.groups.count; g-- > 0;) {
        assert_true(shown <= depth - placement.groups.items[g].place);
        while (shown < depth - placement.groups.items[g].place)
            buffer_append_byte(&text, (uint8_t)native[shown++]);
        buffer_printf(&text, "%zu", g);
    }
    buffer_append_string(&text, native + shown);
    return buffer_string(&text);
}

#define assert_placed(expected, ...)                                                               \
    assert_string_equal(place((const int[]){__VA_ARGS__}, COUNT_OF(((const int[]){__VA_ARGS__}))), \
                        expected)

static void frames_go_inside_their_loop_and_outside_the_kernel(void **state)
{
    (void)state;
    unwound("nCLncnLkk", ENDING_COMPLETE);
    assert_placed("nCL2nc1nL0kk", BY_LOOP, BY_LOOP, BY_LOOP);
    assert_int_equal(fixture->inspector_calls, 1);
    unwound("nCLncnLkk", ENDING_COMPLETE);
    assert_placed("nCL2nc1nL0kk", 4, 2, 0);
    set_native("kk", WIRE_METHOD_FP, ENDING_UNVERIFIED);
    assert_placed("10kk", BY_LOOP, 0);
}

static void a_whole_stack_is_aligned_from_the_root(void **state)
{
    (void)state;
    unwound("nCLnLnL", ENDING_COMPLETE);
    assert_placed("nCL1nL0nL", BY_LOOP, BY_LOOP);
    unwound("nCLnLnnk", ENDING_COMPLETE);
    assert_placed("nCL2nL1nn0k", BY_LOOP, BY_LOOP, BY_LOOP);
}

static void a_cut_stack_is_aligned_from_the_leaf(void **state)
{
    (void)state;
    unwound("nLnLn", ENDING_TRUNCATED);
    assert_placed("32nL1nL0n", BY_LOOP, BY_LOOP, BY_LOOP, BY_LOOP);
    unwound("nCLnLnLn", ENDING_COMPLETE);
    fixture->sample.is_runtime_cut = true;
    assert_placed("nCLnL1nL0n", NO_BOUNDARY, BY_LOOP);
}

static void cut_stacks_learn_from_whole_ones_where_the_loop_is_idle(void **state)
{
    (void)state;
    unwound("nCLncn", ENDING_COMPLETE);
    assert_placed("nCL0ncn", BY_LOOP);
    unwound("nLncn", ENDING_TRUNCATED);
    assert_placed("1nL0ncn", BY_LOOP, BY_LOOP);
    unwound("nCcn", ENDING_COMPLETE);
    assert_placed("nCc0n", BY_LOOP);
    unwound("nLncn", ENDING_TRUNCATED);
    assert_placed("nL1nc0n", BY_LOOP, BY_LOOP);
}

static void a_leaf_without_its_frame_runs_no_group(void **state)
{
    (void)state;
    unwound("nLnL", ENDING_TRUNCATED);
    fixture->trace.frames.items[1].sp = STACK_BASE + 16;
    assert_placed("1nL0nL", BY_LOOP, BY_LOOP);
}

static void the_outermost_unwound_frame_counts_up_to_its_cfa(void **state)
{
    (void)state;
    start_sample(&arch_x86_64, 'n', 64);
    set_rule('n', arch_x86_64.sp, FRAME_BYTES);
    set_rule('L', arch_x86_64.sp, FRAME_BYTES);
    put_word(FRAME_BYTES - 8, code('L'));
    assert_stack(ENDING_TRUNCATED, 'n', 'L');
    native = "Ln";
    ARRAY_PUSH(fixture->trace.locations, 'n');
    ARRAY_PUSH(fixture->trace.locations, 'L');
    assert_placed("1L0n", 2, 1);
}

static void a_stale_boundary_displaces_no_other(void **state)
{
    (void)state;
    unwound("nCLnLnLn", ENDING_COMPLETE);
    assert_placed("nCL3nL2nL10n", 5, 3, 1, 6);
    unwound("nCLnLnLn", ENDING_COMPLETE);
    assert_placed("nCL3nL21nL0n", 5, 3, 900, 1);
    unwound("nCLnLnLn", ENDING_COMPLETE);
    assert_placed("nCL32nL1nL0n", 5, 0, 3, 1);
    unwound("nCLnLn", ENDING_COMPLETE);
    assert_placed("nCL21nL0n", BY_LOOP, UNKNOWN, BY_LOOP);
    unwound("MnLnLn", ENDING_TRUNCATED);
    assert_placed("M4nL32nL1n0", BY_OTHER_LOOP, BY_LOOP, BY_OTHER_LOOP, BY_LOOP, BY_OTHER_LOOP);
}

static void both_kinds_of_boundary_can_be_mixed(void **state)
{
    (void)state;
    unwound("nCLnLnLnL", ENDING_COMPLETE);
    assert_placed("nCL2nL1nL0nL", BY_LOOP, 4, BY_LOOP);
}

static void no_frame_goes_outside_the_root(void **state)
{
    (void)state;
    unwound("nCnnnk", ENDING_COMPLETE);
    assert_placed("nCnn10nk", UNKNOWN, BY_LOOP);
    unwound("nCnLn", ENDING_COMPLETE);
    assert_placed("nCn1L0n", UNKNOWN, 1);
    unwound("n", ENDING_COMPLETE);
    assert_placed("n0", 900);
}

static void other_stacks_are_aligned_from_their_own_root(void **state)
{
    (void)state;
    unwound("nCLnLnLn", ENDING_COMPLETE);
    assert_placed("nCLnLnL0n", BY_LOOP);
    unwound("nnLnLn", ENDING_COMPLETE); /* The runtime's stack goes on past a fiber's. */
    assert_placed("nn2L1nL0n", BY_LOOP, BY_LOOP, BY_LOOP);
    unwound("nnLnn", ENDING_BAD_DATA);
    assert_placed("2nnL1nn0", UNKNOWN, BY_LOOP, BY_LOOP);
    unwound("nnLnn", ENDING_COMPLETE);
    assert_placed("nn2L1nn0", UNKNOWN, BY_LOOP, BY_LOOP);
    unwound("nCLggnLnLn", ENDING_COMPLETE);
    assert_placed("nCLggnL1nL0n", BY_LOOP, BY_LOOP);
    unwound("nCLggnLnL", ENDING_COMPLETE);
    assert_placed("nCLggnL0nL", BY_LOOP);
}

static void chains_of_the_kernel_and_the_lbr_are_aligned_too(void **state)
{
    (void)state;
    set_native("CnLnLnn", WIRE_METHOD_FP, ENDING_UNVERIFIED); /* The leaf hides the last loop. */
    assert_placed("CnL2nL1n0n", BY_LOOP, BY_LOOP, BY_LOOP);
    set_native("nLn", WIRE_METHOD_FP, ENDING_UNVERIFIED);
    assert_placed("1nL0n", BY_LOOP, BY_LOOP);
    set_native("CnLnL", WIRE_METHOD_LBR, ENDING_UNVERIFIED);
    assert_placed("CnL0nL", BY_LOOP);
    set_native("L", WIRE_METHOD_NONE, ENDING_UNVERIFIED);
    assert_placed("1L0", BY_LOOP, BY_LOOP);
}

static void a_missing_binary_leaves_the_frames_at_the_outer_end(void **state)
{
    (void)state;
    fixture->binaries[BINARY_PROGRAM].version = 0;
    unwound("LC", ENDING_NO_BINARY);
    assert_placed("10LC", BY_LOOP, BY_LOOP);
}

static void a_precise_leaf_holds_the_frames_that_it_replaced(void **state)
{
    (void)state;
    unwound("nCLnL", ENDING_COMPLETE);
    fixture->trace.frames.items[0].sp = 0;
    assert_placed("nCL1nL0", 2, 0);
}

static void frames_without_stack_pointers_are_matched_by_function(void **state)
{
    (void)state;
    unwound("CLncnnLn", ENDING_TRUNCATED);
    for (size_t i = 3; i < fixture->trace.frames.count; i++)
        fixture->trace.frames.items[i].sp = 0;
    assert_placed("CL2nc1nnL0n", 6, 4, 1);
}

static void stitch(const char *frames, size_t unwound_count)
{
    unwound(frames, ENDING_STITCHED);
    for (size_t i = unwound_count; i < fixture->trace.frames.count; i++)
        fixture->trace.frames.items[i].address = NOT_CODE;
}

static void boundaries_confirm_or_refute_a_stitch(void **state)
{
    (void)state;
    stitch("nCcnLnLn", 3);
    assert_placed("nCc2nL1nL0n", 5, 3, 1);
    stitch("nCLnLnLn", 3);
    assert_placed("refuted", 5, 4, 1);
    stitch("nCLnLnLn", 3);
    assert_placed("nCL2nL1nL0n", BY_LOOP, BY_LOOP, BY_LOOP);
    stitch("nCLnLnLn", 3);
    assert_placed("refuted", BY_LOOP);
}

static void a_batch_fetches_a_limited_number_of_functions(void **state)
{
    (void)state;
    rule_cache_begin(&fixture->cache, fixture->binaries, fixture->addresses, ADDRESS_COUNT);
    for (uint64_t offset = 0; offset < 1000; offset++)
        rule_cache_function(&fixture->cache, (struct location){offset});
    assert_int_equal(fixture->inspector_calls, 256);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PLACEMENT_TEST(frames_go_inside_their_loop_and_outside_the_kernel),
        PLACEMENT_TEST(a_whole_stack_is_aligned_from_the_root),
        PLACEMENT_TEST(a_cut_stack_is_aligned_from_the_leaf),
        PLACEMENT_TEST(cut_stacks_learn_from_whole_ones_where_the_loop_is_idle),
        PLACEMENT_TEST(a_leaf_without_its_frame_runs_no_group),
        PLACEMENT_TEST(the_outermost_unwound_frame_counts_up_to_its_cfa),
        PLACEMENT_TEST(a_stale_boundary_displaces_no_other),
        PLACEMENT_TEST(both_kinds_of_boundary_can_be_mixed),
        PLACEMENT_TEST(no_frame_goes_outside_the_root),
        PLACEMENT_TEST(other_stacks_are_aligned_from_their_own_root),
        PLACEMENT_TEST(chains_of_the_kernel_and_the_lbr_are_aligned_too),
        PLACEMENT_TEST(a_missing_binary_leaves_the_frames_at_the_outer_end),
        PLACEMENT_TEST(a_precise_leaf_holds_the_frames_that_it_replaced),
        PLACEMENT_TEST(frames_without_stack_pointers_are_matched_by_function),
        PLACEMENT_TEST(boundaries_confirm_or_refute_a_stitch),
        PLACEMENT_TEST(a_batch_fetches_a_limited_number_of_functions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
