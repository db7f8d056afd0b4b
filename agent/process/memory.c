#include "agent/process/memory.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "agent/model/plan.h"
#include "shared/base/files.h"

static bool read_file(struct process_memory *memory, uint64_t runtime_addr, void *out, size_t size)
{
    return pread(memory->fd, out, size, (off_t)runtime_addr) == (ssize_t)size;
}

struct process_memory process_memory_open(uint32_t tid)
{
    /* Unlike process_vm_readv, this file never waits for a process that handles its own faults, and
     * never reads the next program after an exec. */
    char path[32];
    snprintf(path, sizeof path, "/proc/%u/mem", tid);
    return (struct process_memory){read_file, open(path, O_RDONLY | O_CLOEXEC)};
}

void process_memory_deinit(struct process_memory *memory)
{
    file_close(&memory->fd);
}

uint64_t process_memory_thread_pointer(struct process_memory *memory, uint32_t tid)
{
    /* Only ptrace shows the register. But glibc tells the kernel of a list of robust mutexes, whose
     * head is a member of the thread's `struct pthread`. */
    uint64_t head = 0, words[128];
    size_t head_bytes;
    if (syscall(SYS_get_robust_list, tid, &head, &head_bytes) != 0 ||
        !memory->read(memory, head - sizeof words, words, sizeof words))
        return head;
    /* On x86-64 the thread pointer is the struct's start, whose first and third word point to it.
     */
    for (size_t i = COUNT_OF(words) - 2; i-- > 0;) {
        uint64_t runtime_addr = head - sizeof words + i * sizeof *words;
        if (words[i] == runtime_addr && words[i + 2] == runtime_addr)
            return runtime_addr;
    }
    return head;
}

const char *process_memory_stack_problem(const struct plan *plan)
{
    bool copies_stacks = false;
    ARRAY_EACH (event, plan->events)
        copies_stacks |= event->attr.sample_stack_user > 0;
    /* A process needs no privilege to read itself, so only a lack of the call makes this fail. */
    char from = 0, to;
    if (!copies_stacks ||
        process_vm_readv(getpid(), &(struct iovec){&to, 1}, 1, &(struct iovec){&from, 1}, 1, 0) > 0)
        return NULL;
    return "the system call process_vm_readv is denied, so the stacks of threads that already "
           "wait, and stacks with untouched pages, are cut short; allow it in the unit's "
           "SystemCallFilter or the container's seccomp profile";
}
