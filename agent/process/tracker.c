/* A change is queued as soon as its record is read, and the next tracker_advance opens its file,
 * because that is the best chance to find the files or read the environment of a short-lived
 * process. It is applied later, in time order, once all earlier samples have been handled.
 *
 * A process lives until its last thread is deleted. A periodic sweep deletes a thread two seconds
 * or more after its exit record, because it can still be sampled while the kernel tears it down.
 * When an exec or a reused pid replaces a process, a later sweep deletes the old threads. */
#include "agent/process/tracker.h"

#include <stdio.h>

#include "agent/process/cgroup.h"
#include "agent/process/moved_code.h"
#include "agent/process/procfs.h"
#include "agent/process/recent_files.h"
#include "shared/base/clock.h"

#define SWEEP_INTERVAL_NS ((uint64_t)NS_PER_S)
/* The search for exited threads visits every thread, so it is skipped until one in this many
 * threads has exited. */
#define SWEEP_SHARE 16
#define EXIT_GRACE_NS ((uint64_t)(2 * NS_PER_S))
/* Every thread is checked this often for whether it still runs, because an exit is not reported if
 * its record was lost or the process has left the sampled cgroup. */
#define LIVENESS_CHECK_INTERVAL_NS ((uint64_t)(30 * NS_PER_S))
#define MAX_UNLABELLED 4096
#define MAX_PARENTS 4096
#define MAX_LOOKAHEAD 64

/* A queued perf record, with what was read from /proc when the record arrived. */
struct change {
    uint64_t time_ns, order; /* The order of arrival breaks ties in time. */
    uint32_t type;           /* A PERF_RECORD_ value. */
    uint32_t pid, tid, parent_pid, parent_tid;
    bool is_exec, has_labels;
    char *text;                 /* The name in a COMM record, or the path in an MMAP record. */
    char *cgroup;               /* Read at an exec; may be NULL. */
    struct record_mapping file; /* The mapping as its record describes it. */
    struct mapping mapping;
    struct labels labels;
};

struct tracker {
    struct system *system;
    struct process_observer *observer; /* May be NULL. */
    struct recent_files files;
    struct moved_code moved_code;
    ARRAY(struct change) changes;
    size_t next_change;    /* The changes before this index have been applied. */
    size_t unopened_count; /* This many changes at the end have not had their files opened. */
    uint64_t last_order;
    bool is_unsorted;
    struct map unlabelled; /* The pids whose environment could not be read after an exec. */
    struct map parents;    /* The parent's pid by the child's, for recent forks. */
    struct map processes;  /* By pid. */
    struct map threads;    /* By pid and tid. */
    uint64_t last_instance, last_version;
    uint64_t now_ns, sweep_ns, liveness_check_ns;
    size_t ended_count; /* Ended threads that are not deleted yet. Some may be counted twice. */
};

struct tracker *tracker_create(struct system *system, struct binaries *binaries,
                               uint64_t first_instance)
{
    struct tracker *tracker = NEW(struct tracker);
    *tracker = (struct tracker){.system = system, .files = {system, binaries}};
    tracker->moved_code = (struct moved_code){system, binaries};
    tracker->last_instance = first_instance - 1;
    return tracker;
}

void tracker_set_observer(struct tracker *tracker, struct process_observer *observer)
{
    tracker->observer = observer;
}

#define NOTIFY(tracker, what, ...) \
    ((tracker)->observer ? (tracker)->observer->what((tracker)->observer, __VA_ARGS__) : (void)0)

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
    thread->process->running_threads--;
    thread->exit_ns = tracker->now_ns;
    tracker->ended_count++;
}

static void process_deinit(struct process *process)
{
    mappings_release(process->mappings);
    binary_release(process->program);
    labels_deinit(&process->labels);
    free(process->exe);
    free(process->cgroup);
    workload_deinit(&process->workload);
}

static void free_thread(struct tracker *tracker, struct thread *thread)
{
    struct process *process = thread->process;
    process->running_threads -= !thread->has_exited;
    free(thread);
    if (--process->references > 0)
        return;
    if (find_process(tracker, process->pid) == process)
        map_remove(&tracker->processes, MAP_KEY(0, process->pid));
    NOTIFY(tracker, on_end, process);
    moved_code_forget(&tracker->moved_code, process);
    process_deinit(process);
    free(process);
}

