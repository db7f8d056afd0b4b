/* Simulates threads whose true stacks are known, and samples them through a window of WINDOW
 * frames, which is the stack copy or the LBR. */
#include "tests/unit/collector/built_samples.h"

#include "collector/unwind/stitch.h"

enum {
    WINDOW = 16,
    MAX_DEPTH = 128,
    MAX_BATCH = 256,
    RED = 200,
    BLUE = 201,
    RECURSIVE = 202,
    MANY = 8, /* A link that so many samples show is trusted. */
};

/* A stack has the call sites 0, 1, 2 and so on, except for its root, which is its second frame. */
struct moment {
    uint32_t tid, root, depth;
    bool is_recursive; /* All calls below the root have the same site. */
    uint32_t shift;    /* Moves all frames to other stack pointers or LBR slots. */
};

struct outcome {
    size_t wrong;      /* How many stacks are wrong. */
    size_t last_depth; /* The depth of the last one. */
};

static struct history *history;

static uint32_t site_at(struct moment moment, uint32_t level)
{
    if (level == 1)
        return moment.root;
    return level > 1 && moment.is_recursive ? RECURSIVE : level;
}

static void sample_lbr(struct moment moment, struct trace *trace)
{
    struct decoded_sample *sample = &fixture->sample;
    sample->flags = WIRE_SAMPLE_USER_CHAIN;
    sample->ip = site_at(moment, moment.depth - 1);
    sample->branch_count = MIN(moment.depth - 1, WINDOW);
    sample->branch_hw_index = (int32_t)((moment.depth + moment.shift) % WINDOW);
    for (uint32_t i = 0; i < sample->branch_count; i++)
        sample->branches[i].from = site_at(moment, moment.depth - 2 - i);
    rule_cache_begin(&fixture->cache, fixture->binaries, fixture->addresses, ADDRESS_COUNT);
    callchain_merge(&fixture->cache, &fixture->event, sample, trace);
}

static void take_sample(struct moment moment, struct trace *trace)
{
    if (fixture->event.method == WIRE_METHOD_LBR) {
        sample_lbr(moment, trace);
    } else {
        trace->method = WIRE_METHOD_DWARF;
        trace->ending = moment.depth <= WINDOW ? ENDING_COMPLETE : ENDING_TRUNCATED;
        for (uint32_t i = 0; i < MIN(moment.depth, WINDOW); i++) {
            uint32_t level = moment.depth - 1 - i;
            uint64_t sp = (uint64_t)moment.tid * MIB + MIB - (uint64_t)64 * level - moment.shift;
            ARRAY_PUSH(trace->frames, (struct trace_frame){sp, site_at(moment, level)});
        }
    }
    ARRAY_EACH (frame, trace->frames)
        ARRAY_PUSH(trace->locations, frame->address);
}

/* Records a batch of samples, then stitches them, and compares each with its true stack. */
static struct outcome run_batch(const struct moment *moments, size_t count)
{
    struct sample_batch batch = {0};
    ARRAY_PUSH(batch.binaries, (struct binary_ref){.id = {1, {7}}, .name = "program"});
    for (uint64_t i = 0; i < ADDRESS_COUNT; i++)
        ARRAY_PUSH(batch.locations, (struct location){i});
    history_begin(history, &batch);
    struct trace traces[MAX_BATCH] = {0};
    for (size_t i = 0; i < count; i++) {
        take_sample(moments[i], &traces[i]);
        stitch_record(history_thread(history, MAP_KEY(moments[i].tid, 0)), &traces[i]);
    }
    struct outcome outcome = {0};
    for (size_t i = 0; i < count; i++) {
        struct trace *trace = &traces[i];
        stitch_extend(history_thread(history, MAP_KEY(moments[i].tid, 0)), trace);
        bool is_wrong = trace->locations.count > moments[i].depth;
        for (uint32_t n = 0; n < trace->locations.count && !is_wrong; n++)
            is_wrong = batch.locations.items[trace->locations.items[n]].offset !=
                       site_at(moments[i], moments[i].depth - 1 - n);
        outcome.wrong += is_wrong;
        outcome.last_depth = trace->locations.count;
        ARRAY_FREE(trace->frames);
        ARRAY_FREE(trace->locations);
    }
    ARRAY_FREE(batch.binaries);
    ARRAY_FREE(batch.locations);
    return outcome;
}

/* Takes one sample in a batch of its own, checks that it is right, and returns its depth. */
static size_t sampled_depth(struct moment moment)
{
    struct outcome outcome = run_batch(&moment, 1);
    assert_int_equal(outcome.wrong, 0);
    return outcome.last_depth;
}

static void repeat(struct moment moment, int times)
{
    for (int i = 0; i < times; i++)
        sampled_depth(moment);
}

/* Returns the depth of a sample that is cut off and not stitched. */
static size_t cut_depth(void)
{
    return WINDOW + (fixture->event.method == WIRE_METHOD_LBR);
}

static void follows_a_slow_way_down_from_the_start(void **state)
{
    (void)state;
    for (uint32_t depth = 4; depth < MAX_DEPTH; depth += 4)
        assert_int_equal(sampled_depth((struct moment){1, RED, depth}), depth);
}

static void trusts_a_way_only_after_several_samples(void **state)
{
    (void)state;
    repeat((struct moment){1, RED, 12}, 2);
    assert_int_equal(sampled_depth((struct moment){1, RED, 20}), cut_depth());
    repeat((struct moment){1, RED, 12}, MANY);
    assert_int_equal(sampled_depth((struct moment){1, RED, 20}), 20);
}

