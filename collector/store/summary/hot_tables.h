/* Applies changes in the sums of stacks to the tables behind the hot_ views. Only the writer thread
 * uses it, inside transactions.
 *
 * _hot_functions has a row for every function. There are far more named stacks, so their sums are
 * in a packed map, by a hash of the names, and only the heaviest are also in _hot_stacks. No named
 * stack outside that table is heavier than the event's *floor*, and none inside is lighter. A named
 * stack joins the table when a change lifts it above the floor, and the floor rises when the table
 * is full. */
#pragma once
#include "collector/store/summary/stack_names.h"

enum {
    /* If deletions leave fewer rows than this in _hot_stacks, a recount refills it. */
    HOT_STACKS_LEAST = 50,
};

/* The changes to one event. Set the first two fields, and zero the rest. */
struct hot_changes {
    struct stack_names *names;
    int64_t event_id;

    ARRAY(struct named_change {
        struct packed_entry sums; /* Its key is the hash of the names. */
        /* A stack that has these names in this version. */
        uint64_t stack_id : 63, version : 1;
    })
    stacks;
    /* Indexed by function number. */
    ARRAY(struct function_change {
        int64_t self_weight, total_weight, self_count, total_count;
        size_t last_stack; /* Keeps a recursive function from counting twice in a stack. */
    })
    functions;
};

/* Adds the count and weight, which may be negative, to a stack and to its functions. With both 0,
 * it only offers the stack for _hot_stacks. */
void hot_changes_add(struct hot_changes *changes, const struct named_stack *stack,
                     enum name_version version, struct packed_entry change);
/* Writes the changes, and frees them. The stacks must still exist. */
void hot_changes_write(struct hot_changes *changes);
