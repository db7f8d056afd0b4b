#include "agent/process/blocked_thread.h"

#include <sys/uio.h>

#include "agent/process/procfs.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

static enum thread_state read_state(uint32_t pid, uint32_t tid)
{
    struct task_status status;
    if (!procfs_read_task(pid, tid, &status) || status.has_exited)
        return THREAD_STATE_NONE;
    return status.state == 'R'   ? THREAD_STATE_RUNNABLE
           : status.state == 'D' ? THREAD_STATE_IO
                                 : THREAD_STATE_SLEEP;
}

/* Cuts the last word off the line, and returns its value. */
static uint64_t take_last_number(char *line)
{
    char *space = line ? strrchr(line, ' ') : NULL;
    if (!space)
        return 0;
    *space = '\0';
    return strtoull(space + 1, NULL, 0);
}

/* Like the kernel's copy, it ends early at the first page that cannot be read. */
static struct cursor copy_stack(uint32_t tid, uint64_t sp, size_t bytes, struct buffer *room)
{
    struct iovec to = {buffer_reserve(room, bytes), bytes}, from = {map_pointer(sp), bytes};
    ssize_t copied = process_vm_readv((pid_t)tid, &to, 1, &from, 1, 0);
    return cursor_over(to.iov_base, (size_t)MAX(copied, 0));
}

void blocked_thread_read(uint32_t pid, uint32_t tid, size_t stack_bytes, struct buffer *room,
                         struct wait_snapshot *out)
{
    AUTO_FREE char *counts = file_read_line("/proc/%u/task/%u/schedstat", pid, tid);
    *out = (struct wait_snapshot){read_state(pid, tid), .run_count = take_last_number(counts)};
    if (out->state == THREAD_STATE_SLEEP || out->state == THREAD_STATE_IO) {
        /* It ends with sp and pc, even if the thread is blocked outside a system call. */
        AUTO_FREE char *call = file_read_line("/proc/%u/task/%u/syscall", pid, tid);
        out->pc = take_last_number(call);
        out->sp = take_last_number(call);
    }
    if (out->pc && stack_bytes > 0)
        out->stack = copy_stack(tid, out->sp, stack_bytes, room);
    out->time_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
}
