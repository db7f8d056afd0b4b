#include "collector/ingest/workers.h"

#include <errno.h>
#include <stdatomic.h>

#include "collector/ingest/parked_file.h"
#include "collector/unwind/resolver.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

#define RULE_CACHE_BYTES (128 * MIB) /* Divided among the workers. */
#define WRITER_QUEUE_BYTES (48 * MIB)

enum {
    INSPECTOR_TIMEOUT_MS = 30000,
    /* Less than this is the noise of measuring, and would only blur bucket boundaries. */
    SKEW_TO_CORRECT_MS = 5000,
};

struct worker {
    struct workers *pool;
    struct work_queue *queue;
    ZSTD_DCtx *zstd;
    struct inspector *inspector;
    struct resolver *resolver;
    ARRAY(struct binary_snapshot) binaries;
};

struct workers {
    struct workers_settings settings;
    struct worker *each;
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t writer_advanced;
    size_t bytes_at_writer;
};

void task_destroy(struct task *task)
{
    buffer_deinit(&task->body);
    batch_deinit(&task->batch);
    ARRAY_FREE(task->wanted);
    free(task->certified_host);
    free(task);
}

static void finish(struct task *task, enum batch_outcome outcome)
{
    task->outcome = outcome;
    task->done(task);
}

static void on_stored(struct store_job *job, enum store_outcome outcome)
{
    struct task *task = CONTAINER_OF(job, struct task, job);
    {
        HOLD_LOCK(&task->workers->lock);
        task->workers->bytes_at_writer -= task->unwound_bytes;
        pthread_cond_broadcast(&task->workers->writer_advanced);
    }
    if (outcome == STORE_FAILED) {
        error_set(&task->err, ERROR_SYSTEM, "the collector cannot write to its database");
        finish(task, BATCH_FAILED);
    } else if (outcome == STORE_DUPLICATE) {
        finish(task, BATCH_DUPLICATE);
    } else {
        finish(task, job->kind == STORE_JOB_PARK ? BATCH_PARKED : BATCH_STORED);
    }
}

/* Waits while the writer is behind, which is what pushes back on the agents. */
static void send_to_writer(struct workers *pool, struct task *task, enum store_job_kind kind)
{
    const struct sample_batch *unwound = &task->batch.unwound;
    task->unwound_bytes = 16 * KIB + task->batch.body.size + unwound->stack_locations.capacity * 4 +
                          unwound->samples.capacity * sizeof *unwound->samples.items +
                          unwound->locations.capacity * sizeof *unwound->locations.items;
    batch_release_columns(&task->batch);
    task->job = (struct store_job){kind, task->id, unwound, .done = on_stored};
    {
        HOLD_LOCK(&pool->lock);
        while (pool->bytes_at_writer > WRITER_QUEUE_BYTES)
            pthread_cond_wait(&pool->writer_advanced, &pool->lock);
        pool->bytes_at_writer += task->unwound_bytes;
    }
    store_submit(pool->settings.store, &task->job);
}

/* Returns whether the batch should wait for one of them. */
static bool announce_binaries(struct worker *worker, struct task *task)
{
    const struct batch *batch = &task->batch;
    bool any_precise = false, blocked = false;
    ARRAY_EACH (mode, batch->unwound.events)
        any_precise |= mode->flags & WIRE_EVENT_PRECISE;
    ARRAY_RESERVE(worker->binaries, batch->unwound.binaries.count);
    for (size_t i = 0; i < batch->unwound.binaries.count; i++) {
        const struct binary_ref *binary = &batch->unwound.binaries.items[i];
        struct binary_snapshot *known = &worker->binaries.items[i];
        bool offered = batch->available.items[i] && task->offers_binaries;
        catalog_announce(worker->pool->settings.catalog, binary, offered, known);
        if (!known->record.pending)
            continue;
        /* Kernel frames need no unwinding, but skid is judged by function. */
        bool blocks = code_kind_has(binary->kind, CODE_NEEDS_FILE_TO_UNWIND) ||
                      (any_precise && code_kind_has(binary->kind, CODE_IN_KERNEL));
        ARRAY_PUSH(task->wanted,
                   (struct wanted_binary){binary->id, binary->kind, binary->name, offered, blocks});
        blocked |= blocks;
    }
    return blocked;
}

static void set_times(struct task *task)
{
    struct sample_batch *unwound = &task->batch.unwound;
    unwound->arrival_time = task->arrival_time;
    unwound->host.skew_ms = unwound->imported ? 0 : task->skew_ms;
    if (llabs(unwound->host.skew_ms) < SKEW_TO_CORRECT_MS)
        return;
    int64_t skew_s = (unwound->host.skew_ms + (unwound->host.skew_ms < 0 ? -500 : 500)) / 1000;
    unwound->start_time = MAX(unwound->start_time - skew_s, 0);
    ARRAY_EACH (loss, unwound->losses)
        loss->time = MAX(loss->time - skew_s, 0);
}

