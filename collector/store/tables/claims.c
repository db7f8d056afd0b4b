#include "collector/store/tables/claims.h"

#include <math.h>

#include "shared/base/clock.h"
#include "shared/base/text.h"

enum {
    MAX_CLAIMS_PER_HOST = 1000,
    /* Agents that share no process have claims on the same time too, so this is generous. It bounds
     * the work for one batch. */
    MAX_COMPARED_CLAIMS = 4096,
    /* This is more than a host's clock can be ahead without its batches being shifted. */
    MAX_AHEAD_MS = 10000,
};

/* An agent without privileges samples only user code, and so claims no time in the kernel. */
enum mode {
    MODE_USER,
    MODE_KERNEL,
    MODE_COUNT,
};

/* An entry of the column `processes`, which has these members as varints, in order of pid. */
struct listed_process {
    uint64_t pid, inner_namespace, inner_pid;
    uint64_t program; /* A hash of its name, executable and cgroup. */
    /* What was stored, in a claim on part of a second. Otherwise 0. */
    uint64_t weights[MODE_COUNT];
};

/* A row of _claims, for comparison with one batch. */
struct claim {
    int64_t event_id;
    struct interval interval;
    uint32_t pid_namespace;
    bool is_whole_host, is_user_only;
    bool lacks_identity;    /* Its agent or the batch's sends no boot id. */
    bool is_same_namespace; /* Its agent and the batch's are in one PID namespace. */
    char *cgroup;
    ARRAY(struct listed_process) processes;
    struct map numbers; /* Maps the key_of a process to its index plus one. */
};

struct claims {
    ARRAY(struct claim) list;
};

static void claims_deinit(struct claims *claims)
{
    ARRAY_EACH (claim, claims->list) {
        free(claim->cgroup);
        ARRAY_FREE(claim->processes);
        map_deinit(&claim->numbers);
    }
    ARRAY_FREE(claims->list);
}

static struct db_value run_hash(const struct wire_uuid *run)
{
    return DB_INT(map_key_of_bytes(run->bytes, sizeof run->bytes).low);
}

static struct listed_process list_process(const struct sampled_process *process)
{
    struct map_key key = map_key_of_string(process->comm);
    key = map_key_extend(key, map_key_of_string(process->exe).low);
    key = map_key_extend(key, map_key_of_string(process->cgroup).low);
    return (struct listed_process){process->pid, process->inner_namespace, process->inner_pid,
                                   key.low >> 43};
}

/* Returns what identifies a process that an agent in this PID namespace has listed. The inner pid
 * is used only between namespaces, because an agent cannot read that of a process that has exited,
 * or that it may not trace. */
static struct map_key key_of(const struct claim *claim, const struct listed_process *process,
                             uint32_t pid_namespace)
{
    if (claim->lacks_identity)
        return MAP_KEY(process->program, process->pid);
    if (process->inner_pid && !claim->is_same_namespace)
        return MAP_KEY(process->inner_namespace, process->inner_pid);
    return MAP_KEY(pid_namespace, process->pid);
}

static void read_processes(struct claim *claim, struct cursor bytes)
{
    while (bytes.left > 0) {
        struct listed_process process = {0};
        process.pid = cursor_varint(&bytes);
        process.inner_namespace = cursor_varint(&bytes);
        process.inner_pid = cursor_varint(&bytes);
        process.program = cursor_varint(&bytes);
        for (enum mode mode = 0; mode < MODE_COUNT; mode++)
            process.weights[mode] = cursor_varint(&bytes);
        if (bytes.failed)
            return;
        /* A process that was renamed is listed once for each name. */
        uint64_t *number = map_slot(&claim->numbers, key_of(claim, &process, claim->pid_namespace));
        if (*number == 0) {
            ARRAY_PUSH(claim->processes, process);
            *number = claim->processes.count;
            continue;
        }
        for (enum mode mode = 0; mode < MODE_COUNT; mode++)
            claim->processes.items[*number - 1].weights[mode] += process.weights[mode];
    }
}

/* Selects the claims of the host ?1 that can be compared with those of an agent with the boot ?2.
 */
