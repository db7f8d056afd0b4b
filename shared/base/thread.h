/* Threads, scoped locks, and a queue with its own worker thread. */
#pragma once
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* Starts a named thread with all signals blocked, so that the event loop gets them. */
pthread_t thread_start(const char *name, void *(*run)(void *), void *argument);

/* Waits for the condition. Returns false if clock_monotonic_ms() reached the deadline first. */
bool thread_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline_ms);

static inline pthread_mutex_t *thread_lock(pthread_mutex_t *mutex)
{
    pthread_mutex_lock(mutex);
    return mutex;
}

static inline void thread_unlock(pthread_mutex_t **mutex)
{
    pthread_mutex_unlock(*mutex);
}

/* Holds the mutex until the end of the enclosing scope. */
#define HOLD_LOCK(mutex) \
    __attribute__((cleanup(thread_unlock), unused)) pthread_mutex_t *held_ = thread_lock(mutex)

/* A work queue runs items one at a time and in order, on a thread of its own. It has no limit, so
 * callers must bound how much they push. Embed a work_item in your own struct to queue it. */
struct work_item {
    struct work_item *next;
};

#define CONTAINER_OF(pointer, type, member) \
    ((type *)((char *)(pointer) - __builtin_offsetof(type, member)))

struct work_queue;

struct work_queue *work_queue_create(const char *thread_name,
                                     void (*run)(void *context, struct work_item *item),
                                     void *context);
void work_queue_destroy(struct work_queue *queue); /* Runs the queued items first. Accepts NULL. */
void work_queue_push(struct work_queue *queue, struct work_item *item); /* Safe from any thread. */
