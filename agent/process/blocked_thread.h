/* Looks at a waiting thread from outside, without stopping it. Safe from any thread. */
#pragma once
#include "agent/model/system.h"
#include "shared/base/buffer.h"

/* Answers system.read_wait. The snapshot's stack is in room. */
void blocked_thread_read(uint32_t pid, uint32_t tid, size_t stack_bytes, struct buffer *room,
                         struct wait_snapshot *out);
