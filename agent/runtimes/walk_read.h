/* How the steps of a walk read the memory of the sampled process. Only they include this. */
#pragma once
#include "agent/runtimes/walk.h"

#define WALK_INLINE static inline __attribute__((always_inline, unused))

/* The BPF program and the agent each define this. On failure it fills `out` with zeroes. */
WALK_INLINE bool walk_copy(uint64_t runtime_addr, void *out, uint32_t size);

/* Limits a value to a mask in a way that the compiler cannot drop, and so the verifier sees. */
WALK_INLINE uint64_t masked(uint64_t value, uint64_t mask)
{
    __asm__ volatile("" : "+r"(value));
    return value & mask;
}

WALK_INLINE void walk_read(struct walk *walk, uint64_t runtime_addr, void *out, uint32_t size)
{
    if (!walk_copy(runtime_addr, out, size) && !walk->has_failed) {
        walk->has_failed = true;
        walk->failed_addr = runtime_addr;
    }
}

WALK_INLINE uint64_t walk_u64(struct walk *walk, uint64_t runtime_addr)
{
    uint64_t value = 0;
    walk_read(walk, runtime_addr, &value, sizeof value);
    return value;
}

WALK_INLINE uint32_t walk_u32(struct walk *walk, uint64_t runtime_addr)
{
    uint32_t value = 0;
    walk_read(walk, runtime_addr, &value, sizeof value);
    return value;
}

WALK_INLINE uint8_t walk_u8(struct walk *walk, uint64_t runtime_addr)
{
    uint8_t value = 0;
    walk_read(walk, runtime_addr, &value, sizeof value);
    return value;
}

/* Reads a struct of 1 to WALK_OBJECT_BYTES bytes, for walk_member. Reads take most of a walk's
 * time, and a long one costs little more than a short one. */
WALK_INLINE void walk_read_object(struct walk *walk, uint64_t runtime_addr, uint32_t size)
{
    walk_read(walk, runtime_addr, walk->object,
              (uint32_t)masked(size - 1, WALK_OBJECT_BYTES - 1) + 1);
}

/* Returns the word at an offset in that struct. The caller cuts it to the member's size. */
WALK_INLINE uint64_t walk_member(const struct walk *walk, uint32_t offset)
{
    uint64_t word;
    __builtin_memcpy(&word, walk->object + masked(offset, WALK_OBJECT_BYTES - 1), sizeof word);
    return word;
}

/* Says where one of a function's texts lies. `index` must be a constant. */
WALK_INLINE void walk_set_text(struct walk *walk, unsigned index, uint64_t runtime_addr,
                               uint64_t size)
{
    walk->text_addrs[index] = runtime_addr;
    walk->parts.sizes[index] = (uint32_t)(size < WALK_MAX_TEXT_BYTES ? size : WALK_MAX_TEXT_BYTES);
}

WALK_INLINE uint64_t walk_mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 29;
}

/* Returns the key of a site. Within one process, equal words must always mean the same frames. */
WALK_INLINE uint64_t walk_site_key(const struct walk *walk, uint64_t first, uint64_t second,
                                   uint64_t third)
{
    return walk_mix(walk_mix(walk_mix(walk_mix(walk->target.id, walk->pid), first), second),
                    third) |
           UINT64_C(1) << 63;
}
