#include "collector/store/tables/imported_parts.h"

/* What is stored of one part. A part has either samples or losses. */
struct part {
    uint8_t checks[WIRE_PART_SAMPLES]; /* 0 for a sample that is not stored. */
    uint64_t lost;
    bool is_changed;
    bool differs; /* The batch's recording is another one, which only begins like the stored one. */
};

void unseen_deinit(struct unseen *unseen)
{
    sample_batch_free_copy(&unseen->batch);
}

static struct part read_part(struct db *db, const struct sample_batch *batch, uint64_t id)
{
    struct part part = {0};
    sqlite3_stmt *row = DB_QUERY(db,
                                 "SELECT checks, lost FROM _imported_parts"
                                 " WHERE id = ?1 AND (host IN (?2, ?3) OR host_alias = ?2)",
                                 DB_INT(id), DB_TEXT(batch->host.name), DB_TEXT(batch->host_alias));
    while (db_step(db, row)) {
        struct cursor checks = db_blob(row, 0);
        for (size_t i = 0; i < MIN(checks.left, sizeof part.checks); i++)
            part.checks[i] = part.checks[i] ?: checks.at[i];
        part.lost = MAX(part.lost, db_uint(row, 1));
    }
    return part;
}

static void write_part(struct db *db, const struct sample_batch *batch, uint64_t id,
                       const struct part *part)
{
    DB_RUN(db, "REPLACE INTO _imported_parts VALUES (?, ?, ?, ?, ?, unixepoch())", DB_INT(id),
           DB_TEXT(batch->host.name), DB_TEXT(batch->host_alias),
           DB_BLOB(part->checks, part->lost ? 0 : sizeof part->checks), DB_INT(part->lost));
}

/* Returns whether the sample is new. */
static bool mark_sample(struct part *parts, const struct sample_origin *origin)
{
    struct part *part = &parts[origin->part];
    if (part->differs || part->checks[origin->place])
        return part->differs;
    part->checks[origin->place] = origin->check;
    part->is_changed = true;
    return true;
}

/* Returns whether the samples show that the recording differs from the stored one. */
static bool add_samples(struct db *db, const struct sample_batch *batch,
                        struct sample_batch *unseen)
{
    AUTO_FREE struct part *parts = NEW_ARRAY(struct part, batch->parts.count);
    for (size_t i = 0; i < batch->parts.count; i++)
        parts[i] = read_part(db, batch, batch->parts.items[i]);
    bool any_differs = false;
    ARRAY_EACH (origin, batch->origins) {
        uint8_t stored = parts[origin->part].checks[origin->place];
        if (stored && stored != origin->check)
            any_differs = parts[origin->part].differs = true;
    }

    AUTO_FREE uint32_t *new_stacks = NEW_ARRAY(uint32_t, batch->stacks.count);
    ARRAY_RESERVE(unseen->samples, batch->samples.count);
    for (size_t i = 0; i < batch->samples.count; i++) {
        if (i >= batch->origins.count || mark_sample(parts, &batch->origins.items[i]))
            sample_batch_copy_sample(unseen, batch, batch->samples.items[i], new_stacks);
    }

    for (size_t i = 0; i < batch->parts.count; i++)
        if (parts[i].is_changed)
            write_part(db, batch, batch->parts.items[i], &parts[i]);
    return any_differs;
}

/* Lost samples have no identity, so a loss adds only what raises its reason's total. */
static void add_losses(struct db *db, const struct sample_batch *batch, bool differs,
                       struct sample_batch *unseen)
{
    ARRAY_EACH (listed, batch->losses) {
        struct sample_loss loss = *listed;
        if (loss.total > 0 && !differs) {
            uint64_t stored = read_part(db, batch, loss.part).lost;
            if (loss.total <= stored)
                continue;
            loss.count = loss.total - stored;
            write_part(db, batch, loss.part, &(struct part){.lost = loss.total});
        }
        ARRAY_PUSH(unseen->losses, loss);
    }
}

bool imported_parts_add(struct db *db, const struct batch_id *id, bool is_repeated,
                        const struct sample_batch *batch, struct unseen *unseen)
{
    /* If the first copy of the batch is still parked, its samples must stay new until its turn. */
    if (is_repeated && DB_RUN(db, "SELECT 1 FROM _parked WHERE run = ? AND sequence = ?",
                              DB_BLOB(id->run.bytes, sizeof id->run.bytes), DB_INT(id->sequence)))
        return false;
    struct sample_batch *rest = &unseen->batch;
    *rest = sample_batch_empty_copy(batch);
    bool differs = add_samples(db, batch, rest);
    add_losses(db, batch, differs, rest);
    if (!is_repeated)
        return rest->samples.count > 0 || rest->losses.count > 0 || batch->samples.count == 0;
    /* The id covers only the samples, so a longer copy can repeat it with further losses. But if
     * the samples look new, they were stored without their checks, as by release 1. */
    return batch->samples.count > 0 && rest->samples.count == 0 && rest->losses.count > 0;
}

bool imported_parts_expire(struct db *db, int64_t cutoff)
{
    DB_RUN(db,
           "DELETE FROM _imported_parts WHERE (id, host) IN"
           " (SELECT id, host FROM _imported_parts WHERE time < ? LIMIT 8192)",
           DB_INT(cutoff));
    return db_changed(db);
}