#define COMPARABLE_CLAIMS                                                            \
    "SELECT event_id, start_ms, end_ms, pid_namespace, is_whole_host, is_user_only," \
    " boot = 0 OR ?2 = 0, cgroup, processes FROM _claims WHERE host_id = ?1"         \
    " AND iif(?2 = 0, boot != 0, boot IN (0, ?2))"

static void read_claims(struct db *db, sqlite3_stmt *row, const struct sample_batch *batch,
                        struct claims *claims)
{
    while (db_step(db, row)) {
        struct claim claim = {.event_id = db_int(row, 0),
                              .interval = {db_int(row, 1), db_int(row, 2)},
                              .pid_namespace = (uint32_t)db_int(row, 3),
                              .is_whole_host = db_int(row, 4),
                              .is_user_only = db_int(row, 5),
                              .lacks_identity = db_int(row, 6),
                              .is_same_namespace = db_int(row, 3) == batch->pid_namespace,
                              .cgroup = string_copy(db_text(row, 7))};
        read_processes(&claim, db_blob(row, 8));
        ARRAY_PUSH(claims->list, claim);
    }
}

static bool is_in_cgroup(const char *path, const char *parent)
{
    size_t length = strlen(parent);
    return length > 0 && text_starts_with(path, parent) && (!path[length] || path[length] == '/');
}

/* Returns the claim's entry for a process of the batch, or NULL if the claim is not on it. */
static const struct listed_process *find_process(const struct claim *claim,
                                                 const struct sample_batch *batch,
                                                 const struct sampled_process *process)
{
    static const struct listed_process without_samples;
    struct listed_process listed = list_process(process);
    uint64_t number = map_get(&claim->numbers, key_of(claim, &listed, batch->pid_namespace));
    if (number)
        return &claim->processes.items[number - 1];
    if (claim->lacks_identity)
        return NULL;
    bool is_visible = claim->is_same_namespace || claim->pid_namespace == ROOT_PID_NAMESPACE ||
                      (process->inner_pid && claim->pid_namespace == process->inner_namespace);
    bool is_claimed = claim->is_whole_host ? is_visible
                                           : claim->is_same_namespace &&
                                                 is_in_cgroup(process->cgroup, claim->cgroup);
    return is_claimed ? &without_samples : NULL;
}

static enum mode mode_of(const struct sample_batch *batch, const struct sample *sample)
{
    uint32_t leaf = batch->stack_locations.items[batch->stacks.items[sample->stack].first];
    enum code_kind kind = batch->binaries.items[batch->locations.items[leaf].binary].kind;
    bool is_wait = batch->events.items[sample->event].type.is_wait;
    return !is_wait && code_kind_has(kind, CODE_IN_KERNEL) ? MODE_KERNEL : MODE_USER;
}

/* A batch's samples of one process, event and mode in one second. */
struct cell {
    double weight;
    double claimed_weight; /* How much of that is stored already. It may be infinite. */
    double claimed_from;   /* The weight of the samples that come before the claimed ones. */
    double passed_weight;  /* The weight of the samples that have been kept or dropped so far. */
};

static struct cell open_cell(const struct claims *claims, int64_t event_id,
                             const struct sample_batch *batch, const struct sample *sample)
{
    const struct sampled_process *process =
        &batch->processes.items[batch->threads.items[sample->thread].process];
    struct interval second = sample_batch_second(batch, sample->second);
    enum mode mode = mode_of(batch, sample);
    struct cell cell = {0};
    SCOPED(intervals) claimed = {0};
    ARRAY_EACH (claim, claims->list) {
        struct interval shared = interval_intersect(claim->interval, second);
        if (claim->event_id != event_id || interval_length(shared) == 0 ||
            (claim->is_user_only && mode == MODE_KERNEL))
            continue;
        const struct listed_process *listed = find_process(claim, batch, process);
        if (!listed)
            continue;
        intervals_add(&claimed, shared);
        cell.claimed_weight += (double)listed->weights[mode] * (double)interval_length(shared) /
                               (double)interval_length(claim->interval);
    }
    if (claimed.list.count > 0 && intervals_total(&claimed) == interval_length(second))
        cell.claimed_weight = INFINITY;
    else if (intervals_contain(&claimed, second.end_ms - 1))
        cell.claimed_from = INFINITY; /* It is lowered once the cell's weight is known. */
    return cell;
}

