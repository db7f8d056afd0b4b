/* A thread that runs items one at a time, in order. Whoever pushes bounds what is in flight. */
#pragma once

/* Embedded in the caller's own struct. */
struct work_item {
    struct work_item *next;
};

#define CONTAINER_OF(pointer, type, member) \
    ((type *)((char *)(pointer) - __builtin_offsetof(type, member)))

struct work_queue;

struct work_queue *work_queue_create(const char *thread_name,
                                     void (*run)(void *context, struct work_item *item),
                                     void *context);
void work_queue_destroy(struct work_queue *queue); /* Runs what is queued first. Accepts NULL. */
void work_queue_push(struct work_queue *queue, struct work_item *item); /* From any thread. */
