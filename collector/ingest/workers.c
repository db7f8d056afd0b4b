/* A task passes through three threads, and only one of them uses it at a time:
 *
 *   event loop        worker      store's writer   event loop
 *   workers_submit -> run_task -> on_committed  -> report_result
 *
 * A task that has nothing to commit skips the writer. Each worker has its own queue and its own
 * processor, so the unwinder's caches need no locks. */
#include "collector/ingest/workers.h"

#include <errno.h>

#include "shared/base/log.h"

#define UNWIND_CACHE_BYTES (128 * MIB) /* The workers divide this among themselves. */
#define WRITER_QUEUE_BYTES (48 * MIB)
#define INSPECTOR_TIMEOUT_MS 30000

struct worker {
    struct work_queue *queue;
    struct inspector *inspector;
    struct processor processor;
};

static void report_result(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct task *task = context;
    task->pool->tasks_in_flight--;
    task->pool->done(task->pool->context, task);
    buffer_deinit(&task->raw.body);
    free(task->options.required_host);
    process_output_deinit(&task->output);
    free(task);
}

/* Hands the task back to the event loop. The calling thread must not touch the task afterwards. */
static void finish(struct task *task, enum batch_outcome outcome)
{
    task->outcome = outcome;
    event_base_once(task->pool->settings->base, -1, EV_TIMEOUT, report_result, task, NULL);
}

static void on_committed(struct store_job *store_job, enum store_outcome outcome)
{
    struct task *task = CONTAINER_OF(store_job, struct task, store_job);
    {
        HOLD_LOCK(&task->pool->lock);
        task->pool->writer_queue_bytes -= task->output.memory_bytes;
        pthread_cond_broadcast(&task->pool->writer_advanced);
    }
    if (outcome == STORE_FAILED) {
        error_set(&task->err, ERROR_SYSTEM, "the collector cannot write to its database");
        finish(task, BATCH_FAILED);
    } else if (outcome == STORE_DUPLICATE) {
        finish(task, BATCH_DUPLICATE);
    } else {
        finish(task, store_job->kind == STORE_JOB_PARK ? BATCH_PARKED : BATCH_STORED);
    }
}

/* Queues the task for the database's writer thread, and blocks while that queue is full. Later
 * batches then use up the receive memory, and so the collector stops reading from agents. */
static void send_to_writer(struct task *task, enum store_job_kind kind)
{
    struct workers *pool = task->pool;
    task->store_job.kind = kind;
    task->store_job.id = task->id;
    task->store_job.done = on_committed;
    {
        HOLD_LOCK(&pool->lock);
        while (pool->writer_queue_bytes > WRITER_QUEUE_BYTES)
            pthread_cond_wait(&pool->writer_advanced, &pool->lock);
        pool->writer_queue_bytes += task->output.memory_bytes;
    }
    store_submit(pool->settings->store, &task->store_job);
}

static enum process_status load_and_process(struct worker *worker, struct task *task)
{
    struct error *err = &task->err;
    if (task->pool->is_stopping) {
        error_set(err, ERROR_BUSY, "the collector is stopping");
        return PROCESS_FAILED;
    }
    if (task->is_parked &&
        !parked_file_read(task->pool->settings->parking_dir, &task->id, &task->raw, err)) {
        bool may_work_later = err->kind == ERROR_SYSTEM && err->errno_value != ENOENT;
        return may_work_later ? PROCESS_FAILED : PROCESS_INVALID;
    }
    enum process_status status =
        processor_run(&worker->processor, &task->raw, &task->options, &task->output, err);
    if (status != PROCESS_MUST_WAIT || task->is_parked ||
        parking_reserve(task->pool->parking, &task->id, &task->raw))
        return status;
    /* There is no room to wait, so the batch is unwound with the binaries at hand. */
    process_output_deinit(&task->output);
    task->output = (struct process_output){0};
    task->options.may_wait = false;
    return processor_run(&worker->processor, &task->raw, &task->options, &task->output, err);
}

static void run_task(void *worker, struct work_item *item)
{
    struct task *task = CONTAINER_OF(item, struct task, item);
    switch (load_and_process(worker, task)) {
    case PROCESS_DONE:
        task->store_job.batch = &task->output.batch.model;
        send_to_writer(task, task->is_parked ? STORE_JOB_UNPARK : STORE_JOB_SAMPLES);
        break;
    case PROCESS_MUST_WAIT:
        task->store_job.batch = &task->output.batch.model;
        /* The batch's file is written before the store lists it as parked, so none lacks its
         * file. */
        if (task->is_parked)
            finish(task, BATCH_PARKED);
        else if (parked_file_write(task->pool->settings->parking_dir, &task->id, &task->raw,
                                   &task->err))
            send_to_writer(task, STORE_JOB_PARK);
        else
            finish(task, BATCH_FAILED);
        break;
    case PROCESS_INVALID:
        if (task->is_parked) {
            /* The batch was valid when it was parked, so its file has been damaged or deleted. */
            log_error("dropping a parked batch, whose samples are lost: %s", task->err.text);
            send_to_writer(task, STORE_JOB_UNPARK);
            break;
        }
        if (task->err.kind != ERROR_USAGE)
            error_wrap(&task->err, "malformed batch");
        finish(task, BATCH_REFUSED);
        break;
    case PROCESS_FAILED:
        finish(task, BATCH_FAILED);
        break;
    }
}

void workers_init(struct workers *pool, const struct ingest_settings *settings,
                  struct parking *parking, task_done_fn *done, void *context)
{
    *pool = (struct workers){
        .settings = settings, .parking = parking, .done = done, .context = context};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->writer_advanced, NULL);
    pool->each = NEW_ARRAY(struct worker, settings->worker_count);
    for (size_t i = 0; i < settings->worker_count; i++) {
        struct worker *worker = &pool->each[i];
        worker->inspector = inspector_create(settings->files_dir, INSPECTOR_TIMEOUT_MS);
        processor_init(&worker->processor, settings->catalog, worker->inspector,
                       UNWIND_CACHE_BYTES / settings->worker_count);
        worker->queue = work_queue_create("unwind", run_task, worker);
    }
}

void workers_deinit(struct workers *pool)
{
    for (size_t i = 0; i < pool->settings->worker_count; i++) {
        struct worker *worker = &pool->each[i];
        work_queue_destroy(worker->queue);
        processor_deinit(&worker->processor);
        inspector_destroy(worker->inspector);
    }
    free(pool->each);
}

void workers_submit(struct workers *pool, const struct task *task)
{
    struct task *copy = memory_copy(task, sizeof *task);
    copy->pool = pool;
    pool->tasks_in_flight++;
    work_queue_push(pool->each[task->affinity % pool->settings->worker_count].queue, &copy->item);
}
