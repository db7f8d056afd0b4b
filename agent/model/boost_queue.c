#include "agent/model/boost_queue.h"

#include <sys/eventfd.h>

#include "shared/base/files.h"
#include "shared/base/thread.h"

#define MAX_QUEUED (8 * (size_t)BOOST_MAX_RUNNING)

struct boost_queue {
    pthread_mutex_t mutex;
    ARRAY(struct boost) boosts;
    ARRAY(struct buffer) answers;
    int fd;
    bool is_readable, is_closed, has_reconnected, has_backlog;
    void (*on_answer)(void *context);
    void *context;
};

struct boost_queue *boost_queue_create(void (*on_answer)(void *context), void *context,
                                       struct error *err)
{
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd < 0) {
        error_errno(err, "preparing for boosts");
        return NULL;
    }
    struct boost_queue *queue = NEW(struct boost_queue);
    *queue = (struct boost_queue){.fd = fd, .on_answer = on_answer, .context = context};
    pthread_mutex_init(&queue->mutex, NULL);
    return queue;
}

static void discard_answers(struct boost_queue *queue)
{
    ARRAY_EACH (answer, queue->answers)
        buffer_deinit(answer);
    ARRAY_FREE(queue->answers);
}

void boost_queue_destroy(struct boost_queue *queue)
{
    if (!queue)
        return;
    ARRAY_EACH (boost, queue->boosts)
        boost_deinit(boost);
    ARRAY_FREE(queue->boosts);
    discard_answers(queue);
    file_close(&queue->fd);
    pthread_mutex_destroy(&queue->mutex);
    free(queue);
}

static void update_fd(struct boost_queue *queue)
{
    bool has_work = queue->boosts.count > 0 || queue->has_reconnected;
    if (has_work && !queue->is_readable)
        eventfd_write(queue->fd, 1);
    else if (!has_work && queue->is_readable)
        eventfd_read(queue->fd, &(eventfd_t){0});
    queue->is_readable = has_work;
}

bool boost_queue_add(struct boost_queue *queue, struct boost *boost)
{
    HOLD_LOCK(&queue->mutex);
    if (queue->is_closed || queue->boosts.count == MAX_QUEUED)
        return false;
    ARRAY_PUSH(queue->boosts, *boost);
    *boost = (struct boost){0};
    update_fd(queue);
    return true;
}

bool boost_queue_take(struct boost_queue *queue, struct boost *boost)
{
    HOLD_LOCK(&queue->mutex);
    if (queue->boosts.count == 0)
        return false;
    *boost = queue->boosts.items[0];
    memmove(queue->boosts.items, queue->boosts.items + 1, --queue->boosts.count * sizeof *boost);
    update_fd(queue);
    return true;
}

int boost_queue_fd(const struct boost_queue *queue)
{
    return queue->fd;
}

void boost_queue_close(struct boost_queue *queue)
{
    HOLD_LOCK(&queue->mutex);
    queue->is_closed = true;
}

void boost_queue_add_answer(struct boost_queue *queue, const struct boost *boost,
                            const struct boost_answer *answer)
{
    struct buffer payload = {0};
    boost_pack(boost, answer, &payload);
    pthread_mutex_lock(&queue->mutex);
    if (queue->answers.count < MAX_QUEUED)
        ARRAY_PUSH(queue->answers, payload);
    else
        buffer_deinit(&payload);
    pthread_mutex_unlock(&queue->mutex);
    queue->on_answer(queue->context);
}

bool boost_queue_take_answer(struct boost_queue *queue, struct buffer *payload)
{
    HOLD_LOCK(&queue->mutex);
    if (queue->answers.count == 0)
        return false;
    *payload = queue->answers.items[0];
    memmove(queue->answers.items, queue->answers.items + 1,
            --queue->answers.count * sizeof *payload);
    return true;
}

void boost_queue_note_reconnection(struct boost_queue *queue)
{
    HOLD_LOCK(&queue->mutex);
    discard_answers(queue);
    queue->has_reconnected = true;
    update_fd(queue);
}

bool boost_queue_take_reconnection(struct boost_queue *queue)
{
    HOLD_LOCK(&queue->mutex);
    bool has_reconnected = queue->has_reconnected;
    queue->has_reconnected = false;
    update_fd(queue);
    return has_reconnected;
}

void boost_queue_set_backlog(struct boost_queue *queue, bool has_backlog)
{
    HOLD_LOCK(&queue->mutex);
    queue->has_backlog = has_backlog;
}

bool boost_queue_has_backlog(struct boost_queue *queue)
{
    HOLD_LOCK(&queue->mutex);
    return queue->has_backlog;
}
