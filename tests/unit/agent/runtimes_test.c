/* Tests which processes the walker is told about, and which walks their samples get. This file
 * stands in for the walker. */
#include "tests/unit/agent/testing.h"

#include "agent/runtimes/found_runtimes.h"
#include "agent/runtimes/runtimes.h"
#include "agent/runtimes/walker.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

#define PIDS 16
#define FUNCTION_KEY (UINT64_C(1) << 63 | 7)

static struct walker {
    walk_visitor *visit;
    void *context;
    struct walk_target targets[PIDS][WALK_TARGETS_IN_PROCESS];
} fake_walker;

struct walker *walker_create(__attribute__((unused)) size_t ring_bytes,
                             __attribute__((unused)) uint64_t seed, walk_visitor *visit,
                             void *context, __attribute__((unused)) struct error *err)
{
    fake_walker = (struct walker){.visit = visit, .context = context};
    return &fake_walker;
}

void walker_destroy(__attribute__((unused)) struct walker *walker)
{
}
void walker_read(__attribute__((unused)) struct walker *walker)
{
}
void walker_forget_functions(__attribute__((unused)) struct walker *walker)
{
}

int walker_program_fd(__attribute__((unused)) const struct walker *walker)
{
    return -1;
}

int walker_poll_fd(__attribute__((unused)) const struct walker *walker)
{
    return -1;
}

bool walker_set_target(struct walker *walker, uint32_t pid, unsigned slot,
                       const struct walk_target *target)
{
    assert_true(pid < PIDS && slot < WALK_TARGETS_IN_PROCESS);
    walker->targets[pid][slot] = target ? *target : (struct walk_target){0};
    return true;
}

static struct plan plan;
static struct system fake_system;
static struct binaries *binaries;
static struct runtimes *runtimes;
static struct tracker *tracker;
static uint64_t now_ns;

static void apply(struct record record)
{
    record.time_ns = now_ns += NS_PER_MS;
    tracker_note(tracker, &record);
    tracker_advance(tracker, now_ns);
}

static void exec(uint32_t pid)
{
    apply((struct record){PERF_RECORD_COMM, PERF_RECORD_MISC_COMM_EXEC, pid, pid, .comm = "a"});
}

static void fork_from(uint32_t parent, uint32_t pid)
{
    apply((struct record){PERF_RECORD_FORK, 0, pid, pid, .parent = {parent, parent}});
}

/* Maps a file that holds this runtime, or none. */
static void map(uint32_t pid, uint64_t start, const char *path, const struct runtime *runtime)
{
    struct record_mapping mapping = {start, start + 0x1000, .is_executable = true, .path = path};
    struct binary *binary =
        binaries_for_mapping(binaries, &fake_system, pid, &mapping, &(uint64_t){0});
    if (runtime && !binary->runtime) {
        binary->runtime = NEW(struct found_runtime);
        *binary->runtime = (struct found_runtime){.runtime = runtime, .serial = now_ns};
        if (strstr(path, "unknown"))
            strcpy(binary->runtime->build.problem, "this version is not known");
    }
    binary->was_searched = true;
    apply((struct record){PERF_RECORD_MMAP, 0, pid, pid, .mapping = mapping});
    binary_release(binary);
}

static void assert_slots(uint32_t pid, uint64_t first, uint64_t second, uint64_t third)
{
    assert_int_equal(fake_walker.targets[pid][0].load_bias, first);
    assert_int_equal(fake_walker.targets[pid][1].load_bias, second);
    assert_int_equal(fake_walker.targets[pid][2].load_bias, third);
}

/* Makes a walk of one frame with this target, and returns the frames that its sample gets. */
static struct cursor sample(uint32_t pid, struct walk_target target, struct walk_frame frame,
                            bool reached_root)
{
    now_ns += NS_PER_MS;
    struct {
        struct walk_record record;
        struct walk_frame frame;
    } walk = {{.type = WALK_RECORD_STACK,
               .tid = pid,
               .start_ns = now_ns,
               .end_ns = now_ns,
               .target_id = target.id,
               .frame_count = 1,
               .reached_root = reached_root},
              frame};
    fake_walker.visit(fake_walker.context, cursor_over(&walk, sizeof walk));
    return runtimes_sampled_frames(runtimes, tracker_thread(tracker, pid, pid, 0), now_ns);
}

static bool is_named(uint32_t pid, struct walk_target target)
{
    struct cursor frames = sample(pid, target, (struct walk_frame){.key = FUNCTION_KEY}, true);
    return frames.left > 0 && ((const struct runtime_frame *)frames.at)->function == FUNCTION_KEY;
}

