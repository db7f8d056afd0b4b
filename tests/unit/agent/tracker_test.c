#include "tests/unit/agent/testing.h"

#include "agent/process/tracker.h"
#include "shared/base/clock.h"

#define LATER_NS ((uint64_t)(10 * NS_PER_S))

static struct system fake_system;
static struct binaries *binaries;
static struct tracker *tracker;

static void note_exec(uint64_t time_ns, uint32_t pid, const char *name)
{
    tracker_note(tracker, &(struct record){PERF_RECORD_COMM, PERF_RECORD_MISC_COMM_EXEC, pid, pid,
                                           time_ns, .comm = name});
}

static void note_mapping(uint64_t time_ns, uint32_t pid, uint64_t start, const char *path)
{
    tracker_note(tracker, &(struct record){PERF_RECORD_MMAP, 0, pid, pid, time_ns,
                                           .mapping = {start, start + 0x1000, .is_executable = true,
                                                       .path = path}});
}

static void note_task(uint32_t type, uint64_t time_ns, uint32_t pid, uint32_t tid)
{
    tracker_note(tracker, &(struct record){type, 0, pid, tid, time_ns, .parent = {10, 10}});
}

static struct thread *thread_at(uint64_t time_ns, uint32_t pid, uint32_t tid)
{
    tracker_advance(tracker, time_ns);
    return tracker_thread(tracker, pid, tid, 0);
}

/* Each test starts with process 10 running a shell. */
static int set_up(__attribute__((unused)) void **state)
{
    fake_system = (struct system){0};
    binaries = binaries_create(true);
    tracker = tracker_create(&fake_system, binaries, 1);
    note_exec(1, 10, "sh");
    note_mapping(2, 10, 0x1000, "/bin/sh (deleted)");
    note_mapping(3, 10, 0x8000, "/lib/libc.so");
    return 0;
}

static int tear_down(__attribute__((unused)) void **state)
{
    tracker_destroy(tracker);
    binaries_destroy(binaries);
    return 0;
}

TEST(records_take_effect_by_time_whatever_their_order)
{
    note_mapping(31, 11, 0x2000, "/bin/ls");
    note_exec(30, 11, "ls");
    note_task(PERF_RECORD_FORK, 20, 11, 11);

    const struct process *forked = thread_at(25, 11, 11)->process;
    assert_string_equal(forked->comm, "sh");
    assert_string_equal(forked->exe, "/bin/sh");
    assert_ptr_equal(forked->mappings, thread_at(25, 10, 10)->process->mappings);
    uint64_t instance = forked->instance;

    const struct process *replaced = thread_at(30, 11, 11)->process;
    assert_string_equal(replaced->exe, "/bin/ls");
    assert_int_not_equal(replaced->instance, instance);
    assert_null(mappings_find(replaced->mappings, 0x1000));
    assert_null(mappings_find(replaced->mappings, 0x2000));
    assert_non_null(mappings_find(thread_at(31, 11, 11)->process->mappings, 0x2000));
}

TEST(only_the_leader_names_the_process)
{
    note_task(PERF_RECORD_FORK, 20, 10, 12);
    tracker_note(tracker, &(struct record){PERF_RECORD_COMM, 0, 10, 12, 30, .comm = "worker"});
    tracker_note(tracker, &(struct record){PERF_RECORD_COMM, 0, 10, 10, 40, .comm = "server"});
    assert_string_equal(thread_at(25, 10, 12)->name, "sh");
    assert_string_equal(thread_at(35, 10, 12)->name, "worker");
    assert_string_equal(thread_at(35, 10, 12)->process->comm, "sh");
    assert_string_equal(thread_at(45, 10, 12)->process->comm, "server");
}

TEST(a_process_outlives_its_leader_and_is_deleted_after_its_last_thread)
{
    note_task(PERF_RECORD_FORK, 20, 10, 12);
    note_task(PERF_RECORD_EXIT, 30, 10, 10);
    assert_non_null(mappings_find(thread_at(LATER_NS, 10, 12)->process->mappings, 0x1000));
    assert_int_equal(tracker_thread_count(tracker), 1);

    note_task(PERF_RECORD_EXIT, 2 * LATER_NS, 10, 12);
    assert_string_equal(thread_at(2 * LATER_NS + 1, 10, 12)->process->exe, "/bin/sh");
    tracker_advance(tracker, 3 * LATER_NS);
    assert_int_equal(tracker_thread_count(tracker), 0);
}

