/* Each thread holds a reference to its process, so a process lives until its last thread is
 * deleted. A periodic sweep deletes a thread two seconds or more after its exit record, because the
 * thread can still be sampled while the kernel tears it down. When an exec or a reused pid replaces
 * a process, the old process is only removed from the index, and a later sweep deletes its
 * threads. */
#include "agent/process/tracker.h"

#include <stdio.h>

#include "agent/process/changes.h"
#include "shared/base/clock.h"
#include "shared/base/text.h"

#define SWEEP_INTERVAL_NS ((uint64_t)NS_PER_S)
/* A sweep visits every thread, so it is skipped until one in this many threads has exited. */
#define SWEEP_SHARE 16
#define EXIT_GRACE_NS ((uint64_t)(2 * NS_PER_S))
/* Every thread is checked this often for whether it still runs, because an exit is not reported if
 * its record was lost or the process has left the sampled cgroup. */
#define LIVENESS_CHECK_INTERVAL_NS ((uint64_t)(30 * NS_PER_S))

struct tracker {
    struct system *system;
    struct binaries *binaries;
    struct changes changes;
    struct map processes; /* By pid. */
    struct map threads;   /* By pid and tid. */
    uint64_t last_instance, last_version;
    uint64_t now_ns, sweep_ns, liveness_check_ns;
    size_t ended_count; /* Threads waiting to be swept. Some may be counted twice. */
};

struct tracker *tracker_create(struct system *system, struct binaries *binaries,
                               uint64_t first_instance)
{
    struct tracker *tracker = NEW(struct tracker);
    tracker->system = tracker->changes.system = system;
    tracker->binaries = tracker->changes.binaries = binaries;
    tracker->last_instance = first_instance - 1;
    return tracker;
}

static struct process *find_process(const struct tracker *tracker, uint32_t pid)
{
    return map_get_pointer(&tracker->processes, MAP_KEY(0, pid));
}

static struct thread *find_thread(const struct tracker *tracker, const struct process *process,
                                  uint32_t tid)
{
    struct thread *thread = map_get_pointer(&tracker->threads, MAP_KEY(process->pid, tid));
    return thread && thread->process == process ? thread : NULL;
}

static void end_thread(struct tracker *tracker, struct thread *thread)
{
    if (!thread || thread->has_exited)
        return;
    thread->has_exited = true;
    thread->exit_ns = tracker->now_ns;
    tracker->ended_count++;
}

static void process_deinit(struct process *process)
{
    mappings_release(process->mappings);
    labels_deinit(&process->labels);
    free(process->exe);
    free(process->cgroup);
    workload_deinit(&process->workload);
}

static void free_thread(struct tracker *tracker, struct thread *thread)
{
    struct process *process = thread->process;
    free(thread);
    if (--process->references > 0)
        return;
    if (find_process(tracker, process->pid) == process)
        map_remove(&tracker->processes, MAP_KEY(0, process->pid));
    process_deinit(process);
    free(process);
}

void tracker_destroy(struct tracker *tracker)
{
    if (!tracker)
        return;
    changes_deinit(&tracker->changes);
    MAP_EACH (entry, &tracker->threads)
        free_thread(tracker, map_pointer(entry->value));
    map_deinit(&tracker->threads);
    map_deinit(&tracker->processes);
    free(tracker);
}

/* Gives the process a new version, so that the batch writer describes it again. */
static void bump_version(struct tracker *tracker, struct process *process)
{
    process->version = ++tracker->last_version;
}

static void rename_thread(struct tracker *tracker, struct thread *thread, const char *name)
{
    if (thread->version && strcmp(thread->name, name) == 0)
        return;
    snprintf(thread->name, sizeof thread->name, "%s", name);
    thread->version = ++tracker->last_version;
    if (thread->tid == thread->process->pid) {
        memcpy(thread->process->comm, thread->name, sizeof thread->name);
        bump_version(tracker, thread->process);
    }
}

/* Adds a thread, which replaces any thread with the same ids. The replaced thread is freed last,
 * because name may point into it. */
static struct thread *add_thread(struct tracker *tracker, struct process *process, uint32_t tid,
                                 const char *name)
{
    struct thread *thread = NEW(struct thread);
    *thread = (struct thread){.process = process, .tid = tid};
    process->references++;
    rename_thread(tracker, thread, name);
    struct thread *former = map_get_pointer(&tracker->threads, MAP_KEY(process->pid, tid));
    map_put_pointer(&tracker->threads, MAP_KEY(process->pid, tid), thread);
    if (former)
        free_thread(tracker, former);
    return thread;
}

/* Adds a process, which inherits the ancestor's cgroup and labels. The caller must add a thread to
 * it. */
