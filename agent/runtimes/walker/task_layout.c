/* No BPF helper gives the thread pointer, or the pid that a task in a nested PID namespace has in
 * the agent's. Both are in the kernel's structs, whose layout differs between builds. So the agent
 * reads the structs of two of its own threads, and looks for the values that it knows them to hold.
 * An offset is taken only if it fits both threads. */
#include "agent/runtimes/walker/task_layout.h"

#include <bpf/bpf.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent/runtimes/walk.h"
#include "agent/runtimes/walker/objects.h"
#include "shared/base/thread.h"

enum {
    TASK_WORDS = PEEK_MAX_BYTES / sizeof(uint64_t),
    PID_BYTES = 1024, /* Enough for a struct pid of the most deeply nested namespace. */
    MAX_PID_LEVEL = 32,
    MIN_KERNEL_STACK_BYTES = 16384,
    /* real_parent and parent are followed by two list heads, and then by group_leader. */
    PARENT_BEFORE_LEADER_WORDS = 6,
};

struct search {
    int program_fd;
    const struct peek_result *result; /* Each peek overwrites it. */
    uint64_t main_task, main_thread_pointer;
    uint64_t main_words[TASK_WORDS], own_words[TASK_WORDS];
    struct task_layout layout;
};

static bool peek(const struct search *search, uint64_t address, uint64_t size)
{
    uint64_t arguments[] = {address, size};
    struct bpf_test_run_opts options = {
        .sz = sizeof options, .ctx_in = arguments, .ctx_size_in = sizeof arguments};
    return bpf_prog_test_run_opts(search->program_fd, &options) == 0;
}

static bool is_kernel_address(uint64_t word)
{
    return word >> 56 == 0xff && word % sizeof word == 0;
}

/* Returns the offset at which the two tasks hold these values, or 0. */
static uint32_t find_field(const struct search *search, uint64_t main_value, uint64_t own_value)
{
    for (uint32_t i = 1; i < TASK_WORDS; i++)
        if (search->main_words[i] == main_value && search->own_words[i] == own_value)
            return i * sizeof(uint64_t);
    return 0;
}

/* Returns whether a struct pid has this id in the layout's namespace. */
static bool has_id(const struct search *search, const struct task_layout *layout, uint64_t pid_addr,
                   pid_t id)
{
    const uint64_t *upid = &search->result->words[layout->upid / sizeof(uint64_t)];
    return peek(search, pid_addr, PID_BYTES) && (uint32_t)upid[0] == (uint32_t)id &&
           upid[1] == layout->pid_namespace;
}

/* Checks whether a word of the task points to its struct pid, which ends with a struct upid for
 * each level of namespace from the outermost on. An earlier field can look like one: the inode
 * number in pidfs equals the pid until pids wrap, and a pointer of a hash chain follows it. */
static void try_thread_pid(struct search *search, uint32_t index)
{
    if (!is_kernel_address(search->own_words[index]) ||
        !peek(search, search->own_words[index], PID_BYTES))
        return;
    uint64_t words[PID_BYTES / sizeof(uint64_t)];
    memcpy(words, search->result->words, sizeof words);
    uint32_t level = (uint32_t)(words[0] >> 8 * PID_LEVEL_OFFSET);
    for (size_t first = 1;
         level <= MAX_PID_LEVEL && first + 2 * (size_t)level + 1 < PID_BYTES / sizeof *words;
         first++) {
        size_t last = first + 2 * (size_t)level;
        if ((uint32_t)words[first] != search->result->kernel_tid ||
            (uint32_t)words[last] != (uint32_t)gettid() || !is_kernel_address(words[last + 1]))
            continue;
        struct task_layout layout = search->layout;
        layout.thread_pid = index * sizeof *words;
        layout.upid = (uint32_t)(last * sizeof *words);
        layout.level = level;
        layout.pid_namespace = words[last + 1];
        if (has_id(search, &layout, search->main_words[index], getpid())) {
            search->layout = layout;
            return;
        }
    }
}

/* The parent's task has no value that the agent knows, so its usual place is checked. A kernel that
 * shuffles its structs fails the check, and only the first moments after a fork then lack frames.
 */
