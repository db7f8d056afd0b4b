/* Copies some of the kernel's memory for task_layout.c. It is never attached to anything: the agent
 * runs it on its own threads while it starts, and then unloads it. */
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#include "agent/runtimes/walker/settings.h"

char program_license[] SEC("license") = "Dual MIT/GPL";

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __uint(key_size, sizeof(uint32_t));
    __uint(value_size, sizeof(struct peek_result));
    __uint(map_flags, BPF_F_MMAPABLE);
} result SEC(".maps");

/* The arguments are an address, or 0 for the calling task, and a size. */
SEC("raw_tp")
int farstack_peek(struct bpf_raw_tracepoint_args *context)
{
    uint32_t zero = 0;
    struct peek_result *out = bpf_map_lookup_elem(&result, &zero);
    if (!out)
        return 0;
    out->task = bpf_get_current_task();
    out->kernel_tid = (uint32_t)bpf_get_current_pid_tgid();
    uint64_t start = context->args[0] ? context->args[0] : out->task;
    /* A piece that cannot be read becomes zeroes. */
    for (uint64_t at = 0; at < PEEK_MAX_BYTES && at < context->args[1]; at += PEEK_PIECE_BYTES)
        bpf_probe_read_kernel((uint8_t *)out->words + at, PEEK_PIECE_BYTES, (void *)(start + at));
    return 0;
}
