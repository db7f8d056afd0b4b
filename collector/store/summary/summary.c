#include "collector/store/summary/summary.h"

#include <errno.h>

#include "collector/store/summary/hot_tables.h"
#include "shared/base/clock.h"

enum {
    STEP_ENTRIES = 1 << 18, /* A step takes about this many entries of the log. */
    RECOUNT_STEP_STACKS = 1 << 16,
    /* A step starts when the log has not grown for QUIET_MS, or is GAP_MS old. Steps are on average
     * GAP_MS apart, or more if they take over 1/TIME_SHARE of the time. After a pause, BURST of
     * them may come sooner, so that `status --wait` returns quickly. */
    QUIET_MS = 100,
    GAP_MS = 2000,
    TIME_SHARE = 10,
    BURST = 4,
    MAX_NAMING_WAIT_MS = 10000,
    RETRY_MS = 2000,
};

#define NEEDS_REFILL                                                                 \
    "floor_count > 0 AND NOT is_refilling AND NOT EXISTS (SELECT 1 FROM _hot_stacks" \
    " WHERE event_id = _events.id LIMIT 1 OFFSET ?)"

struct summary {
    struct db *db;
    struct sample_writer *writer;
    struct stack_names names;
    int64_t step_entries; /* Falls after a failure, because a small step needs less disk space. */
    bool is_broken, has_failed;

    /* As of summary_look_for_work: the newest row of the log, the entries in all its rows, whether
     * anything is left to do, and whether a recount is running. */
    int64_t last_change, entries, is_behind, is_recounting;
    /* When the summary fell behind or last made progress, and when the log last grew. */
    int64_t behind_since_ms, changed_ms;
    /* Only an urgent step or a recount may start before allowed_ms. Only an urgent step that does
     * not follow a failure may start before not_before_ms. */
    int64_t allowed_ms, not_before_ms;
};

struct summary *summary_create(struct sample_writer *writer)
{
    struct summary *summary = NEW(struct summary);
    *summary = (struct summary){writer->db, writer, {&writer->functions}, STEP_ENTRIES};
    summary_look_for_work(summary);
    return summary;
}

void summary_destroy(struct summary *summary)
{
    if (summary)
        stack_names_reset(&summary->names);
    free(summary);
}

void summary_look_for_work(struct summary *summary)
{
    struct db *db = summary->db;
    int64_t known_change = summary->last_change, was_behind = summary->is_behind;
    DB_RUN(db, "BEGIN");
    sqlite3_stmt *row = DB_QUERY(db, "SELECT seq, (SELECT sum(count) FROM _changes),"
                                     " seq > summarized_change, recount_stack > 0"
                                     " FROM _store, sqlite_sequence WHERE name = '_changes'");
    DB_FETCH(db, row, &summary->last_change, &summary->entries, &summary->is_behind,
             &summary->is_recounting);
    struct error ignored; /* The next step meets the same failure, and reports it. */
    summary->is_behind |= !db_end(db, &ignored);
    summary->writer->awaits_summary &= summary->entries > 0;
    if (summary->last_change != known_change)
        summary->changed_ms = clock_monotonic_ms();
    if (!was_behind)
        summary->behind_since_ms = clock_monotonic_ms();
}

static bool is_urgent(const struct summary *summary)
{
    return summary->entries >= summary->step_entries || summary->writer->awaits_summary;
}

int64_t summary_due_ms(const struct summary *summary)
{
    if (!summary->is_behind)
        return INT64_MAX;
    if (is_urgent(summary) && !summary->has_failed)
        return 0;
    if (is_urgent(summary) || summary->is_recounting)
        return summary->not_before_ms;
    int64_t due_ms = MIN(summary->changed_ms + QUIET_MS, summary->behind_since_ms + GAP_MS);
    return MAX(due_ms, MAX(summary->allowed_ms, summary->not_before_ms));
}

/* A walk over some stacks of one event. */
struct counting {
    struct hot_changes hot;
    packed_entries stacks; /* Their changes or, in a recount, their sums. */
    packed_entries kinds;
    uint64_t recount_stack;
    bool is_refilling;
};

static void counting_deinit(struct counting *counting)
{
    ARRAY_FREE(counting->stacks);
    ARRAY_FREE(counting->kinds);
}

static void walk_stacks(struct db *db, struct counting *counting, stack_visitor *visit)
{
    AUTO_FREE id_list ids = {0};
    ARRAY_EACH (stack, counting->stacks)
        ARRAY_PUSH(ids, stack->key);
    stack_tree_walk(db, &ids, visit, counting);
    hot_changes_write(&counting->hot);
}

