/* A perf ring buffer on one CPU. Only one thread may read it.
 *
 * The ring belongs to a disabled dummy event on the agent's own process, and the real events
 * redirect their output into it. The ring therefore outlives any sampled thread, and poll never
 * reports it as hung up. */
#pragma once
#include <linux/perf_event.h>

#include "shared/base/buffer.h"
#include "shared/base/cursor.h"

struct ring {
    int fd, cpu;
    struct perf_event_mmap_page *control;
    uint8_t *data;
    size_t size;         /* In bytes, and a power of two. */
    uint64_t head, tail; /* The bytes from tail to head are unread. ring_snapshot updates head. */
};

/* Maps a ring whose fd becomes readable after every wake_bytes. On failure, errno is set. */
bool ring_init(struct ring *ring, int cpu, size_t size, size_t wake_bytes);
void ring_deinit(struct ring *ring);

/* Makes the records that the kernel has written so far readable, and returns their total size. */
size_t ring_snapshot(struct ring *ring);

static inline bool ring_is_empty(const struct ring *ring)
{
    return ring->tail == ring->head;
}

/* Copies size bytes, starting at an offset into the oldest record. */
void ring_peek(const struct ring *ring, size_t offset, void *out, size_t size);

/* Returns the oldest record. A record that wraps around the ring's end is copied into scratch. */
struct cursor ring_front(const struct ring *ring, struct buffer *scratch);
/* Prefetches the start and the end of the second-oldest record, assuming that it is as large as the
 * oldest record, front. */
void ring_prefetch_next(const struct ring *ring, struct cursor front);
/* Removes the oldest record, so that the kernel can reuse its space. */
void ring_pop(struct ring *ring, struct cursor front);