/* Decides on the cell's next sample, and returns whether to keep it. */
static bool keep_sample(struct cell *cell, bool is_wait, struct sample *sample)
{
    if (cell->claimed_weight == 0 || cell->claimed_weight >= cell->weight)
        return cell->claimed_weight == 0;
    /* A wait lasts up to the whole second, so each gives up its share. */
    if (is_wait) {
        sample->weight -= (uint64_t)((double)sample->weight * cell->claimed_weight / cell->weight);
        return true;
    }
    double middle = cell->passed_weight + (double)sample->weight / 2;
    cell->passed_weight += (double)sample->weight;
    double from = fmin(cell->claimed_from, cell->weight - cell->claimed_weight);
    return middle < from || middle > from + cell->claimed_weight;
}

static struct map_key cell_key(const struct sample_batch *batch, const struct sample *sample)
{
    uint64_t pid = batch->processes.items[batch->threads.items[sample->thread].process].pid;
    return MAP_KEY(pid << 32 | sample->second,
                   (uint64_t)sample->event * MODE_COUNT + mode_of(batch, sample));
}

static void drop_claimed(const struct claims *claims, const int64_t *event_ids,
                         const struct sample_batch *batch, struct unclaimed *unclaimed)
{
    AUTO_FREE struct cell *cells = NEW_ARRAY(struct cell, batch->samples.count);
    AUTO_FREE uint32_t *cell_of_sample = NEW_ARRAY(uint32_t, batch->samples.count);
    SCOPED(map) numbers = {0};
    ARRAY_EACH (sample, batch->samples) {
        uint64_t *number = map_slot(&numbers, cell_key(batch, sample));
        if (*number == 0) {
            *number = numbers.count;
            cells[*number - 1] = open_cell(claims, event_ids[sample->event], batch, sample);
        }
        cells[*number - 1].weight += (double)sample->weight;
        cell_of_sample[sample - batch->samples.items] = (uint32_t)*number - 1;
    }

    struct sample_batch *rest = &unclaimed->batch;
    SCOPED(map) dropped = {0};
    AUTO_FREE uint32_t *new_stacks = NEW_ARRAY(uint32_t, batch->stacks.count);
    for (size_t i = 0; i < batch->samples.count; i++) {
        struct sample sample = batch->samples.items[i];
        bool is_wait = batch->events.items[sample.event].type.is_wait;
        if (keep_sample(&cells[cell_of_sample[i]], is_wait, &sample)) {
            sample_batch_copy_sample(rest, batch, sample, new_stacks);
            continue;
        }
        ++*map_slot(&dropped, MAP_KEY(sample.second, sample.event));
        unclaimed->dropped_samples++;
        unclaimed->example = batch->threads.items[sample.thread].process;
    }
    ARRAY_EACH (loss, batch->losses)
        ARRAY_PUSH(rest->losses, *loss);
    MAP_EACH (entry, &dropped)
        ARRAY_PUSH(rest->losses,
                   (struct sample_loss){.time = batch->start_time + (int64_t)entry->key.high,
                                        .event = (uint32_t)entry->key.low,
                                        .reason = LOSS_SAMPLED_TWICE,
                                        .count = entry->value});
}

/* Returns whether the claim is on everything that the batch's agent samples. */
static bool claims_all(const struct claim *claim, const struct sample_batch *batch, size_t event)
{
    if (claim->is_user_only && !(batch->events.items[event].flags & WIRE_EVENT_USER_ONLY))
        return false;
    if (!claim->lacks_identity && claim->is_whole_host &&
        (claim->is_same_namespace || claim->pid_namespace == ROOT_PID_NAMESPACE))
        return true;
    ARRAY_EACH (process, batch->processes)
        if (!find_process(claim, batch, process))
            return false;
    return !batch->is_whole_host && batch->processes.count > 0;
}