static void needs_the_same_frame_at_the_same_position_in_the_same_thread(void **state)
{
    (void)state;
    repeat((struct moment){1, RED, 12}, MANY);
    assert_int_equal(sampled_depth((struct moment){2, RED, 20}), cut_depth());
    assert_int_equal(sampled_depth((struct moment){1, RED, 20, .shift = 8}), cut_depth());
    assert_int_equal(sampled_depth((struct moment){1, RED, 20, true}), cut_depth());
    assert_int_equal(sampled_depth((struct moment){1, RED, 12 + WINDOW + 1}), cut_depth());
}

static void never_passes_a_frame_that_had_a_second_caller(void **state)
{
    (void)state;
    repeat((struct moment){1, RED, 12}, MANY);
    sampled_depth((struct moment){1, BLUE, 4});
    repeat((struct moment){1, RED, 12}, 100);
    /* An LBR gets the frames up to the one with two callers. */
    bool is_lbr = fixture->event.method == WIRE_METHOD_LBR;
    assert_int_equal(sampled_depth((struct moment){1, BLUE, 24}), is_lbr ? 22 : WINDOW);
}

static void heeds_another_threads_fork_until_it_knows_better(void **state)
{
    (void)state;
    sampled_depth((struct moment){1, RED, 4});
    sampled_depth((struct moment){1, BLUE, 4});
    repeat((struct moment){2, RED, 12}, MANY);
    assert_in_range(sampled_depth((struct moment){2, RED, 24}), WINDOW, 22);
    repeat((struct moment){2, RED, 12}, 100);
    assert_int_equal(sampled_depth((struct moment){2, RED, 24}), 24);
}

static void does_not_guess_the_depth_of_a_recursion(void **state)
{
    (void)state;
    for (uint32_t depth = 40; depth < 40 + WINDOW; depth++)
        sampled_depth((struct moment){1, RED, depth, true});
    for (uint32_t depth = 20; depth < MAX_DEPTH; depth++)
        assert_int_equal(sampled_depth((struct moment){1, RED, depth, true}), cut_depth());
}

static void evicts_idle_threads_first(void **state)
{
    (void)state;
    repeat((struct moment){1, RED, 12}, MANY);
    repeat((struct moment){2, RED, 12}, MANY);
    for (uint32_t tid = 10; tid < 2000; tid++) {
        sampled_depth((struct moment){tid, RED, 20});
        assert_int_equal(sampled_depth((struct moment){1, RED, 20}), 20);
    }
    assert_int_equal(sampled_depth((struct moment){2, RED, 20}), cut_depth());
}

static void keeps_the_way_to_a_thread_that_stays_deep(void **state)
{
    (void)state;
    history_destroy(history);
    history = history_create(64 * MIB);
    repeat((struct moment){1, RED, 12}, MANY);
    for (uint32_t round = 0; round < 40; round++) {
        struct moment others[MAX_BATCH];
        for (uint32_t i = 0; i < MAX_BATCH; i++)
            others[i] = (struct moment){1, RED, 40, .shift = 4096 + 65 * (round * MAX_BATCH + i)};
        run_batch(others, MAX_BATCH);
        assert_int_equal(sampled_depth((struct moment){1, RED, 20}), 20);
    }
}

static uint32_t draw(uint64_t *seed, uint32_t limit)
{
    return (uint32_t)(hash_word(++*seed) % limit);
}

/* The threads make a new dive between any two samples, which is the worst case. */
static void few_stacks_are_wrong_for_any_mix_of_roots_threads_and_batches(void **state)
{
    (void)state;
    static const uint32_t one_in[] = {2, 5, 20, 200}, thread_samples[] = {10, 40, 4000};
    static const size_t batch_sizes[] = {4, 19, MAX_BATCH};
    uint64_t seed = 0;
    for (size_t mix = 0; mix < COUNT_OF(one_in) * 9; mix++) {
        history_destroy(history);
        history = history_create(16 * MIB);
        size_t size = batch_sizes[mix % 3], wrong = 0, total = 0;
        while (total < 4000) {
            struct moment moments[MAX_BATCH];
            for (size_t i = 0; i < size; i++, total++)
                moments[i] = (struct moment){(uint32_t)(total / thread_samples[mix / 3 % 3]),
                                             draw(&seed, one_in[mix / 9]) ? RED : BLUE,
                                             3 + draw(&seed, 3 * WINDOW)};
            wrong += run_batch(moments, size).wrong;
        }
        assert_in_range(wrong, 0, total / 100 - 1);
    }
}

static int setup_dwarf(void **state)
{
    history = history_create(MIB);
    return fixture_setup(state);
}

static int setup_lbr(void **state)
{
    setup_dwarf(state);
    fixture->event = (struct sampled_event){.method = WIRE_METHOD_LBR, .lbr_depth = WINDOW};
    return 0;
}

static int teardown(void **state)
{
    history_destroy(history);
    return fixture_teardown(state);
}

#define DWARF_TEST(name) cmocka_unit_test_setup_teardown(name, setup_dwarf, teardown)
#define BOTH_TESTS(name)                               \
    DWARF_TEST(name),                                  \
    {                                                  \
#name " in the LBR", name, setup_lbr, teardown \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        BOTH_TESTS(follows_a_slow_way_down_from_the_start),
        BOTH_TESTS(trusts_a_way_only_after_several_samples),
        BOTH_TESTS(needs_the_same_frame_at_the_same_position_in_the_same_thread),
        BOTH_TESTS(never_passes_a_frame_that_had_a_second_caller),
        BOTH_TESTS(heeds_another_threads_fork_until_it_knows_better),
        BOTH_TESTS(does_not_guess_the_depth_of_a_recursion),
        BOTH_TESTS(evicts_idle_threads_first),
        DWARF_TEST(keeps_the_way_to_a_thread_that_stays_deep),
        BOTH_TESTS(few_stacks_are_wrong_for_any_mix_of_roots_threads_and_batches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
