#include "agent/process/changes.h"

#include "agent/process/procfs.h"

enum {
    MAX_UNLABELLED = 4096,
    MAX_LOOKAHEAD = 64,
};

static void change_deinit(struct change *change)
{
    free(change->text);
    free(change->cgroup);
    binary_release(change->mapping.binary);
    labels_deinit(&change->labels);
}

void changes_deinit(struct changes *changes)
{
    for (size_t i = changes->first; i < changes->queue.count; i++)
        change_deinit(&changes->queue.items[i]);
    ARRAY_FREE(changes->queue);
    map_deinit(&changes->unlabelled);
}

static struct change *push(struct changes *changes, enum change_kind kind,
                           const struct record *record)
{
    size_t count = changes->queue.count;
    if (count > 0 && changes->queue.items[count - 1].time_ns > record->time_ns)
        changes->is_unsorted = true;
    ARRAY_PUSH(changes->queue, (struct change){.time_ns = record->time_ns,
                                               .order = changes->noted++,
                                               .kind = kind,
                                               .pid = record->pid,
                                               .tid = record->tid});
    return &changes->queue.items[count];
}

/* Reads labels from a process's environment. The kernel reports an exec before the new environment
 * exists, so a failed read is retried at each later mapping of the process. */
static void note_labels(struct changes *changes, const struct record *record)
{
    struct labels labels = {0};
    if (changes->system->read_labels(changes->system, record->pid, &labels)) {
        push(changes, CHANGE_LABELS, record)->labels = labels;
        map_remove(&changes->unlabelled, MAP_KEY(0, record->pid));
        return;
    }
    if (changes->unlabelled.count == MAX_UNLABELLED)
        map_clear(&changes->unlabelled);
    map_put(&changes->unlabelled, MAP_KEY(0, record->pid), true);
}

static void note_exec(struct changes *changes, const struct record *record)
{
    struct system *system = changes->system;
    struct change *change = push(changes, CHANGE_EXEC, record);
    change->text = string_copy(record->comm);
    if (system->read_cgroup)
        change->cgroup = system->read_cgroup(system, record->pid);
    if (system->read_labels)
        note_labels(changes, record);
}

static void note_mapping(struct changes *changes, const struct record *record)
{
    struct record_mapping mapping = record->mapping;
    if (!mapping.is_executable)
        return;
    struct change *change = push(changes, CHANGE_MAP, record);
    change->text = string_copy(mapping.path);
    mapping.path = change->text;
    procfs_remove_deleted_mark(change->text);
    change->mapping = (struct mapping){
        .start = mapping.start,
        .end = mapping.end,
        .file_offset = mapping.file_offset,
        .binary = binaries_for_mapping(changes->binaries, changes->system, record->tid, &mapping)};
    if (map_get(&changes->unlabelled, MAP_KEY(0, record->pid)))
        note_labels(changes, record);
}

static void note_fork(struct changes *changes, const struct record *record)
{
    struct change *change = push(changes, CHANGE_FORK, record);
    change->parent_pid = record->parent.pid;
    change->parent_tid = record->parent.tid;
}

void changes_note(struct changes *changes, const struct record *record)
{
    if (record->type == PERF_RECORD_LOST)
        push(changes, CHANGE_LOST, record);
    else if (record->type == PERF_RECORD_MMAP)
        note_mapping(changes, record);
    else if (record->type == PERF_RECORD_COMM && (record->misc & PERF_RECORD_MISC_COMM_EXEC))
        note_exec(changes, record);
    else if (record->type == PERF_RECORD_COMM)
        push(changes, CHANGE_RENAME, record)->text = string_copy(record->comm);
    else if (record->type == PERF_RECORD_FORK)
        note_fork(changes, record);
    else if (record->type == PERF_RECORD_EXIT)
        push(changes, CHANGE_EXIT, record);
}

static int compare_changes(const void *left, const void *right)
{
    const struct change *a = left, *b = right;
    return a->time_ns != b->time_ns ? COMPARE(a->time_ns, b->time_ns) : COMPARE(a->order, b->order);
}

const struct change *changes_due(struct changes *changes, uint64_t time_ns)
{
    size_t waiting = changes->queue.count - changes->first;
    if (waiting == 0)
        return NULL;
    struct change *oldest = &changes->queue.items[changes->first];
    if (changes->is_unsorted)
        qsort(oldest, waiting, sizeof *oldest, compare_changes);
    changes->is_unsorted = false;
    return oldest->time_ns <= time_ns ? oldest : NULL;
}

void changes_pop(struct changes *changes)
{
    struct change *items = changes->queue.items;
    change_deinit(&items[changes->first++]);
    size_t waiting = changes->queue.count - changes->first;
    if (waiting <= changes->first) {
        memmove(items, items + changes->first, waiting * sizeof *items);
        changes->queue.count = waiting;
        changes->first = 0;
    }
}

const char *changes_next_file(const struct changes *changes, uint32_t pid)
{
    size_t end = MIN(changes->queue.count, changes->first + MAX_LOOKAHEAD);
    for (size_t i = changes->first; i < end; i++) {
        const struct change *change = &changes->queue.items[i];
        if (change->pid == pid && change->kind == CHANGE_MAP && change->mapping.binary)
            return change->text;
    }
    return NULL;
}