static struct process *add_process(struct tracker *tracker, uint32_t pid,
                                   const struct process *ancestor)
{
    struct process *process = NEW(struct process);
    process->pid = pid;
    process->instance = ++tracker->last_instance;
    bump_version(tracker, process);
    if (ancestor) {
        string_replace(&process->cgroup, ancestor->cgroup);
        workload_copy(&process->workload, &ancestor->workload);
        labels_copy(&process->labels, &ancestor->labels);
    }
    const struct process *former = find_process(tracker, pid);
    tracker->ended_count += former ? former->references : 0;
    map_put_pointer(&tracker->processes, MAP_KEY(0, pid), process);
    return process;
}

static void set_cgroup(struct tracker *tracker, struct process *process, const char *cgroup)
{
    /* The root is ignored, because under cgroup v1 an exiting process appears to be there. */
    if (!cgroup ||
        (process->cgroup && (strcmp(cgroup, "/") == 0 || strcmp(cgroup, process->cgroup) == 0)))
        return;
    string_replace(&process->cgroup, cgroup);
    if (tracker->system->identify_cgroup)
        tracker->system->identify_cgroup(tracker->system, cgroup, &process->workload);
    bump_version(tracker, process);
}

static void set_labels(struct tracker *tracker, struct process *process,
                       const struct labels *labels)
{
    labels_copy(&process->labels, labels);
    process->has_labels = true;
    bump_version(tracker, process);
}

/* Reads a process's cgroup and labels through a live thread, since the leader may have exited.
 * Labels are read only once, because servers overwrite their environment to set a process title. */
static void describe(struct tracker *tracker, struct process *process, uint32_t tid)
{
    struct system *system = tracker->system;
    process->described_ns = tracker->now_ns;
    AUTO_FREE char *cgroup = system->read_cgroup ? system->read_cgroup(system, tid) : NULL;
    set_cgroup(tracker, process, cgroup);
    SCOPED(labels) labels = {0};
    if (!process->has_labels && system->read_labels && system->read_labels(system, tid, &labels))
        set_labels(tracker, process, &labels);
}

static struct mappings *open_mappings(struct tracker *tracker,
                                      const struct process_snapshot *snapshot)
{
    struct mappings *mappings = NULL;
    for (size_t i = 0; i < snapshot->mapping_count; i++) {
        const struct record_mapping *found = &snapshot->mappings[i];
        struct binary *binary =
            binaries_for_mapping(tracker->binaries, tracker->system, snapshot->reader_tid, found);
        mappings_add(&mappings,
                     &(struct mapping){found->start, found->end, found->file_offset, binary});
        binary_release(binary);
    }
    return mappings;
}

static void apply_snapshot(struct tracker *tracker, struct process *process,
                           const struct process_snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->thread_count; i++) {
        const struct thread_snapshot *found = &snapshot->threads[i];
        struct thread *thread = find_thread(tracker, process, found->tid);
        if (!thread)
            thread = add_thread(tracker, process, found->tid, found->name);
        rename_thread(tracker, thread, found->name);
        if (found->has_exited)
            end_thread(tracker, thread);
    }
    if (snapshot->mapping_count > 0) {
        struct mappings *mappings = open_mappings(tracker, snapshot);
        mappings_release(process->mappings);
        process->mappings = mappings;
    }
    if (snapshot->exe && !process->exe) {
        process->exe = string_copy(snapshot->exe);
        bump_version(tracker, process);
    }
    describe(tracker, process, snapshot->reader_tid);
}

/* Updates a process from the system, if it still exists there. Returns NULL if the process is
 * unknown to both the tracker and the system. */
static struct process *load(struct tracker *tracker, uint32_t pid)
{
    struct system *system = tracker->system;
    struct process *process = find_process(tracker, pid);
    struct process_snapshot snapshot;
    if (process)
        process->is_stale = false;
    if (!system->read_process || !system->read_process(system, pid, &snapshot))
        return process;
    bool missed_exec =
        process && process->exe && snapshot.exe && strcmp(process->exe, snapshot.exe) != 0;
    if (!process || missed_exec)
        process = add_process(tracker, pid, process);
    apply_snapshot(tracker, process, &snapshot);
    return process;
}

void tracker_load(struct tracker *tracker, uint32_t pid)
{
    load(tracker, pid);
}

/* Returns the thread. If neither the records nor the system know it, adds an empty one. */
static struct thread *require_thread(struct tracker *tracker, uint32_t pid, uint32_t tid)
{
    struct process *process = find_process(tracker, pid);
    if (!process)
        process = load(tracker, pid);
    if (!process)
        process = add_process(tracker, pid, NULL);
    struct thread *thread = find_thread(tracker, process, tid);
    return thread ? thread : add_thread(tracker, process, tid, process->comm);
}

static void apply_fork(struct tracker *tracker, const struct change *change)
{
    /* A parent outside the agent's PID namespace is unknown. The child is loaded when it is first
     * sampled. */
    if (change->parent_pid == 0)
        return;
    const struct thread *creator = require_thread(tracker, change->parent_pid, change->parent_tid);
    struct process *parent = creator->process, *process = parent;
    if (change->pid != change->parent_pid) {
        process = add_process(tracker, change->pid, parent);
        string_replace(&process->exe, parent->exe);
        process->mappings = mappings_share(parent->mappings);
        process->has_labels = parent->has_labels;
        process->is_stale = parent->is_stale;
    }
    add_thread(tracker, process, change->tid, creator->name);
}

