#include "tests/unit/agent/testing.h"

#include <sys/auxv.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "agent/perf/ring.h"
#include "agent/process/live_system.h"
#include "agent/process/procfs.h"
#include "agent/process/tracker.h"
#include "shared/base/clock.h"

/* A binary may be hashed first, which starts when it is first announced. */
static bool can_upload(struct binaries *binaries, struct binary *binary)
{
    binaries_announce(binaries, binary);
    binaries_wait_for_hash(binaries, binary, clock_monotonic_ms() + 60000);
    return binaries_announce(binaries, binary);
}

TEST(a_running_process_is_read_with_its_name_binaries_and_vdso)
{
    const char *name = "a) Z (b\n";
    assert_int_equal(prctl(PR_SET_NAME, name), 0);
    struct binaries *binaries = binaries_create(true);
    struct labels none = {0};
    struct live_system *live = live_system_create(binaries, &none);
    struct tracker *tracker = tracker_create(live_system_interface(live), binaries, 1);

    const struct process *self = tracker_thread(tracker, getpid(), getpid(), 0)->process;
    assert_string_equal(self->comm, name);
    assert_true(procfs_is_running(getpid()));
    assert_true(procfs_has_program(getpid()));
    const struct mapping *code = mappings_find(self->mappings, (uintptr_t)tracker_create);
    assert_string_equal(code->binary->name, self->exe);
    assert_true(can_upload(binaries, code->binary));
    const struct mapping *vdso = mappings_find(self->mappings, getauxval(AT_SYSINFO_EHDR));
    assert_true(can_upload(binaries, vdso->binary));
    assert_null(mappings_find(self->mappings, (uintptr_t)&none));

    tracker_destroy(tracker);
    live_system_destroy(live);
    binaries_destroy(binaries);
}

TEST(a_record_that_wraps_around_the_ring_is_read_whole)
{
    struct perf_event_mmap_page control = {.data_head = 72};
    uint64_t data[4] = {0xb, 0, 0, 0xa};
    memcpy(&data[2], &(struct perf_event_header){.size = 24}, sizeof data[2]);
    struct ring ring = {
        .control = &control, .data = (uint8_t *)data, .size = sizeof data, .tail = 48};
    SCOPED_BUFFER scratch = {0};
    assert_int_equal(ring_snapshot(&ring), 24);
    struct cursor front = ring_front(&ring, &scratch);
    assert_memory_equal(front.at + 8, ((uint64_t[]){0xa, 0xb}), 16);
    ring_pop(&ring, front);
    assert_true(ring_is_empty(&ring));
    assert_int_equal(control.data_tail, 72);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_running_process_is_read_with_its_name_binaries_and_vdso),
        cmocka_unit_test(a_record_that_wraps_around_the_ring_is_read_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
