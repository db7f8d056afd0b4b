#pragma once
#include "agent/runtimes/walk_read.h"

WALK_INLINE enum walk_step java_step(struct walk *walk)
{
    (void)walk;
    return WALK_FAILED;
}

WALK_INLINE bool java_locate(struct walk *walk, const struct walk_frame *frame)
{
    (void)walk, (void)frame;
    return false;
}