static struct intervals *find_yielded_times(const struct claims *claims, const int64_t *event_ids,
                                            const struct sample_batch *batch)
{
    struct intervals *times = NEW_ARRAY(struct intervals, batch->events.count);
    ARRAY_EACH (claim, claims->list)
        for (size_t event = 0; event < batch->events.count; event++)
            if (claim->event_id == event_ids[event] && claims_all(claim, batch, event))
                intervals_add(&times[event], claim->interval);
    return times;
}

void unclaimed_deinit(struct unclaimed *unclaimed)
{
    for (size_t event = 0; event < unclaimed->batch.events.count; event++)
        intervals_deinit(&unclaimed->batch.yielded_times[event]);
    free(unclaimed->batch.yielded_times);
    sample_batch_free_copy(&unclaimed->batch);
}

/* A claim can lie in the future only if the clock has been set back. That time will come again, and
 * its samples will not be repeats. The batch's own time counts as past, in case it is the
 * collector's clock that is wrong. */
static void delete_future_claims(const struct claimant *claimant, struct interval covered)
{
    DB_RUN(claimant->db, "DELETE FROM _claims WHERE host_id = ? AND end_ms > ?",
           DB_INT(claimant->host_id), DB_INT(MAX(clock_wall_ms(), covered.end_ms) + MAX_AHEAD_MS));
}

const struct sample_batch *claims_subtract(const struct claimant *claimant,
                                           const struct sample_batch *batch,
                                           struct unclaimed *unclaimed)
{
    if (batch->boot == 0 && !claimant->has_mixed_agents)
        return batch;
    struct interval covered = sample_batch_interval(batch);
    delete_future_claims(claimant, covered);
    SCOPED(claims) claims = {0};
    read_claims(
        claimant->db,
        DB_QUERY(claimant->db,
                 COMPARABLE_CLAIMS " AND end_ms > ?3 AND start_ms < ?4 AND run != ?5 LIMIT ?6",
                 DB_INT(claimant->host_id), DB_INT(batch->boot), DB_INT(covered.start_ms),
                 DB_INT(covered.end_ms), run_hash(claimant->run), DB_INT(MAX_COMPARED_CLAIMS)),
        batch, &claims);
    if (claims.list.count == 0)
        return batch;
    unclaimed->batch = sample_batch_empty_copy(batch);
    unclaimed->batch.yielded_times = find_yielded_times(&claims, claimant->event_ids, batch);
    drop_claimed(&claims, claimant->event_ids, batch, unclaimed);
    return &unclaimed->batch;
}

bool claims_share_process(struct db *db, int64_t host_id, const struct wire_uuid *run,
                          const struct sample_batch *batch)
{
    SCOPED(claims) claims = {0};
    read_claims(db,
                DB_QUERY(db, COMPARABLE_CLAIMS " AND run = ?3 ORDER BY end_ms DESC LIMIT 3",
                         DB_INT(host_id), DB_INT(batch->boot), run_hash(run)),
                batch, &claims);
    ARRAY_EACH (claim, claims.list)
        ARRAY_EACH (process, batch->processes)
            if (find_process(claim, batch, process))
                return true;
    return false;
}

static int compare_listed(const void *left, const void *right)
{
    const struct listed_process *a = left, *b = right;
    return COMPARE(a->pid, b->pid) ?: COMPARE(a->program, b->program);
}

/* Packs the batch's processes. With `second`, each has the weight of its samples in that. */
static void pack_processes(const struct sample_batch *batch, size_t event, const uint32_t *second,
                           bool lists_all, struct buffer *out)
{
    AUTO_FREE ARRAY(struct listed_process) processes = {0};
    ARRAY_EACH (process, batch->processes)
        ARRAY_PUSH(processes, list_process(process));
    for (size_t i = 0; second && processes.items && i < batch->samples.count; i++) {
        const struct sample *sample = &batch->samples.items[i];
        if (sample->second == *second && sample->event == event)
            processes.items[batch->threads.items[sample->thread].process]
                .weights[mode_of(batch, sample)] += sample->weight;
    }
    ARRAY_SORT(processes, compare_listed);
    ARRAY_EACH (process, processes) {
        if (!lists_all && !process->weights[MODE_USER] && !process->weights[MODE_KERNEL])
            continue;
        buffer_append_varint(out, process->pid);
        buffer_append_varint(out, process->inner_namespace);
        buffer_append_varint(out, process->inner_pid);
        buffer_append_varint(out, process->program);
        for (enum mode mode = 0; mode < MODE_COUNT; mode++)
            buffer_append_varint(out, process->weights[mode]);
    }
}