static void change_deinit(struct change *change)
{
    free(change->text);
    free(change->cgroup);
    binary_release(change->mapping.binary);
    labels_deinit(&change->labels);
}

void tracker_destroy(struct tracker *tracker)
{
    if (!tracker)
        return;
    for (size_t i = tracker->next_change; i < tracker->changes.count; i++)
        change_deinit(&tracker->changes.items[i]);
    ARRAY_FREE(tracker->changes);
    map_deinit(&tracker->unlabelled);
    map_deinit(&tracker->parents);
    MAP_EACH (entry, &tracker->threads)
        free_thread(tracker, map_pointer(entry->value));
    recent_files_clear(&tracker->files);
    moved_code_deinit(&tracker->moved_code);
    map_deinit(&tracker->threads);
    map_deinit(&tracker->processes);
    free(tracker);
}

static void rename_thread(struct tracker *tracker, struct thread *thread, const char *name)
{
    if (thread->version && strcmp(thread->name, name) == 0)
        return;
    snprintf(thread->name, sizeof thread->name, "%s", name);
    thread->version = ++tracker->last_version;
    if (thread->tid == thread->process->pid) {
        memcpy(thread->process->comm, thread->name, sizeof thread->name);
        thread->process->version = ++tracker->last_version;
    }
}

/* Adds a thread. An old thread with the same pid and tid is replaced. The old one is freed last,
 * because name may point into it. */
static struct thread *add_thread(struct tracker *tracker, struct process *process, uint32_t tid,
                                 const char *name)
{
    struct thread *thread = NEW(struct thread);
    *thread = (struct thread){.process = process, .tid = tid};
    process->references++;
    process->running_threads++;
    rename_thread(tracker, thread, name);
    struct thread *former = map_get_pointer(&tracker->threads, MAP_KEY(process->pid, tid));
    map_put_pointer(&tracker->threads, MAP_KEY(process->pid, tid), thread);
    if (former)
        free_thread(tracker, former);
    return thread;
}

/* Adds a process with the ancestor's cgroup and labels. The caller must add a thread to it. */
static struct process *add_process(struct tracker *tracker, uint32_t pid,
                                   const struct process *ancestor)
{
    struct process *process = NEW(struct process);
    process->pid = pid;
    process->instance = ++tracker->last_instance;
    process->version = ++tracker->last_version;
    if (ancestor) {
        string_replace(&process->cgroup, ancestor->cgroup);
        workload_copy(&process->workload, &ancestor->workload);
        labels_copy(&process->labels, &ancestor->labels);
    }
    const struct process *former = find_process(tracker, pid);
    if (former) {
        tracker->ended_count += former->references;
        NOTIFY(tracker, on_end, former);
    }
    map_put_pointer(&tracker->processes, MAP_KEY(0, pid), process);
    return process;
}

/* Takes the cgroup that one of the process's threads was found in, which may be NULL. */
static void set_cgroup(struct tracker *tracker, struct process *process, uint32_t tid,
                       const char *cgroup)
{
    struct node node = {.name = tracker->system->host, .log_dir = "/var/log", .proc_dir = "/proc"};
    /* A move to the root cgroup is ignored, because cgroup v1 shows an exiting process there. */
    bool has_moved = cgroup && (!process->cgroup ||
                                (strcmp(cgroup, "/") != 0 && strcmp(cgroup, process->cgroup) != 0));
    if (has_moved) {
        string_replace(&process->cgroup, cgroup);
        cgroup_identify(&node, tid, cgroup, &process->workload);
    }
    if (has_moved || pods_complete(&node, tid, &process->workload))
        process->version = ++tracker->last_version;
}

static void learn_exe(struct tracker *tracker, struct process *process, const char *exe)
{
    if (exe && !process->exe) {
        process->exe = string_copy(exe);
        process->version = ++tracker->last_version;
    }
}

static void learn_program(struct process *process, const char *path, struct binary *binary)
{
    if (!process->program && process->exe && strcmp(path, process->exe) == 0)
        process->program = binary_hold(binary);
}

