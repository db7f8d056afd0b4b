#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collector/unwind/stitch.h"

enum {
    DEPTH = 16
};

/* Simulates a thread's true call stack, of which the LBR shows only the newest DEPTH calls. */
struct machine {
    uint32_t calls[256]; /* The offset of each call, outermost first. */
    size_t depth;
    int slot_shift;
    bool hides_index;
    struct history *history;
    struct decoded_sample sample;
};

static int setup(void **state)
{
    struct machine *machine = *state = NEW(struct machine);
    machine->history = history_create(MIB);
    return 0;
}

static int teardown(void **state)
{
    struct machine *machine = *state;
    history_destroy(machine->history);
    free(machine);
    return 0;
}

static void call_until(struct machine *machine, size_t depth, uint32_t first_offset)
{
    while (machine->depth < depth)
        machine->calls[machine->depth++] = first_offset++;
}

/* Takes one sample in a new batch and stitches it. Checks that the result matches the true stack as
 * far as it goes, and returns its depth. */
static size_t sample_depth(struct machine *machine, uint32_t tid)
{
    struct decoded_sample *sample = &machine->sample;
    struct sample_batch batch = {0};
    struct trace stack = {0};
    ARRAY_PUSH(batch.binaries, (struct binary_ref){.id = {1, {7}}, .name = "prog"});
    sample->branch_count = MIN(machine->depth, DEPTH);
    sample->branch_hw_index =
        machine->hides_index ? -1 : ((int)machine->depth + machine->slot_shift) % DEPTH;
    for (uint32_t i = 0; i < sample->branch_count; i++) {
        uint32_t offset = machine->calls[machine->depth - 1 - i];
        sample->branches[i].check = offset * 3;
        ARRAY_PUSH(batch.locations, (struct location){offset});
        ARRAY_PUSH(stack.locations, i);
    }
    history_begin(machine->history, &batch);
    bool stitched =
        stitch_lbr(history_thread(machine->history, MAP_KEY(tid, 0)), sample, DEPTH, &stack);

    size_t depth = stack.locations.count;
    assert_int_equal(stitched, depth > DEPTH);
    for (size_t i = 0; i < depth; i++)
        assert_int_equal(batch.locations.items[stack.locations.items[i]].offset,
                         machine->calls[machine->depth - 1 - i]);
    assert_int_equal(batch.binaries.count, 1);
    ARRAY_FREE(batch.binaries);
    ARRAY_FREE(batch.locations);
    ARRAY_FREE(stack.locations);
    return depth;
}

static void rebuilds_a_stack_that_grows_between_samples(void **state)
{
    struct machine *machine = *state;
    for (size_t depth = 10; depth <= 200; depth += DEPTH - 1) {
        call_until(machine, depth, 1000 * (uint32_t)depth);
        assert_int_equal(sample_depth(machine, 1), depth);
        assert_int_equal(sample_depth(machine, 1), depth);
    }
}

static void does_not_stitch_samples_that_share_no_call(void **state)
{
    struct machine *machine = *state;
    call_until(machine, 10, 100);
    sample_depth(machine, 1);
    call_until(machine, 10 + DEPTH, 200);
    assert_int_equal(sample_depth(machine, 1), DEPTH);
}

static void stitches_only_the_same_call_in_the_same_slot_and_thread(void **state)
{
    struct machine *machine = *state;
    enum {
        OTHER_CALL,
        OTHER_SLOT,
        UNKNOWN_SLOT,
        OTHER_THREAD,
        NO_FAULT
    };
    for (int fault = OTHER_CALL; fault <= NO_FAULT; fault++) {
        machine->depth = 0;
        machine->slot_shift = 0;
        machine->hides_index = false;
        call_until(machine, 12, 100);
        sample_depth(machine, 1);
        machine->depth = fault == OTHER_CALL ? 2 : 12;
        call_until(machine, 20, 200);
        machine->slot_shift = fault == OTHER_SLOT;
        machine->hides_index = fault == UNKNOWN_SLOT;
        assert_int_equal(sample_depth(machine, fault == OTHER_THREAD ? 2 : 1),
                         fault == NO_FAULT ? 20 : DEPTH);
    }
}

static void evicts_idle_threads_first(void **state)
{
    struct machine *machine = *state;
    call_until(machine, 12, 100);
    sample_depth(machine, 1);
    sample_depth(machine, 2);
    call_until(machine, 20, 200);
    for (uint32_t tid = 10; tid < 10000; tid++) {
        sample_depth(machine, tid);
        assert_int_equal(sample_depth(machine, 1), 20);
    }
    assert_int_equal(sample_depth(machine, 2), DEPTH);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(rebuilds_a_stack_that_grows_between_samples, setup,
                                        teardown),
        cmocka_unit_test_setup_teardown(does_not_stitch_samples_that_share_no_call, setup,
                                        teardown),
        cmocka_unit_test_setup_teardown(stitches_only_the_same_call_in_the_same_slot_and_thread,
                                        setup, teardown),
        cmocka_unit_test_setup_teardown(evicts_idle_threads_first, setup, teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