/* Each test starts with process 1 running Python. */
static int set_up(__attribute__((unused)) void **state)
{
    log_set_level(LOG_LEVEL_ERROR);
    plan.languages = ~0U;
    binaries = binaries_create(false);
    runtimes = runtimes_create(&plan, binaries);
    tracker = tracker_create(&fake_system, binaries, 1);
    tracker_set_observer(tracker, runtimes_observer(runtimes));
    functions_add(runtimes_functions(runtimes), FUNCTION_KEY,
                  &(struct runtime_function){.name = string_copy("turn")});
    exec(1);
    map(1, 0x1000, "/python", &python_runtime);
    return 0;
}

static int tear_down(__attribute__((unused)) void **state)
{
    tracker_destroy(tracker);
    for (uint32_t pid = 0; pid < PIDS; pid++)
        assert_slots(pid, 0, 0, 0);
    runtimes_destroy(runtimes);
    binaries_destroy(binaries);
    return 0;
}

TEST(a_process_has_room_for_three_runtimes)
{
    map(1, 0x2000, "/libc", NULL);
    map(1, 0x3000, "/ruby", &ruby_runtime);
    map(1, 0x4000, "/php", &php_runtime);
    map(1, 0x5000, "/other-python", &python_runtime);
    assert_slots(1, 0x1000, 0x3000, 0x4000);
    assert_true(is_named(1, fake_walker.targets[1][2]));
}

TEST(a_runtime_that_is_not_read_leaves_no_gap_in_the_slots)
{
    plan.languages = ~(1U << LANGUAGE_RUBY);
    exec(1);
    map(1, 0x1000, "/unknown-python", &python_runtime);
    map(1, 0x2000, "/ruby", &ruby_runtime);
    map(1, 0x3000, "/php", &php_runtime);
    assert_slots(1, 0x3000, 0, 0);
}

TEST(a_runtime_that_is_loaded_again_or_covered_gives_up_its_slot)
{
    struct walk_target former = fake_walker.targets[1][0];
    map(1, 0x7000, "/python", &python_runtime);
    assert_slots(1, 0x7000, 0, 0);
    assert_false(is_named(1, former));
    map(1, 0x7000, "/libc", NULL);
    map(1, 0x8000, "/php", &php_runtime);
    assert_slots(1, 0x8000, 0, 0);
}

TEST(a_child_has_its_parents_runtime_until_it_calls_exec)
{
    struct walk_target inherited = fake_walker.targets[1][0];
    fork_from(1, 2);
    assert_slots(2, 0x1000, 0, 0);
    assert_true(is_named(2, inherited));
    exec(2);
    assert_slots(2, 0, 0, 0);
    assert_false(is_named(2, inherited));
    map(2, 0x1000, "/other-python", &python_runtime);
    assert_false(is_named(2, inherited));
    assert_true(is_named(2, fake_walker.targets[2][0]));
    assert_true(is_named(1, inherited));
}

TEST(a_reused_pid_has_only_its_new_runtime)
{
    exec(3);
    map(3, 0x9000, "/ruby", &ruby_runtime);
    fork_from(1, 2);
    struct walk_target former = fake_walker.targets[2][0];
    apply((struct record){PERF_RECORD_EXIT, 0, 2, 2});
    fork_from(3, 2);
    tracker_advance(tracker, now_ns += 10 * NS_PER_S); /* This deletes the former process. */
    assert_slots(2, 0x9000, 0, 0);
    assert_false(is_named(2, former));
}

TEST(a_process_that_has_exited_is_soon_removed)
{
    apply((struct record){PERF_RECORD_EXIT, 0, 1, 1});
    assert_true(is_named(1, fake_walker.targets[1][0]));
    tracker_advance(tracker, now_ns += 10 * NS_PER_S);
    assert_slots(1, 0, 0, 0);
}

TEST(an_unknown_function_and_a_cut_walk_are_marked)
{
    struct cursor frames =
        sample(1, fake_walker.targets[1][0], (struct walk_frame){.key = FUNCTION_KEY + 1}, false);
    const struct runtime_frame *frame = (const void *)frames.at;
    assert_int_equal(frames.left, 2 * sizeof *frame);
    assert_int_equal(frame[0].function, FUNCTION_UNKNOWN);
    assert_int_equal(frame[1].function, FUNCTION_TRUNCATED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_process_has_room_for_three_runtimes),
        FIXTURE_TEST(a_runtime_that_is_not_read_leaves_no_gap_in_the_slots),
        FIXTURE_TEST(a_runtime_that_is_loaded_again_or_covered_gives_up_its_slot),
        FIXTURE_TEST(a_child_has_its_parents_runtime_until_it_calls_exec),
        FIXTURE_TEST(a_reused_pid_has_only_its_new_runtime),
        FIXTURE_TEST(a_process_that_has_exited_is_soon_removed),
        FIXTURE_TEST(an_unknown_function_and_a_cut_walk_are_marked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