/* Records one claim, which is on whole seconds or else lies within one. */
static void add_claim(const struct claimant *claimant, const struct sample_batch *batch,
                      size_t event, struct interval interval)
{
    if (interval_length(interval) == 0)
        return;
    struct db *db = claimant->db;
    const char *cgroup = batch->target_cgroup ?: "";
    bool is_partial = interval_length(interval) < 1000;
    bool claims_unlisted = batch->boot && (batch->is_whole_host || *cgroup);
    bool lists_all = !claims_unlisted || claimant->has_mixed_agents;
    /* Only the root PID namespace is known to contain all others. A claim from any other
     * namespace must list the processes of the namespaces below it. */
    ARRAY_EACH (process, batch->processes)
        lists_all |= process->inner_pid &&
                     !(batch->is_whole_host && batch->pid_namespace == ROOT_PID_NAMESPACE);

    SCOPED_BUFFER processes = {0};
    buffer_reserve(&processes, 1); /* An empty blob needs an address, or it would be NULL. */
    uint32_t second = (uint32_t)(interval.start_ms / 1000 - batch->start_time);
    if (lists_all || is_partial)
        pack_processes(batch, event, is_partial ? &second : NULL, lists_all, &processes);
    if (processes.size == 0 && !claims_unlisted)
        return;

    struct db_value host = DB_INT(claimant->host_id), run = run_hash(claimant->run);
    struct db_value event_id = DB_INT(claimant->event_ids[event]);
    struct db_value list = DB_BLOB(processes.data, processes.size);
    if (!is_partial) {
        DB_RUN(db,
               "UPDATE OR REPLACE _claims SET end_ms = ?6 WHERE (host_id, end_ms, run, event_id) ="
               " (?1, ?2, ?3, ?4) AND processes = ?5 AND start_ms % 1000 = 0",
               host, DB_INT(interval.start_ms), run, event_id, list, DB_INT(interval.end_ms));
        if (db_changed(db))
            return;
    }
    DB_RUN(db, "REPLACE INTO _claims VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", host,
           DB_INT(interval.end_ms), run, event_id, DB_INT(interval.start_ms), DB_INT(batch->boot),
           DB_INT(batch->pid_namespace), DB_INT(batch->is_whole_host),
           DB_INT((batch->events.items[event].flags & WIRE_EVENT_USER_ONLY) != 0), DB_TEXT(cgroup),
           list);
    DB_RUN(db,
           "DELETE FROM _claims WHERE host_id = ?1 AND end_ms < (SELECT end_ms FROM _claims"
           " WHERE host_id = ?1 ORDER BY end_ms DESC LIMIT 1 OFFSET ?2)",
           host, DB_INT(MAX_CLAIMS_PER_HOST));
}

void claims_add(const struct claimant *claimant, const struct sample_batch *batch)
{
    if (batch->boot == 0 && !claimant->has_mixed_agents)
        return;
    struct interval covered = sample_batch_interval(batch);
    int64_t whole_from_ms = MIN((covered.start_ms + 999) / 1000 * 1000, covered.end_ms);
    int64_t whole_until_ms = MAX(covered.end_ms / 1000 * 1000, whole_from_ms);
    for (size_t event = 0; event < batch->events.count; event++) {
        add_claim(claimant, batch, event, (struct interval){covered.start_ms, whole_from_ms});
        add_claim(claimant, batch, event, (struct interval){whole_from_ms, whole_until_ms});
        add_claim(claimant, batch, event, (struct interval){whole_until_ms, covered.end_ms});
    }
}

void claims_expire(struct db *db, int64_t until_ms)
{
    DB_RUN(db, "DELETE FROM _claims WHERE host_id IN (SELECT id FROM _hosts) AND end_ms <= ?",
           DB_INT(until_ms));
}