static void set_labels(struct tracker *tracker, struct process *process,
                       const struct labels *labels)
{
    labels_copy(&process->labels, labels);
    process->has_labels = true;
    process->version = ++tracker->last_version;
}

/* Reads a process's cgroup and labels through a live thread, since the main thread may be gone.
 * Labels are read only once, because servers overwrite their environment to set a process title. */
static void describe(struct tracker *tracker, struct process *process, uint32_t tid)
{
    struct system *system = tracker->system;
    process->described_ns = tracker->now_ns;
    AUTO_FREE char *cgroup = system->read_cgroup ? system->read_cgroup(tid) : NULL;
    set_cgroup(tracker, process, tid, cgroup);
    SCOPED(labels) labels = {0};
    if (!process->has_labels && system->read_labels && system->read_labels(system, tid, &labels))
        set_labels(tracker, process, &labels);
}

struct process *tracker_load(struct tracker *tracker, uint32_t pid)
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

    for (size_t i = 0; i < snapshot.thread_count; i++) {
        const struct thread_snapshot *found = &snapshot.threads[i];
        struct thread *thread = find_thread(tracker, process, found->tid);
        if (!thread)
            thread = add_thread(tracker, process, found->tid, found->name);
        rename_thread(tracker, thread, found->name);
        if (found->has_exited)
            end_thread(tracker, thread);
    }
    learn_exe(tracker, process, snapshot.exe);
    if (snapshot.mapping_count > 0)
        mappings_release(TAKE(process->mappings));
    for (size_t i = 0; i < snapshot.mapping_count; i++) {
        struct mapping mapping =
            recent_files_open(&tracker->files, snapshot.reader_tid, &snapshot.mappings[i]);
        mappings_add(&process->mappings, &mapping);
        NOTIFY(tracker, on_mapping, process, &mapping);
        learn_program(process, snapshot.mappings[i].path, mapping.binary);
        binary_release(mapping.binary);
    }
    describe(tracker, process, snapshot.reader_tid);
    return process;
}

/* Returns the thread. If neither perf records nor /proc have described it, adds a blank one. */
static struct thread *require_thread(struct tracker *tracker, uint32_t pid, uint32_t tid)
{
    struct process *process = find_process(tracker, pid);
    if (!process)
        process = tracker_load(tracker, pid);
    if (!process)
        process = add_process(tracker, pid, NULL);
    struct thread *thread = find_thread(tracker, process, tid);
    return thread ? thread : add_thread(tracker, process, tid, process->comm);
}

static void apply_fork(struct tracker *tracker, const struct change *change)
{
    /* A parent outside the agent's PID namespace is unknown, so the child is read from /proc
     * later. */
    if (change->parent_pid == 0)
        return;
    const struct thread *creator = require_thread(tracker, change->parent_pid, change->parent_tid);
    struct process *parent = creator->process, *process = parent;
    if (change->pid != change->parent_pid) {
        process = add_process(tracker, change->pid, parent);
        string_replace(&process->exe, parent->exe);
        process->mappings = mappings_share(parent->mappings);
        process->program = binary_hold(parent->program);
        moved_code_fork(&tracker->moved_code, parent, process);
        NOTIFY(tracker, on_fork, parent, process);
        process->has_labels = parent->has_labels;
        process->is_stale = parent->is_stale;
    }
    add_thread(tracker, process, change->tid, creator->name);
}

static void apply_exec(struct tracker *tracker, const struct change *change)
{
    struct process *process = add_process(tracker, change->pid, find_process(tracker, change->pid));
    process->is_starting = true;
    /* The first file that the process goes on to map is its program. */
    size_t end = MIN(tracker->changes.count, tracker->next_change + MAX_LOOKAHEAD);
    for (size_t i = tracker->next_change; i < end && !process->exe; i++) {
        const struct change *later = &tracker->changes.items[i];
        if (later->pid == change->pid && later->mapping.binary)
            process->exe = string_copy(later->text);
    }
    set_cgroup(tracker, process, change->tid, change->cgroup);
    add_thread(tracker, process, change->tid, change->text);
}

