/* The records that a walk produces. */
#pragma once
#include "agent/runtimes/walk.h"

enum walk_record_type {
    WALK_RECORD_STACK,
    WALK_RECORD_FUNCTION,
};

/* `frame_count` units of the size of a walk_frame follow, leaf first. */
struct walk_record {
    uint32_t type;
    uint32_t tid; /* In the agent's PID namespace. */
    uint64_t start_ns, end_ns;
    uint64_t target_id;
    uint32_t frame_count;
    uint32_t reached_root;
};

/* The texts follow, one after the other. It comes before the first walk that refers to its key. */
struct function_record {
    uint32_t type;
    uint32_t copied_bytes[WALK_TEXTS];
    uint64_t key;
    struct function_parts parts;
};
