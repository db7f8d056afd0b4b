/* A perf ring buffer on one CPU. One thread reads it.
 *
 * A disabled dummy event on the agent itself owns the ring, and the real events are redirected into
 * it. So it outlives any sampled thread, and poll never reports it as hung up. */
#pragma once
#include <linux/perf_event.h>

#include "shared/base/buffer.h"
#include "shared/base/cursor.h"

struct ring {
    int fd, cpu;
    struct perf_event_mmap_page *control;
    uint8_t *data;
    size_t size;         /* A power of two. */
    uint64_t head, tail; /* The unread part, as of the last snapshot. */
};

/* poll reports fd when wake_bytes have come. Returns false with errno set. */
bool ring_init(struct ring *ring, int cpu, size_t size, size_t wake_bytes);
void ring_deinit(struct ring *ring);

/* Learns of the records written so far, and returns their size. */
size_t ring_snapshot(struct ring *ring);

static inline bool ring_is_empty(const struct ring *ring)
{
    return ring->tail == ring->head;
}

/* Copies bytes from the oldest record. */
void ring_peek(const struct ring *ring, size_t offset, void *out, size_t size);

/* The oldest record: in place, or in scratch if it wraps around the end. */
struct cursor ring_front(const struct ring *ring, struct buffer *scratch);
/* Starts loading both ends of the record after that one, supposing that it is as long. */
void ring_prefetch_next(const struct ring *ring, struct cursor front);
/* Gives that record's room back to the kernel. */
void ring_pop(struct ring *ring, struct cursor front);