static void apply_exec(struct tracker *tracker, const struct change *change)
{
    struct process *process = add_process(tracker, change->pid, find_process(tracker, change->pid));
    process->is_starting = true;
    string_replace(&process->exe, changes_next_file(&tracker->changes, change->pid));
    set_cgroup(tracker, process, change->cgroup);
    add_thread(tracker, process, change->tid, change->text);
}

static void apply_mapping(struct tracker *tracker, const struct change *change)
{
    struct process *process = require_thread(tracker, change->pid, change->tid)->process;
    mappings_add(&process->mappings, &change->mapping);
    if (!process->exe && change->mapping.binary && change->text[0] == '/') {
        process->exe = string_copy(change->text);
        bump_version(tracker, process);
    }
}

static void apply(struct tracker *tracker, const struct change *change)
{
    struct process *process = find_process(tracker, change->pid);
    switch (change->kind) {
    case CHANGE_FORK:
        apply_fork(tracker, change);
        break;
    case CHANGE_EXEC:
        apply_exec(tracker, change);
        break;
    case CHANGE_RENAME:
        rename_thread(tracker, require_thread(tracker, change->pid, change->tid), change->text);
        break;
    case CHANGE_MAP:
        apply_mapping(tracker, change);
        break;
    case CHANGE_LABELS:
        if (process)
            set_labels(tracker, process, &change->labels);
        break;
    case CHANGE_EXIT:
        if (process)
            end_thread(tracker, find_thread(tracker, process, change->tid));
        break;
    case CHANGE_LOST:
        /* Reading every process now would take long enough to lose more records, so each process is
         * read when it is next sampled. */
        MAP_EACH (entry, &tracker->processes)
            ((struct process *)map_pointer(entry->value))->is_stale = true;
        break;
    }
}

static void sweep(struct tracker *tracker)
{
    struct system *system = tracker->system;
    bool checks_liveness = system->is_running && tracker->now_ns >= tracker->liveness_check_ns;
    if (checks_liveness)
        tracker->liveness_check_ns = tracker->now_ns + LIVENESS_CHECK_INTERVAL_NS;
    tracker->sweep_ns = tracker->now_ns + SWEEP_INTERVAL_NS;
    if (!checks_liveness && tracker->ended_count * SWEEP_SHARE < tracker->threads.count)
        return;

    size_t still_waiting = 0;
    AUTO_FREE ARRAY(struct thread *) ended = {0};
    MAP_EACH (entry, &tracker->threads) {
        struct thread *thread = map_pointer(entry->value);
        if (checks_liveness && !thread->has_exited && !system->is_running(system, thread->tid))
            end_thread(tracker, thread);
        if (find_process(tracker, thread->process->pid) != thread->process ||
            (thread->has_exited && tracker->now_ns - thread->exit_ns >= EXIT_GRACE_NS))
            ARRAY_PUSH(ended, thread);
        else
            still_waiting += thread->has_exited;
    }
    tracker->ended_count = still_waiting;
    ARRAY_EACH (thread, ended) {
        map_remove(&tracker->threads, MAP_KEY((*thread)->process->pid, (*thread)->tid));
        free_thread(tracker, *thread);
    }
}

void tracker_note(struct tracker *tracker, const struct record *record)
{
    changes_note(&tracker->changes, record);
}

void tracker_advance(struct tracker *tracker, uint64_t time_ns)
{
    for (;;) {
        const struct change *change = changes_due(&tracker->changes, time_ns);
        if (!change)
            break;
        tracker->now_ns = MAX(tracker->now_ns, change->time_ns);
        apply(tracker, change);
        changes_pop(&tracker->changes);
    }
    tracker->now_ns = MAX(tracker->now_ns, time_ns);
    if (tracker->now_ns >= tracker->sweep_ns)
        sweep(tracker);
}

struct thread *tracker_thread(struct tracker *tracker, uint32_t pid, uint32_t tid,
                              uint64_t described_since_ns)
{
    const struct process *known = find_process(tracker, pid);
    if (known && known->is_stale)
        load(tracker, pid);
    struct thread *thread = require_thread(tracker, pid, tid);
    if (thread->process->described_ns < described_since_ns && !thread->has_exited)
        describe(tracker, thread->process, tid);
    return thread;
}

size_t tracker_thread_count(const struct tracker *tracker)
{
    return tracker->threads.count;
}

void thread_copy_deinit(struct thread_copy *copy)
{
    process_deinit(&copy->process);
}

void thread_copy_set(struct thread_copy *copy, const struct thread *thread)
{
    const struct process *from = thread->process;
    struct process *to = &copy->process;
    if (!copy->thread.process || to->version != from->version) {
        thread_copy_deinit(copy);
        *to = (struct process){
            .pid = from->pid, .instance = from->instance, .version = from->version};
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
