#include "agent/process/thread_copy.h"

void thread_copy_deinit(struct thread_copy *copy)
{
    free(copy->process.exe);
    free(copy->process.cgroup);
    workload_deinit(&copy->process.workload);
    labels_deinit(&copy->process.labels);
    mappings_release(copy->process.mappings);
}

void thread_copy_set(struct thread_copy *copy, const struct thread *thread)
{
    const struct process *from = thread->process;
    struct process *to = &copy->process;
    if (!copy->thread.process || to->version != from->version) {
        thread_copy_deinit(copy);
        *to = (struct process){from->pid, from->instance, from->version};
        memcpy(to->comm, from->comm, sizeof to->comm);
        string_replace(&to->exe, from->exe);
        string_replace(&to->cgroup, from->cgroup);
        workload_copy(&to->workload, &from->workload);
        labels_copy(&to->labels, &from->labels);
    }
    mappings_release(to->mappings);
    to->mappings = mappings_share(from->mappings);
    to->is_starting = from->is_starting;
    copy->thread = *thread;
    copy->thread.process = to;
}