static void apply_mapping(struct tracker *tracker, const struct change *change)
{
    struct process *process = require_thread(tracker, change->pid, change->tid)->process;
    moved_code_add_mapping(&tracker->moved_code, process, change->tid, &change->file,
                           &change->mapping);
    NOTIFY(tracker, on_mapping, process, &change->mapping);
    if (change->mapping.binary && change->text[0] == '/')
        learn_exe(tracker, process, change->text);
    /* If the start of the process was missed, exe may be the first library that it loaded since. */
    if (process->is_starting || change->time_ns == 0)
        learn_program(process, change->text, change->mapping.binary);
}

static void apply(struct tracker *tracker, const struct change *change)
{
    struct process *process = find_process(tracker, change->pid);
    if (change->type == PERF_RECORD_FORK) {
        apply_fork(tracker, change);
    } else if (change->is_exec) {
        apply_exec(tracker, change);
    } else if (change->type == PERF_RECORD_COMM) {
        rename_thread(tracker, require_thread(tracker, change->pid, change->tid), change->text);
    } else if (change->type == PERF_RECORD_MMAP) {
        apply_mapping(tracker, change);
    } else if (change->type == PERF_RECORD_EXIT && process) {
        end_thread(tracker, find_thread(tracker, process, change->tid));
    } else if (change->type == PERF_RECORD_LOST) {
        /* Reading every process from /proc now would take so long that more records would be lost.
         * So each process is read when it is next sampled. */
        MAP_EACH (entry, &tracker->processes)
            ((struct process *)map_pointer(entry->value))->is_stale = true;
    }
    if (change->has_labels)
        set_labels(tracker, find_process(tracker, change->pid), &change->labels);
}

