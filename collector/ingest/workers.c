/* A task passes through three threads, and only one of them uses it at a time:
 *
 *   event loop     worker          store's writer     event loop
 *   workers_submit -> run_job   -> on_committed    -> report_result
 *
 * A task that has nothing to commit goes straight from the worker back to the event loop.
 *
 * Each worker has its own queue and its own processor, so the unwinder's caches need no locks. */
#include "collector/ingest/workers.h"

#include <errno.h>
#include <stdatomic.h>

#include "collector/ingest/parking.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

#define UNWIND_CACHE_BYTES (128 * MIB) /* The workers divide this among themselves. */
#define WRITER_QUEUE_BYTES (48 * MIB)

enum {
    INSPECTOR_TIMEOUT_MS = 30000
};

struct worker {
    struct work_queue *queue;
    struct inspector *inspector;
    struct processor *processor;
};

struct workers {
    struct workers_settings settings;
    struct worker *each;
    size_t jobs_in_flight; /* Only the event loop uses this. */
    atomic_bool is_stopping;

    pthread_mutex_t lock; /* Guards writer_queue_bytes. */
    pthread_cond_t writer_advanced;
    size_t writer_queue_bytes; /* The memory held by batches that wait for the store's writer. */
};

/* A task in flight, with its links into the queues that it passes through. */
struct job {
    struct task task;
    struct task_result result;
    char *required_host; /* The job's own copy of the string in task.options. */
    struct workers *pool;
    struct work_item item;
    struct store_job store_job;
};

static void report_result(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct job *job = context;
    job->pool->jobs_in_flight--;
    job->task.done(job->task.context, &job->task, &job->result);
    buffer_deinit(&job->task.raw.body);
    process_output_deinit(&job->result.output);
    free(job->required_host);
    free(job);
}

/* Hands the job back to the event loop. The calling thread must not touch the job afterwards. */
static void finish(struct job *job, enum batch_outcome outcome)
{
    job->result.outcome = outcome;
    event_base_once(job->pool->settings.base, -1, EV_TIMEOUT, report_result, job, NULL);
}

static void on_committed(struct store_job *store_job, enum store_outcome outcome)
{
    struct job *job = CONTAINER_OF(store_job, struct job, store_job);
    {
        HOLD_LOCK(&job->pool->lock);
        job->pool->writer_queue_bytes -= job->result.output.memory_bytes;
        pthread_cond_broadcast(&job->pool->writer_advanced);
    }
    if (outcome == STORE_FAILED) {
        error_set(&job->result.err, ERROR_SYSTEM, "the collector cannot write to its database");
        finish(job, BATCH_FAILED);
    } else if (outcome == STORE_DUPLICATE) {
        finish(job, BATCH_DUPLICATE);
    } else {
        finish(job, store_job->kind == STORE_JOB_PARK ? BATCH_PARKED : BATCH_STORED);
    }
}

/* Blocks while the writer's queue is full. The batches behind this one then use up the receive
 * budget, and so the collector stops reading from agents. */
static void send_to_writer(struct job *job, enum store_job_kind kind)
{
    struct workers *pool = job->pool;
    job->store_job = (struct store_job){
        .kind = kind,
        .id = job->task.id,
        .batch = job->result.output.samples,
        .done = on_committed,
    };
    {
        HOLD_LOCK(&pool->lock);
        while (pool->writer_queue_bytes > WRITER_QUEUE_BYTES)
            pthread_cond_wait(&pool->writer_advanced, &pool->lock);
        pool->writer_queue_bytes += job->result.output.memory_bytes;
    }
    store_submit(pool->settings.store, &job->store_job);
}

/* The file is written before the store records the batch, so every recorded batch has its file. */
static void park(struct job *job)
{
    const struct task *task = &job->task;
    const char *dir = job->pool->settings.parking_dir;
    if (task->is_parked)
        finish(job, BATCH_PARKED);
    else if (parked_file_write(dir, &task->id, &task->raw, &job->result.err))
        send_to_writer(job, STORE_JOB_PARK);
    else
        finish(job, BATCH_FAILED);
}

/* Ends a job whose batch can never be stored. */
static void refuse(struct job *job)
{
    struct error *err = &job->result.err;
    if (job->task.is_parked) {
        /* The batch was valid when it was parked, so its file has been damaged or deleted. */
        log_error("dropping a parked batch: %s", err->text);
        send_to_writer(job, STORE_JOB_UNPARK);
        return;
    }
    if (err->kind != ERROR_USAGE)
        error_wrap(err, "malformed batch");
    finish(job, BATCH_REFUSED);
}

static enum process_status load_and_process(struct worker *worker, struct job *job)
{
    struct task *task = &job->task;
    struct error *err = &job->result.err;
    if (job->pool->is_stopping) {
        error_set(err, ERROR_BUSY, "the collector is stopping");
        return PROCESS_FAILED;
    }
    if (task->is_parked &&
        !parked_file_read(job->pool->settings.parking_dir, &task->id, &task->raw, err)) {
        bool may_work_later = err->kind == ERROR_SYSTEM && err->errno_value != ENOENT;
        return may_work_later ? PROCESS_FAILED : PROCESS_INVALID;
    }
    return processor_run(worker->processor, &task->raw, &task->options, &job->result.output, err);
}

static void run_job(void *worker, struct work_item *item)
{
    struct job *job = CONTAINER_OF(item, struct job, item);
    switch (load_and_process(worker, job)) {
    case PROCESS_DONE:
        send_to_writer(job, job->task.is_parked ? STORE_JOB_UNPARK : STORE_JOB_SAMPLES);
        break;
    case PROCESS_MUST_WAIT:
        park(job);
        break;
    case PROCESS_INVALID:
        refuse(job);
        break;
    case PROCESS_FAILED:
        finish(job, BATCH_FAILED);
        break;
    }
}

static void lookup_in_catalog(void *catalog, const struct binary_ref *binary, bool is_offered,
                              struct binary_snapshot *snapshot)
{
    catalog_announce(catalog, binary, is_offered, snapshot);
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
        worker->inspector = inspector_create(settings->files_dir, INSPECTOR_TIMEOUT_MS);
        worker->processor = processor_create(&(struct processor_settings){
            .inspector = worker->inspector,
            .cache_bytes = UNWIND_CACHE_BYTES / settings->count,
            .lookup_binary = lookup_in_catalog,
            .context = settings->catalog,
        });
        worker->queue = work_queue_create("unwind", run_job, worker);
    }
    return pool;
}

void workers_stop(struct workers *workers)
{
    workers->is_stopping = true;
}

void workers_destroy(struct workers *workers)
{
    if (!workers)
        return;
    for (size_t i = 0; i < workers->settings.count; i++) {
        struct worker *worker = &workers->each[i];
        work_queue_destroy(worker->queue);
        processor_destroy(worker->processor);
        inspector_destroy(worker->inspector);
    }
    free(workers->each);
    free(workers);
}

void workers_submit(struct workers *workers, const struct task *task)
{
    struct job *job = NEW(struct job);
    job->task = *task;
    job->pool = workers;
    string_replace(&job->required_host, task->options.required_host);
    job->task.options.required_host = job->required_host;
    workers->jobs_in_flight++;
    work_queue_push(workers->each[task->affinity % workers->settings.count].queue, &job->item);
}

bool workers_are_busy(const struct workers *workers)
{
    return workers->jobs_in_flight > 0;
}