static void count_change(void *context, const struct walked_stack *stack)
{
    struct counting *counting = context;
    struct packed_entry change = counting->stacks.items[stack->index];
    bool is_ahead = counting->recount_stack && change.key >= counting->recount_stack;
    enum name_version version = is_ahead ? NAMES_TO_RECOUNT : NAMES_RECOUNTED;
    stack_names_advance(counting->hot.names, stack);
    hot_changes_add(&counting->hot, stack_names_get(counting->hot.names, stack, version), version,
                    change);

    /* Stacks of one kind come together. */
    packed_entries *kinds = &counting->kinds;
    if (kinds->count == 0 || kinds->items[kinds->count - 1].key != stack->kind)
        ARRAY_PUSH(*kinds, (struct packed_entry){stack->kind});
    struct packed_entry *sum = &kinds->items[kinds->count - 1];
    sum->count = db_signed_add(sum->count, change.count);
}

/* Applies one event's changes in the log's rows up to last_change. Appends to `unused` the stacks
 * that this leaves without samples of the event. */
static void count_event(struct summary *summary, int64_t event_id, int64_t last_change,
                        packed_entries *unused)
{
    struct db *db = summary->db;
    SCOPED(counting)
    counting = {{&summary->names, event_id},
                .recount_stack = (uint64_t)DB_RUN(db, "SELECT recount_stack FROM _store")};
    change_log_read(db, event_id, last_change, &counting.stacks);
    if (counting.stacks.count == 0)
        return;
    packed_entries_merge(&counting.stacks);
    walk_stacks(db, &counting, count_change);
    packed_entries_merge(&counting.kinds);
    packed_map_add(db, packed_map_of(MAP_KIND_SUMS, event_id), counting.kinds.items,
                   counting.kinds.count);

    int64_t count = 0;
    __int128 weight = 0;
    ARRAY_EACH (change, counting.stacks) {
        count = db_signed_add(count, change->count);
        weight += change->weight;
    }
    DB_RUN(db,
           "UPDATE _events SET count = max(CAST(count + ?1 AS INTEGER), 0),"
           " weight = iif(count + ?1 > 0, weight + ?2, 0) WHERE id = ?3",
           DB_INT(count), DB_REAL((double)weight), DB_INT(event_id));
    packed_map_add(db, packed_map_of(MAP_STACK_SUMS, event_id), counting.stacks.items,
                   counting.stacks.count);
    ARRAY_EACH (sum, counting.stacks)
        if (sum->count == 0)
            ARRAY_PUSH(*unused, *sum);
}

/* Deletes those of the stacks that no event has samples of, and that the rest of the log does not
 * mention. */
static void delete_unused(struct summary *summary, const id_list *events, packed_entries *stacks)
{
    struct db *db = summary->db;
    packed_entries_merge(stacks);
    AUTO_FREE packed_entries logged = {0}, sums = {0};
    ARRAY_EACH (event_id, *events) {
        change_log_read(db, (int64_t)*event_id, INT64_MAX, &logged);
        /* Adding zero reads the sums, with one pass over each page. */
        sums.count = 0;
        ARRAY_EACH (stack, *stacks)
            ARRAY_PUSH(sums, (struct packed_entry){stack->key});
        if (events->count > 1)
            packed_map_add(db, packed_map_of(MAP_STACK_SUMS, (int64_t)*event_id), sums.items,
                           sums.count);
        for (size_t i = 0; i < sums.count; i++)
            stacks->items[i].count |= sums.items[i].count;
    }
    packed_entries_merge(&logged);

    AUTO_FREE id_list ids = {0};
    ARRAY_EACH (stack, *stacks) {
        size_t through = ARRAY_COUNT_THROUGH(logged, stack->key);
        if (stack->count == 0 && (through == 0 || logged.items[through - 1].key != stack->key))
            ARRAY_PUSH(ids, stack->key);
    }
    stack_table_delete(summary->writer->stacks, &ids);
    summary->writer->has_garbage = true;
}

/* Applies the start of the log, as far as it has no location from first_unnamed on. Returns whether
 * there was any such row. */