static void sweep(struct tracker *tracker)
{
    struct system *system = tracker->system;
    bool checks_liveness = system->is_running && tracker->now_ns >= tracker->liveness_check_ns;
    if (checks_liveness) {
        tracker->liveness_check_ns = tracker->now_ns + LIVENESS_CHECK_INTERVAL_NS;
        recent_files_clear(&tracker->files);
    }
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

/* Reads labels from a process's environment. The kernel reports an exec before the new environment
 * exists, so a failed read is retried at each later mapping of the process. */
static void read_labels(struct tracker *tracker, struct change *change)
{
    change->has_labels =
        tracker->system->read_labels(tracker->system, change->pid, &change->labels);
    if (change->has_labels) {
        map_remove(&tracker->unlabelled, MAP_KEY(0, change->pid));
        return;
    }
    if (tracker->unlabelled.count == MAX_UNLABELLED)
        map_clear(&tracker->unlabelled);
    map_put(&tracker->unlabelled, MAP_KEY(0, change->pid), true);
}

static void note_parent(struct tracker *tracker, const struct change *fork)
{
    if (fork->parent_pid == 0 || fork->parent_pid == fork->pid)
        return;
    if (tracker->parents.count == MAX_PARENTS)
        map_clear(&tracker->parents);
    map_put(&tracker->parents, MAP_KEY(0, fork->pid), fork->parent_pid);
}

void tracker_note(struct tracker *tracker, const struct record *record)
{
    struct system *system = tracker->system;
    struct change change = {.type = record->type, .pid = record->pid, .tid = record->tid};
    if (record->type == PERF_RECORD_MMAP && record->mapping.is_executable) {
        change.file = record->mapping;
        change.file.path = change.text = string_copy(record->mapping.path);
        change.file.time_ns = record->time_ns;
        change.file.is_deleted = procfs_remove_deleted_mark(change.text);
        if (map_get(&tracker->unlabelled, MAP_KEY(0, record->pid)))
            read_labels(tracker, &change);
    } else if (record->type == PERF_RECORD_COMM) {
        change.text = string_copy(record->comm);
        change.is_exec = record->misc & PERF_RECORD_MISC_COMM_EXEC;
        if (change.is_exec && system->read_cgroup)
            change.cgroup = system->read_cgroup(record->pid);
        if (change.is_exec && system->read_labels)
            read_labels(tracker, &change);
    } else if (record->type == PERF_RECORD_FORK) {
        change.parent_pid = record->parent.pid;
        change.parent_tid = record->parent.tid;
        note_parent(tracker, &change);
    } else if (record->type != PERF_RECORD_EXIT && record->type != PERF_RECORD_LOST) {
        return;
    }
    change.time_ns = record->time_ns;
    change.order = ++tracker->last_order;
    size_t count = tracker->changes.count;
    tracker->is_unsorted |= count > 0 && tracker->changes.items[count - 1].time_ns > change.time_ns;
    ARRAY_PUSH(tracker->changes, change);
    tracker->unopened_count++;
}

/* Opens the files of the new mapping records. tracker_note cannot, because the record of a
 * process's fork may be in another CPU's ring, and arrive after the records of its mappings. */
static void open_new_files(struct tracker *tracker)
{
    for (; tracker->unopened_count > 0; tracker->unopened_count--) {
        struct change *change =
            &tracker->changes.items[tracker->changes.count - tracker->unopened_count];
        if (change->type != PERF_RECORD_MMAP)
            continue;
        uint32_t pid = change->pid;
        for (size_t i = 0; pid && i < COUNT_OF(change->file.ancestors); i++)
            pid = change->file.ancestors[i] = (uint32_t)map_get(&tracker->parents, MAP_KEY(0, pid));
        change->mapping = recent_files_open(&tracker->files, change->tid, &change->file);
    }
}

static int compare_changes(const void *left, const void *right)
{
    const struct change *a = left, *b = right;
    return a->time_ns != b->time_ns ? COMPARE(a->time_ns, b->time_ns) : COMPARE(a->order, b->order);
}

void tracker_advance(struct tracker *tracker, uint64_t time_ns)
{
    open_new_files(tracker);
    struct change *changes = tracker->changes.items;
    size_t waiting = tracker->changes.count - tracker->next_change;
    if (tracker->is_unsorted)
        qsort(changes + tracker->next_change, waiting, sizeof *changes, compare_changes);
    tracker->is_unsorted = false;
    for (; waiting > 0 && changes[tracker->next_change].time_ns <= time_ns; waiting--) {
        struct change *change = &changes[tracker->next_change++];
        tracker->now_ns = MAX(tracker->now_ns, change->time_ns);
        apply(tracker, change);
        change_deinit(change);
    }
    if (tracker->next_change > waiting) {
        memmove(changes, changes + tracker->next_change, waiting * sizeof *changes);
        tracker->changes.count = waiting;
        tracker->next_change = 0;
    }
    tracker->now_ns = MAX(tracker->now_ns, time_ns);
    if (tracker->moved_code.covered.count > 0)
        moved_code_advance(&tracker->moved_code, tracker->now_ns);
    if (tracker->now_ns >= tracker->sweep_ns)
        sweep(tracker);
}

uint64_t tracker_due_ns(const struct tracker *tracker)
{
    return moved_code_due_ns(&tracker->moved_code);
}

/* Returns whether a queued record replaces any of a process's binaries. /proc already shows that.
 */
static bool will_replace_code(const struct tracker *tracker, const struct process *process)
{
    for (size_t i = tracker->next_change; i < tracker->changes.count; i++) {
        const struct change *change = &tracker->changes.items[i];
        if (change->pid == process->pid &&
            (change->is_exec ||
             (change->type == PERF_RECORD_MMAP &&
              moved_code_covers_binary(process, change->file.start, change->file.end))))
            return true;
    }
    return false;
}

struct thread *tracker_thread(struct tracker *tracker, uint32_t pid, uint32_t tid,
                              uint64_t described_since_ns)
{
    const struct process *known = find_process(tracker, pid);
    if (known && known->is_stale)
        tracker_load(tracker, pid);
    struct thread *thread = require_thread(tracker, pid, tid);
    if (thread->process->described_ns < described_since_ns && !thread->has_exited)
        describe(tracker, thread->process, tid);
    uint64_t remaps_due_ns = thread->process->remaps.due_ns;
    if (remaps_due_ns && remaps_due_ns <= tracker->now_ns &&
        !will_replace_code(tracker, thread->process))
        moved_code_find_remaps(&tracker->moved_code, thread->process, tid, tracker->now_ns);
    return thread;
}

size_t tracker_thread_count(const struct tracker *tracker)
{
    return tracker->threads.count;
}

const struct map *tracker_processes(const struct tracker *tracker)
{
    return &tracker->processes;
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
