#include "shared/work_queue.h"

#include "shared/memory.h"
#include "shared/thread.h"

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
    *queue = (struct work_queue){
        .run = run,
        .context = context,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .tail = &queue->head,
    };
    queue->thread = thread_start(thread_name, run_items, queue);
    return queue;
}

void work_queue_destroy(struct work_queue *queue)
{
    if (!queue)
        return;
    {
        HOLD_LOCK(&queue->lock);
        queue->closing = true;
        pthread_cond_signal(&queue->changed);
    }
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