static bool count_changes(struct summary *summary, const id_list *events, int64_t first_unnamed)
{
    struct db *db = summary->db;
    int64_t last_change = 0, last_location = 0, entries = 0;
    sqlite3_stmt *row = DB_QUERY(db, "SELECT id, last_location, count FROM _changes ORDER BY id");
    while (entries < summary->step_entries && db_step(db, row) && db_int(row, 1) < first_unnamed) {
        last_change = db_int(row, 0);
        last_location = db_int(row, 1);
        entries += db_int(row, 2);
    }
    sqlite3_reset(row);
    if (!last_change)
        return false;

    AUTO_FREE packed_entries unused = {0};
    stack_names_prepare(&summary->names);
    stack_names_read_new(&summary->names, DB_RUN(db, "SELECT summarized_location + 1 FROM _store"),
                         last_location);
    ARRAY_EACH (event_id, *events)
        count_event(summary, (int64_t)*event_id, last_change, &unused);
    DB_RUN(db, "DELETE FROM _changes WHERE id <= ?", DB_INT(last_change));
    DB_RUN(db, "UPDATE _store SET summarized_location = ?", DB_INT(last_location));
    if (unused.count > 0)
        delete_unused(summary, events, &unused);
    /* The default event is DEFAULT_EVENT if it has samples. Otherwise it is the event with the most
     * samples, and an event that measures waiting is chosen only if no other has any. */
    DB_RUN(
        db,
        "UPDATE _events SET is_secondary = NOT is_secondary WHERE is_secondary ="
        " (id = (SELECT id FROM _events ORDER BY count = 0, name != ?, is_wait, count DESC, name))",
        DB_TEXT(DEFAULT_EVENT));
    return true;
}

/* Starts a recount if one is needed, and returns its first stack id, or else 0. */
static int64_t start_recount(struct summary *summary)
{
    struct db *db = summary->db;
    DB_RUN(db,
           "UPDATE _events SET is_refilling = 1, floor_weight = 0, floor_count = 0"
           " WHERE " NEEDS_REFILL,
           DB_INT(HOT_STACKS_LEAST - 1));
    int64_t first_id =
        db_changed(db) ? 1 : DB_RUN(db, "SELECT max(min(first_stack), 1) FROM _old_names");
    if (first_id) {
        DB_RUN(db, "UPDATE _store SET rename_round = rename_round + 1");
        stack_names_reset(&summary->names);
    }
    return first_id;
}

static void recount_stack(void *context, const struct walked_stack *stack)
{
    struct counting *counting = context;
    struct stack_names *names = counting->hot.names;
    struct packed_entry sums = counting->stacks.items[stack->index];
    stack_names_advance(names, stack);
    const struct named_stack *after = stack_names_get(names, stack, NAMES_RECOUNTED);
    const struct named_stack *before =
        names->round < 0 ? after : stack_names_get(names, stack, NAMES_TO_RECOUNT);
    if (before->frames.count != after->frames.count ||
        memcmp(before->frames.items, after->frames.items,
               after->frames.count * sizeof(*after->frames.items)) != 0) {
        hot_changes_add(&counting->hot, before, NAMES_TO_RECOUNT,
                        (struct packed_entry){sums.key, -sums.count, -sums.weight});
        hot_changes_add(&counting->hot, after, NAMES_RECOUNTED, sums);
    } else if (counting->is_refilling) {
        hot_changes_add(&counting->hot, after, NAMES_RECOUNTED, (struct packed_entry){sums.key});
    }
}

/* Takes a step of the recount, which is at first_id. */
static void recount(struct summary *summary, const id_list *events, int64_t first_id)
{
    struct db *db = summary->db;
    int64_t end_id =
        DB_RUN(db, "SELECT id FROM _stacks WHERE id >= ? LIMIT 1 OFFSET ?", DB_INT(first_id),
               DB_INT(MIN(summary->step_entries, RECOUNT_STEP_STACKS)));
    stack_names_prepare(&summary->names);
    ARRAY_EACH (event_id, *events) {
        SCOPED(counting)
        counting = {{&summary->names, (int64_t)*event_id},
                    .is_refilling = DB_RUN(db, "SELECT is_refilling FROM _events WHERE id = ?",
                                           DB_INT(*event_id))};
        packed_map_read(db, packed_map_of(MAP_STACK_SUMS, (int64_t)*event_id), (uint64_t)first_id,
                        (uint64_t)end_id - 1, &counting.stacks);
        walk_stacks(db, &counting, recount_stack);
    }
    DB_RUN(db, "UPDATE _store SET recount_stack = ?", DB_INT(end_id));
    if (end_id)
        return;
    DB_RUN(db, "DELETE FROM _old_names WHERE round < (SELECT rename_round FROM _store)");
    summary->writer->has_garbage |= db_changed(db);
    DB_RUN(db, "UPDATE _events SET is_refilling = 0 WHERE is_refilling");
    stack_names_reset(&summary->names);
}