static void find_real_parent(struct search *search)
{
    struct task_layout *layout = &search->layout;
    size_t leader = layout->group_leader / sizeof(uint64_t),
           index = leader - PARENT_BEFORE_LEADER_WORDS;
    if (leader <= PARENT_BEFORE_LEADER_WORDS)
        return;
    uint64_t parent = search->main_words[index];
    if (!is_kernel_address(parent) || parent != search->own_words[index] ||
        !peek(search, parent + layout->group_leader, sizeof(uint64_t)) ||
        !peek(search, search->result->words[0] + layout->thread_pid, sizeof(uint64_t)))
        return;
    /* A parent outside the agent's PID namespace has no id there. */
    if (getppid() == 0 ? parent == search->main_words[index + 1]
                       : has_id(search, layout, search->result->words[0], getppid()))
        layout->real_parent = (uint32_t)(index * sizeof(uint64_t));
}

/* Looks for the registers of this very system call at the top of the kernel stack, on x86-64. */
static void find_registers(struct search *search)
{
    for (uint32_t i = 1; i < TASK_WORDS; i++) {
        uint64_t stack = search->own_words[i];
        if (!is_kernel_address(stack) || stack % 4096 != 0 || stack == search->main_words[i])
            continue;
        for (uint32_t end = MIN_KERNEL_STACK_BYTES; end <= 4 * MIN_KERNEL_STACK_BYTES; end *= 2) {
            peek(search, stack + end - PEEK_PIECE_BYTES, PEEK_PIECE_BYTES);
            for (uint32_t at = 0; at + sizeof(struct walk_registers) <= PEEK_PIECE_BYTES;
                 at += sizeof(uint64_t)) {
                const struct walk_registers *found =
                    (const void *)&search->result->words[at / sizeof(uint64_t)];
                if (found->system_call != SYS_bpf || found->rdi != BPF_PROG_TEST_RUN ||
                    (uintptr_t)__builtin_frame_address(0) - found->sp >= MIN_KERNEL_STACK_BYTES)
                    continue;
                search->layout.stack = i * sizeof(uint64_t);
                search->layout.registers = end - PEEK_PIECE_BYTES + at;
                return;
            }
        }
    }
}

static void *search_from_thread(void *context)
{
    struct search *search = context;
    struct task_layout *layout = &search->layout;
    peek(search, search->main_task, PEEK_MAX_BYTES);
    memcpy(search->main_words, search->result->words, PEEK_MAX_BYTES);
    peek(search, 0, PEEK_MAX_BYTES);
    memcpy(search->own_words, search->result->words, PEEK_MAX_BYTES);

    layout->thread_pointer =
        find_field(search, search->main_thread_pointer, (uintptr_t)__builtin_thread_pointer());
    layout->group_leader = find_field(search, search->main_task, search->main_task);
    for (uint32_t i = 1; i < TASK_WORDS && !layout->thread_pid; i++)
        if (search->own_words[i] != search->main_words[i])
            try_thread_pid(search, i);
    if (layout->group_leader && layout->thread_pid)
        find_real_parent(search);
    find_registers(search);
    return NULL;
}

bool task_layout_find(struct task_layout *layout, struct error *err)
{
    OWNED(bpf_object) object = bpf_object_create(BPF_SOURCE_PEEK, err);
    if (!object || !bpf_object_load_all(object, err))
        return false;
    void *result = mmap(NULL, sizeof(struct peek_result), PROT_READ, MAP_SHARED,
                        bpf_object__find_map_fd_by_name(object, "result"), 0);
    if (result == MAP_FAILED)
        return error_errno(err, "mapping a BPF table");
    AUTO_FREE struct search *search = NEW(struct search);
    search->program_fd = bpf_program__fd(bpf_object__next_program(object, NULL));
    search->result = result;
    search->main_thread_pointer = (uintptr_t)__builtin_thread_pointer();
    /* On arm64 the kernel saves the main thread's thread pointer only when it switches that out. */
    usleep(1);
    bool can_run = peek(search, 0, 0);
    if (can_run) {
        search->main_task = search->result->task;
        pthread_join(thread_start("layout", search_from_thread, search), NULL);
    }
    munmap(result, sizeof(struct peek_result));
    *layout = search->layout;
    if (!can_run)
        return error_set(err, ERROR_SYSTEM, NEEDS_NEWER_KERNEL);
    if (!layout->thread_pointer || !layout->group_leader || !layout->thread_pid)
        return error_set(err, ERROR_SYSTEM,
                         "the agent cannot find where this kernel keeps a thread's %s; "
                         "lockdown=confidentiality would cause that",
                         layout->thread_pointer ? "ids" : "thread pointer");
    return true;
}
