/* Walks a real Python that waits for input, through a memory in which tests can hide or change some
 * bytes. */
#include "tests/unit/agent/testing.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/process/proc_maps.h"
#include "agent/runtimes/survey.h"
#include "agent/runtimes/walker.h"

#define PYTHON "/usr/bin/python3"
/* It prints the address of the innermost function's name, and waits until it is killed. */
#define SCRIPT                                                                        \
    "import os\n"                                                                     \
    "def innermost():\n"                                                              \
    "    os.write(1, b'%x\\n' % id(innermost.__code__.co_qualname)); os.read(0, 1)\n" \
    "def again(n): again(n - 1) if n else innermost()\n"                              \
    "again(2)\n"
#define STRING_BYTES 64 /* Enough for the object with that name. */

static pid_t python;
static uint64_t name_addr;
static struct walk_target target;
static struct process_memory real_memory;
static enum {
    NAME_PRESENT,
    NAME_ABSENT,
    NAME_CHANGED
} name_state;
static struct functions functions;
static size_t described_count;

static bool read_memory(__attribute__((unused)) struct process_memory *memory,
                        uint64_t runtime_addr, void *out, size_t size)
{
    bool is_name = runtime_addr - name_addr < STRING_BYTES;
    if ((is_name && name_state == NAME_ABSENT) ||
        !real_memory.read(&real_memory, runtime_addr, out, size))
        return false;
    char *text = is_name ? memmem(out, size, "innermost", strlen("innermost")) : NULL;
    if (text && name_state == NAME_CHANGED)
        *text = 'I';
    return true;
}

static void add_function(__attribute__((unused)) void *context, struct cursor record)
{
    struct function_record head;
    cursor_read(&record, &head, sizeof head);
    struct cursor texts[WALK_TEXTS];
    for (size_t i = 0; i < WALK_TEXTS; i++)
        texts[i] = cursor_split(&record, head.copied_bytes[i]);
    assert_true(!record.failed && record.left == 0);
    struct runtime_function function = {0};
    assert_true(python_runtime.decode(&head.parts, texts, &function));
    functions_add(&functions, head.key, &function);
    described_count++;
}

static struct process_memory memory = {.read = read_memory};
static struct local_walk local = {
    .target = &target, .memory = &memory, .functions = &functions, .visit = add_function};

static int start_python(__attribute__((unused)) void **state)
{
    int input[2], output[2];
    if (pipe(input) != 0 || pipe(output) != 0 || (python = fork()) < 0)
        return 1;
    if (python == 0) {
        dup2(input[0], STDIN_FILENO);
        dup2(output[1], STDOUT_FILENO);
        close(input[1]);
        execl(PYTHON, PYTHON, "-S", "-c", SCRIPT, NULL);
        _exit(1);
    }
    close(output[1]);
    char line[32] = "";
    SCOPED(survey) survey = {0};
    survey_command(&survey, PYTHON);
    if (read(output[0], line, sizeof line - 1) <= 0 || survey.runtimes.count != 1)
        return 1;
    name_addr = strtoull(line, NULL, 16);
    for (struct task_status status = {0}; status.state != 'S';)
        if (!procfs_read_task((uint32_t)python, (uint32_t)python, &status))
            return 1;

    /* The program is the lowest mapping, and Debian's is position-independent only on arm64. */
    SCOPED(proc_maps) maps = {0};
    proc_maps_read(&maps, (uint32_t)python, true);
    uint64_t start = maps.list.items[0].start;
    target = (struct walk_target){.load_bias = start > UINT32_MAX ? start : 0,
                                  .language = LANGUAGE_PYTHON};
    memcpy(target.layout, survey.runtimes.items[0].build.layout, sizeof target.layout);
    real_memory = process_memory_open((uint32_t)python);
    return 0;
}

static int stop_python(__attribute__((unused)) void **state)
{
    return kill(python, SIGKILL) != 0 || waitpid(python, NULL, 0) != python;
}

static int set_up(__attribute__((unused)) void **state)
{
    name_state = NAME_PRESENT;
    described_count = local.seed = 0;
    functions = (struct functions){0};
    return 0;
}

static int tear_down(__attribute__((unused)) void **state)
{
    functions_deinit(&functions);
    return 0;
}

/* Checks the names of the thread's frames, and returns the innermost frame. */
static struct walk_frame walk_expecting(const char *expected)
{
    SCOPED_BUFFER out = {0};
    SCOPED_BUFFER names = {0};
    local_walk_thread(&local, process_memory_thread_pointer(&real_memory, (uint32_t)python), &out);
    const struct walk_record *record = (const void *)out.data;
    const struct walk_frame *frames = (const void *)(record + 1);
    assert_true(record->reached_root);
    for (const struct walk_frame *frame = frames; frame < frames + record->frame_count; frame++) {
        const struct runtime_function *function = functions_find(&functions, frame->key);
        if (!(frame->flags & WALK_IS_BOUNDARY))
            buffer_printf(&names, "%s ", function ? function->name : "?");
    }
    assert_string_equal(buffer_string(&names), expected);
    return frames[0];
}

TEST(each_function_is_described_once)
{
    walk_expecting("innermost again again again <module> ");
    walk_expecting("innermost again again again <module> ");
    assert_int_equal(described_count, 3);
}

TEST(other_contents_at_the_same_address_are_another_function)
{
    walk_expecting("innermost again again again <module> ");
    name_state = NAME_CHANGED;
    walk_expecting("Innermost again again again <module> ");
}

TEST(keys_depend_on_the_seed)
{
    uint64_t key = walk_expecting("innermost again again again <module> ").key;
    local.seed++;
    assert_int_not_equal(walk_expecting("innermost again again again <module> ").key, key);
}

TEST(a_function_on_an_absent_page_is_described_later)
{
    name_state = NAME_ABSENT;
    struct walk_frame unread = walk_expecting("? again again again <module> ");
    assert_int_equal(unread.flags, WALK_IS_UNREAD);
    assert_int_equal(local_walk_describe(&local, &unread), 0);
    name_state = NAME_PRESENT;
    uint64_t key = local_walk_describe(&local, &unread);
    assert_string_equal(functions_find(&functions, key)->name, "innermost");
    assert_int_equal(walk_expecting("innermost again again again <module> ").key, key);
}

TEST(a_function_that_was_replaced_meanwhile_stays_unknown)
{
    name_state = NAME_ABSENT;
    struct walk_frame unread = walk_expecting("? again again again <module> ");
    name_state = NAME_PRESENT;
    unread.key += 4096; /* So the function that is there now has its name elsewhere. */
    assert_int_equal(local_walk_describe(&local, &unread), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(each_function_is_described_once),
        FIXTURE_TEST(other_contents_at_the_same_address_are_another_function),
        FIXTURE_TEST(keys_depend_on_the_seed),
        FIXTURE_TEST(a_function_on_an_absent_page_is_described_later),
        FIXTURE_TEST(a_function_that_was_replaced_meanwhile_stays_unknown),
    };
    return cmocka_run_group_tests(tests, start_python, stop_python);
}