static void park(struct worker *worker, struct task *task)
{
    struct parked_batch parked = {task->body, task->skew_ms, task->arrival_time};
    if (task->is_parked)
        finish(task, BATCH_PARKED);
    else if (!resolver_check(worker->resolver, &task->batch, &task->err))
        finish(task, BATCH_REFUSED);
    else if (!parked_file_write(worker->pool->settings.parking_dir, &task->id, &parked, &task->err))
        finish(task, BATCH_FAILED);
    else
        send_to_writer(worker->pool, task, STORE_JOB_PARK);
}

/* It was checked before it was parked, so only the disk can have spoilt it. */
static void reject(struct worker *worker, struct task *task)
{
    if (!task->is_parked) {
        finish(task, BATCH_REFUSED);
    } else if (task->err.kind == ERROR_SYSTEM && task->err.errno_value != ENOENT) {
        finish(task, BATCH_FAILED);
    } else {
        log_error("dropping a parked batch: %s", task->err.text);
        task->job = (struct store_job){STORE_JOB_UNPARK, task->id, .done = on_stored};
        store_submit(worker->pool->settings.store, &task->job);
    }
}

static bool load(struct worker *worker, struct task *task)
{
    if (task->is_parked) {
        struct parked_batch parked = {0};
        if (!parked_file_read(worker->pool->settings.parking_dir, &task->id, &parked, &task->err))
            return false;
        task->body = parked.body;
        task->skew_ms = parked.skew_ms;
        task->arrival_time = parked.arrival_time;
    }
    return batch_decode(&task->batch, worker->zstd, cursor_over(task->body.data, task->body.size),
                        &task->err);
}

static bool check_host(struct task *task)
{
    const char *host = task->batch.unwound.host.name;
    return !task->certified_host || strcasecmp(host, task->certified_host) == 0 ||
           error_set(&task->err, ERROR_USAGE,
                     "the batch is from the host '%s', but the client certificate binds '%s'", host,
                     task->certified_host);
}

static void run_task(void *context, struct work_item *item)
{
    struct worker *worker = context;
    struct task *task = CONTAINER_OF(item, struct task, item);
    if (worker->pool->stopping) {
        error_set(&task->err, ERROR_BUSY, "the collector is stopping");
        finish(task, BATCH_FAILED);
        return;
    }
    bool loaded = load(worker, task) && check_host(task);
    if (loaded && announce_binaries(worker, task) && task->may_wait) {
        park(worker, task);
    } else if (loaded &&
               resolver_run(worker->resolver, &task->batch, worker->binaries.items, &task->err)) {
        set_times(task);
        send_to_writer(worker->pool, task, task->is_parked ? STORE_JOB_UNPARK : STORE_JOB_SAMPLES);
    } else {
        reject(worker, task);
    }
}

struct workers *workers_create(const struct workers_settings *settings)
{
    struct workers *pool = NEW(struct workers);
    *pool = (struct workers){
        .settings = *settings,
        .each = NEW_ARRAY(struct worker, settings->count),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .writer_advanced = PTHREAD_COND_INITIALIZER,
    };
    for (size_t i = 0; i < settings->count; i++) {
        struct worker *worker = &pool->each[i];
        worker->pool = pool;
        worker->zstd = ZSTD_createDCtx();
        worker->inspector = inspector_create(settings->files_dir, INSPECTOR_TIMEOUT_MS);
        worker->resolver = resolver_create(worker->inspector, RULE_CACHE_BYTES / settings->count);
        worker->queue = work_queue_create("unwind", run_task, worker);
    }
    return pool;
}

void workers_stop(struct workers *workers)
{
    workers->stopping = true;
}

void workers_destroy(struct workers *workers)
{
    if (!workers)
        return;
    for (size_t i = 0; i < workers->settings.count; i++) {
        struct worker *worker = &workers->each[i];
        work_queue_destroy(worker->queue);
        resolver_destroy(worker->resolver);
        inspector_destroy(worker->inspector);
        ZSTD_freeDCtx(worker->zstd);
        ARRAY_FREE(worker->binaries);
    }
    free(workers->each);
    free(workers);
}

void workers_submit(struct workers *workers, struct task *task)
{
    task->workers = workers;
    work_queue_push(workers->each[task->affinity % workers->settings.count].queue, &task->item);
}
