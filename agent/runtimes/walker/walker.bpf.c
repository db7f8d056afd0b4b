/* The BPF program that runs at each sample. If the sampled process holds an interpreter, it copies
 * the thread's frames into a ring. It only reads the process's memory, and never waits for a page.
 */
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#define WALK_PART __attribute__((noinline))
#include "agent/runtimes/walker/driver.h"
#include "agent/runtimes/walker/settings.h"

/* The kernel lets only a program with a GPL-compatible licence read a process's memory. */
char program_license[] SEC("license") = "Dual MIT/GPL";

#define TABLE(name, kind, entries, key_type, value_type) \
    struct {                                             \
        __uint(type, kind);                              \
        __uint(max_entries, entries);                    \
        __uint(key_size, sizeof(key_type));              \
        __uint(value_size, sizeof(value_type));          \
    } name SEC(".maps")

TABLE(settings, BPF_MAP_TYPE_ARRAY, 1, uint32_t, struct walker_settings);
/* The agent gives this an entry for each CPU. A per-CPU array cannot have such large entries. */
TABLE(scratches, BPF_MAP_TYPE_ARRAY, 1, uint32_t, struct walk_scratch);
/* By target_key. */
TABLE(targets, BPF_MAP_TYPE_HASH, MAX_TARGETS, uint64_t, struct walk_target);
/* By a function's key, the generation in which it was sent. */
TABLE(described, BPF_MAP_TYPE_LRU_HASH, 16384, uint64_t, uint64_t);
/* By the target_key of a thread, what its last walk remembered. */
TABLE(remembered, BPF_MAP_TYPE_LRU_HASH, 4096, uint64_t, uint64_t);

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4096); /* The agent sets the size. */
} records SEC(".maps");

WALK_INLINE const struct walker_settings *get_settings(void)
{
    uint32_t zero = 0;
    return bpf_map_lookup_elem(&settings, &zero);
}

WALK_INLINE struct walk_scratch *walk_scratch(void)
{
    uint32_t cpu = bpf_get_smp_processor_id();
    return bpf_map_lookup_elem(&scratches, &cpu);
}

WALK_INLINE bool walk_copy(uint64_t runtime_addr, void *out, uint32_t size)
{
    return bpf_probe_read_user(out, size, (const void *)runtime_addr) == 0;
}

WALK_INLINE bool walk_is_described(uint64_t key)
{
    const struct walker_settings *given = get_settings();
    const uint64_t *generation = bpf_map_lookup_elem(&described, &key);
    return given && generation && *generation == given->generation;
}

WALK_INLINE void walk_set_described(uint64_t key)
{
    const struct walker_settings *given = get_settings();
    if (given)
        bpf_map_update_elem(&described, &key, &given->generation, BPF_ANY);
}

WALK_INLINE bool has_room_for(uint64_t size)
{
    const struct walker_settings *given = get_settings();
    return given && bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) + size <= given->full_bytes;
}

WALK_INLINE void walk_send_function(struct walk_scratch *scratch, uint32_t text_bytes)
{
    uint64_t size = sizeof scratch->function + text_bytes;
    if (has_room_for(size) &&
        bpf_ringbuf_output(&records, &scratch->function, size, BPF_RB_NO_WAKEUP) == 0)
        walk_set_described(scratch->function.key);
}

WALK_INLINE uint64_t kernel_word(uint64_t address)
{
    uint64_t word = 0;
    bpf_probe_read_kernel(&word, sizeof word, (const void *)address);
    return word;
}

/* Returns a task's id as the agent sees it, or 0 if it is outside the agent's PID namespace. */
WALK_INLINE uint32_t task_id(const struct task_layout *layout, uint64_t task)
{
    uint64_t pid = kernel_word(task + layout->thread_pid);
    struct kernel_upid upid = {0};
    if ((uint32_t)kernel_word(pid + PID_LEVEL_OFFSET) >= layout->level)
        bpf_probe_read_kernel(&upid, sizeof upid, (const void *)(pid + layout->upid));
    return upid.pid_namespace == layout->pid_namespace ? upid.number : 0;
}

WALK_INLINE const struct walk_target *find_target(uint32_t pid, unsigned slot)
{
    uint64_t key = target_key(pid, slot);
    return bpf_map_lookup_elem(&targets, &key);
}

/* Walks the thread with one of its process's interpreters. Returns whether to try the next one. */
WALK_PART int walk_with_target(uint32_t pid, uint32_t slot)
{
    struct walk_scratch *scratch = walk_scratch();
    const struct walk_target *target = find_target(pid, slot);
    if (!scratch || !target)
        return false;
    scratch->walk.target = *target;
    uint64_t key = target_key(scratch->stack.tid, slot);
    const uint64_t *found = bpf_map_lookup_elem(&remembered, &key);
    uint64_t former = scratch->walk.remembered = found ? *found : 0;
    walk_thread();
    if (scratch->walk.remembered != former)
        bpf_map_update_elem(&remembered, &key, &scratch->walk.remembered, BPF_ANY);
    return scratch->stack.frame_count == 0;
}

/* Returns 1, so that the kernel goes on to write the sample. */
SEC("perf_event")
int farstack_walk(__attribute__((unused)) void *context)
{
    const struct walker_settings *given = get_settings();
    struct walk_scratch *scratch = walk_scratch();
    if (!given || !scratch)
        return 1;
    const struct task_layout *layout = &given->task;
    uint64_t task = bpf_get_current_task(), leader = kernel_word(task + layout->group_leader);
    uint32_t pid = task_id(layout, leader);
    if (pid == 0)
        return 1;
    scratch->walk.pid = pid;
    /* The agent may not have heard of a fork yet, so the parent's interpreter is tried. The agent
     * discards the walk if the process turns out to run something else. */
    bool is_inherited = !find_target(pid, 0);
    if (is_inherited) {
        uint64_t parent = layout->real_parent ? kernel_word(leader + layout->real_parent) : leader;
        pid = task_id(layout, kernel_word(parent + layout->group_leader));
        if (!find_target(pid, 0))
            return 1;
    }

    scratch->stack.start_ns = bpf_ktime_get_ns();
    scratch->stack.tid = task_id(layout, task);
    scratch->stack.frame_count = 0;
    scratch->seed = given->seed;
    scratch->walk.thread_pointer = kernel_word(task + layout->thread_pointer);
    if (layout->stack)
        bpf_probe_read_kernel(
            &scratch->walk.registers, sizeof scratch->walk.registers,
            (const void *)(kernel_word(task + layout->stack) + layout->registers));
    for (unsigned slot = 0; slot < WALK_TARGETS_IN_PROCESS && walk_with_target(pid, slot); slot++)
        ;
    uint64_t count = masked(scratch->stack.frame_count, 2 * WALK_MAX_UNITS - 1);
    if (count > WALK_MAX_UNITS || (is_inherited && count == 0))
        return 1;
    /* An empty walk takes the place of one that does not fit, or the sample could take another's.
     */
    if (!has_room_for(count * sizeof(struct walk_frame)))
        count = scratch->stack.frame_count = scratch->stack.reached_root = 0;
    bool wakes =
        scratch->needs_agent || bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) >= given->wake_bytes;
    scratch->stack.end_ns = bpf_ktime_get_ns();
    bpf_ringbuf_output(&records, &scratch->stack,
                       sizeof scratch->stack + count * sizeof(struct walk_frame),
                       wakes ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
    return 1;
}
