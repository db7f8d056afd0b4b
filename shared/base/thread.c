#include "shared/base/thread.h"

#include <signal.h>

#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/memory.h"

pthread_t thread_start(const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    int status = pthread_create(&thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (status != 0) {
        log_error("starting the %s thread: %s; raise the limit on tasks", name, strerror(status));
        _Exit(1);
    }
    pthread_setname_np(thread, name);
    return thread;
}

bool thread_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ms)
{
    struct timespec deadline = {deadline_ms / 1000, deadline_ms % 1000 * NS_PER_MS};
    return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &deadline) == 0;
}

struct work_queue {
    void (*run)(void *context, struct work_item *item);
    void *context;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct work_item *head, **tail;
    bool closing;
};

static struct work_item *pop(struct work_queue *queue)
{
    HOLD_LOCK(&queue->lock);
    while (!queue->head && !queue->closing)
        pthread_cond_wait(&queue->changed, &queue->lock);
    struct work_item *item = queue->head;
    if (item && !(queue->head = item->next))
        queue->tail = &queue->head;
    return item;
}

static void *run_items(void *argument)
{
    struct work_queue *queue = argument;
    for (struct work_item *item; (item = pop(queue));)
        queue->run(queue->context, item);
    return NULL;
}

struct work_queue *work_queue_create(const char *thread_name,
                                     void (*run)(void *context, struct work_item *item),
                                     void *context)
{
    struct work_queue *queue = NEW(struct work_queue);
    *queue = (struct work_queue){.run = run, .context = context, .tail = &queue->head};
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->changed, NULL);
    queue->thread = thread_start(thread_name, run_items, queue);
    return queue;
}

void work_queue_destroy(struct work_queue *queue)
{
    if (!queue)
        return;
    pthread_mutex_lock(&queue->lock);
    queue->closing = true;
    pthread_cond_signal(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    pthread_join(queue->thread, NULL);
    free(queue);
}

void work_queue_push(struct work_queue *queue, struct work_item *item)
{
    HOLD_LOCK(&queue->lock);
    item->next = NULL;
    *queue->tail = item;
    queue->tail = &item->next;
    pthread_cond_signal(&queue->changed);
}
