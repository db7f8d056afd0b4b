#include "agent/perf/ring.h"

#include <sys/mman.h>
#include <unistd.h>

#include "agent/perf/perf_open.h"
#include "shared/base/files.h"

#define PREFETCH_BYTES KIB

bool ring_init(struct ring *ring, int cpu, size_t size, size_t wake_bytes)
{
    struct perf_event_attr attr = perf_dummy_attr();
    attr.watermark = true;
    attr.wakeup_watermark = (uint32_t)wake_bytes;
    AUTO_CLOSE fd = perf_open(&attr, 0, cpu, 0);
    if (fd < 0)
        return false;
    size_t page_bytes = (size_t)getpagesize();
    void *memory = mmap(NULL, page_bytes + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return false;
    *ring = (struct ring){.fd = file_take(&fd), .cpu = cpu, .control = memory, .size = size};
    ring->data = (uint8_t *)memory + page_bytes;
    return true;
}

void ring_deinit(struct ring *ring)
{
    munmap(ring->control, (size_t)getpagesize() + ring->size);
    file_close(&ring->fd);
}

size_t ring_snapshot(struct ring *ring)
{
    /* The acquire load pairs with the kernel, which writes a record before it advances the head. */
    ring->head = __atomic_load_n(&ring->control->data_head, __ATOMIC_ACQUIRE);
    return ring->head - ring->tail;
}

void ring_peek(const struct ring *ring, size_t offset, void *out, size_t size)
{
    size_t start = (ring->tail + offset) & (ring->size - 1);
    size_t before_end = MIN(size, ring->size - start);
    memcpy(out, ring->data + start, before_end);
    memcpy((uint8_t *)out + before_end, ring->data, size - before_end);
}

struct cursor ring_front(const struct ring *ring, struct buffer *scratch)
{
    struct perf_event_header header;
    ring_peek(ring, 0, &header, sizeof header);
    size_t size = MIN(MAX(header.size, sizeof header), ring->head - ring->tail);
    size_t start = ring->tail & (ring->size - 1);
    if (start + size <= ring->size)
        return cursor_over(ring->data + start, size);
    ring_peek(ring, 0, buffer_reserve(scratch, size), size);
    return cursor_over(scratch->data, size);
}

void ring_prefetch_next(const struct ring *ring, struct cursor front)
{
    uint64_t start = ring->tail + front.left, mask = ring->size - 1;
    for (size_t offset = 0; offset < MIN(front.left, PREFETCH_BYTES); offset += CACHE_LINE_BYTES)
        __builtin_prefetch(ring->data + ((start + offset) & mask));
    __builtin_prefetch(ring->data + ((start + front.left - 1) & mask));
}

void ring_pop(struct ring *ring, struct cursor front)
{
    ring->tail += front.left;
    /* The release store makes our reads of the record finish before the kernel can overwrite it. */
    __atomic_store_n(&ring->control->data_tail, ring->tail, __ATOMIC_RELEASE);
}