TEST(many_threads_are_swept_only_once_enough_of_them_have_exited)
{
    for (uint32_t tid = 100; tid < 1099; tid++)
        note_task(PERF_RECORD_FORK, 20, 10, tid);
    note_task(PERF_RECORD_EXIT, 30, 10, 100);
    tracker_advance(tracker, LATER_NS);
    assert_int_equal(tracker_thread_count(tracker), 1000);

    for (uint32_t tid = 101; tid < 200; tid++)
        note_task(PERF_RECORD_EXIT, 2 * LATER_NS, 10, tid);
    tracker_advance(tracker, 2 * LATER_NS);
    tracker_advance(tracker, 3 * LATER_NS);
    assert_int_equal(tracker_thread_count(tracker), 900);
}

TEST(a_reused_pid_is_a_new_process)
{
    note_task(PERF_RECORD_FORK, 20, 11, 11);
    note_mapping(21, 11, 0x5000, "/lib/plugin.so");
    note_task(PERF_RECORD_EXIT, 22, 11, 11);
    note_task(PERF_RECORD_FORK, 23, 11, 11);
    uint64_t instance = thread_at(21, 11, 11)->process->instance;
    const struct process *second = thread_at(LATER_NS, 11, 11)->process;
    assert_int_not_equal(second->instance, instance);
    assert_null(mappings_find(second->mappings, 0x5000));
    assert_non_null(mappings_find(second->mappings, 0x1000));
}

static bool read_shell_with_plugin(struct system *system, uint32_t pid,
                                   struct process_snapshot *out)
{
    (void)system;
    static const struct thread_snapshot thread = {10, "sh"};
    static const struct record_mapping mapping = {0x5000, 0x6000, .path = "/lib/plugin.so"};
    *out = (struct process_snapshot){"/bin/sh", &thread, 1, &mapping, 1, pid};
    return true;
}

TEST(a_process_is_read_from_the_system_again_after_lost_records)
{
    fake_system.read_process = read_shell_with_plugin;
    tracker_note(tracker, &(struct record){PERF_RECORD_LOST, .time_ns = 20});
    assert_null(mappings_find(thread_at(10, 10, 10)->process->mappings, 0x5000));
    assert_non_null(mappings_find(thread_at(30, 10, 10)->process->mappings, 0x5000));
}

static bool read_labels_at_second_try(struct system *system, uint32_t tid, struct labels *out)
{
    (void)system, (void)tid;
    static int tries;
    if (++tries == 2)
        labels_set(out, "version", "7");
    return tries == 2;
}

TEST(an_environment_that_is_not_ready_at_exec_is_read_at_the_next_mapping_and_inherited)
{
    fake_system.read_labels = read_labels_at_second_try;
    note_exec(20, 10, "app");
    note_mapping(21, 10, 0x1000, "/bin/app");
    note_task(PERF_RECORD_FORK, 22, 11, 11);
    const struct labels *labels = &thread_at(30, 11, 11)->process->labels;
    assert_int_equal(labels->list.count, 1);
    assert_string_equal(labels->list.items[0].value, "7");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(records_take_effect_by_time_whatever_their_order),
        FIXTURE_TEST(only_the_leader_names_the_process),
        FIXTURE_TEST(a_process_outlives_its_leader_and_is_deleted_after_its_last_thread),
        FIXTURE_TEST(many_threads_are_swept_only_once_enough_of_them_have_exited),
        FIXTURE_TEST(a_reused_pid_is_a_new_process),
        FIXTURE_TEST(a_process_is_read_from_the_system_again_after_lost_records),
        FIXTURE_TEST(
            an_environment_that_is_not_ready_at_exec_is_read_at_the_next_mapping_and_inherited),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
