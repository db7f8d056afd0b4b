/* Decides whether the frame pointer points to the frame record of the function that is being
 * unwound. A function that makes no record leaves the frame pointer of a function further out in
 * place, and following that would silently skip every caller in between. */
#pragma once
#include "collector/unwind/expression.h"
#include "collector/unwind/rule_cache.h"

enum record_owner {
    RECORD_IS_OWN,
    RECORD_IS_PROBABLY_OWN,
    /* The function is a leaf that has no frame now, and its return address is on top of the stack.
     */
    RECORD_IS_CALLERS,
    RECORD_IS_DOUBTFUL, /* It is too likely to belong to another function to be followed. */
};

/* The frame pointer must be known, and a code address must follow the word that it points to. */
enum record_owner record_check(struct rule_cache *cache, const struct frame_state *state,
                               bool is_return);