/* Does the work of one step. Returns whether it took rows from the log; a recount does not count.
 */
static bool work(struct summary *summary, bool waits_for_names)
{
    struct db *db = summary->db;
    if (summary->is_broken || DB_RUN(db, "SELECT is_summary_broken FROM _store")) {
        DB_RUN(db, "DELETE FROM _changes");
        DB_RUN(db, "UPDATE _store SET is_summary_broken = 1, recount_stack = 0, summarized_change ="
                   " (SELECT seq FROM sqlite_sequence WHERE name = '_changes')");
        return true;
    }
    AUTO_FREE id_list events = {0};
    for (sqlite3_stmt *row = DB_QUERY(db, "SELECT id FROM _events"); db_step(db, row);)
        ARRAY_PUSH(events, db_uint(row, 0));
    int64_t first_unnamed = (waits_for_names ? frame_table_first_unnamed(db) : 0) ?: INT64_MAX;
    int64_t recount_id = DB_RUN(db, "SELECT recount_stack FROM _store");
    /* A running recount takes many steps, and the log keeps its own pace meanwhile. */
    bool is_log_due =
        !recount_id || !waits_for_names || clock_monotonic_ms() >= summary->allowed_ms;
    bool has_counted = is_log_due && count_changes(summary, &events, first_unnamed);

    if (!recount_id && first_unnamed > DB_RUN(db, "SELECT summarized_location FROM _store"))
        recount_id = start_recount(summary);
    if (recount_id)
        recount(summary, &events, recount_id);
    DB_RUN(db,
           "UPDATE _store SET summarized_change = coalesce((SELECT min(id) - 1 FROM _changes),"
           "  (SELECT seq FROM sqlite_sequence WHERE name = '_changes'), 0)"
           " WHERE recount_stack = 0 AND NOT EXISTS (SELECT 1 FROM _old_names)"
           " AND NOT EXISTS (SELECT 1 FROM _events WHERE " NEEDS_REFILL ")",
           DB_INT(HOT_STACKS_LEAST - 1));
    return has_counted;
}

static bool run_step(struct summary *summary, bool waits_for_names, struct error *err)
{
    int64_t start_ms = clock_monotonic_ms();
    DB_RUN(summary->db, "BEGIN IMMEDIATE");
    bool has_counted = work(summary, waits_for_names);
    sample_writer_flush(summary->writer);
    bool ok = db_end(summary->db, err);
    if (!ok)
        sample_writer_forget(summary->writer);
    summary->is_broken |= !ok && err->errno_value == EUCLEAN;
    /* The first failure is followed by an attempt with the reserve of disk space. */
    bool may_fit_if_smaller = !ok && err->errno_value == ENOSPC && summary->step_entries > 1;
    if (ok)
        summary->step_entries = MIN(summary->step_entries * 2, STEP_ENTRIES);
    else if (summary->has_failed)
        summary->step_entries = MAX(summary->step_entries / 4, 1);
    summary->has_failed = !ok;
    summary_look_for_work(summary);
    summary->writer->awaits_summary &= ok || err->errno_value == ENOSPC;

    int64_t now_ms = clock_monotonic_ms(), took_ms = now_ms - start_ms;
    if (has_counted) {
        summary->behind_since_ms = now_ms;
        summary->allowed_ms = MAX(summary->allowed_ms, now_ms - (int64_t)BURST * GAP_MS) +
                              MAX(took_ms * TIME_SHARE, GAP_MS);
        /* Urgent steps must not run up a debt that would stop the others for long. */
        summary->allowed_ms = MIN(summary->allowed_ms, now_ms + MAX(took_ms * TIME_SHARE, GAP_MS));
    }
    /* A recount leaves the writer half of its time. */
    int64_t pause_ms = summary->is_recounting ? took_ms : QUIET_MS / 4;
    summary->not_before_ms = now_ms + (ok || may_fit_if_smaller ? pause_ms : RETRY_MS);
    return ok;
}

bool summary_step(struct summary *summary, struct error *err)
{
    bool is_overdue = clock_monotonic_ms() - summary->behind_since_ms >= MAX_NAMING_WAIT_MS;
    return run_step(summary, !is_overdue && !is_urgent(summary), err);
}

bool summary_finish_by(struct summary *summary, int64_t deadline_ms, struct error *err)
{
    summary_look_for_work(summary);
    while (summary->is_behind && clock_monotonic_ms() < deadline_ms)
        if (!run_step(summary, false, err))
            return false;
    return true;
}
