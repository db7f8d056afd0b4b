/* Turns stacks of locations into stacks of functions, under the names that the summary counts them
 * by (see summary.h). Only the writer thread uses it, inside transactions. */
#pragma once
#include "collector/store/tables/frame_table.h"

enum name_version {
    NAMES_RECOUNTED,  /* For the stacks that the running recount has passed, or all if none runs. */
    NAMES_TO_RECOUNT, /* For the others. */
    NAME_VERSION_COUNT,
};

/* Set `table`, and zero the rest. A function's *number* is its index in `functions`. */
struct stack_names {
    struct function_table *table;
    uint64_t table_resets;
    int64_t round; /* _store.rename_round, or -1 if _old_names is empty. */

    ARRAY(struct counted_function {
        int64_t name_id;
        uint64_t hash; /* Of its name, as the column `folded` spells it. */
    })
    functions;
    /* These map a name id, and the id of any row of _functions, to the number plus one. */
    struct map numbers, numbers_by_row;
    /* Maps a location and a version to a range of `location_frames`, outermost first. */
    struct map locations;
    ARRAY(uint32_t) location_frames;
    id_list name_ids;

    /* The last stack that was named in each version. Stacks in a walk share their outer parts. */
    struct named_stack {
        ARRAY(uint32_t) frames; /* Function numbers, outermost first. */
        ARRAY(struct named_level {
            uint64_t hash; /* Of all frames up to this location's. */
            size_t frame_count;
        })
        levels;
    } stacks[NAME_VERSION_COUNT];
};

/* Frees what is cached. Call it also when a recount starts or ends, and after a rollback. */
void stack_names_reset(struct stack_names *names);
/* Call it in each transaction before naming stacks. Function numbers may change here. */
void stack_names_prepare(struct stack_names *names);

/* Reads a range of locations that have never been counted, which is faster than reading each when a
 * stack needs it. */
void stack_names_read_new(struct stack_names *names, int64_t first_id, int64_t last_id);

/* Call it for every stack of a walk, before stack_names_get. */
void stack_names_advance(struct stack_names *names, const struct walked_stack *stack);
/* Names the stack. The result is valid until the next call for that version. */
const struct named_stack *stack_names_get(struct stack_names *names,
                                          const struct walked_stack *stack,
                                          enum name_version version);

static inline uint64_t named_stack_hash(const struct named_stack *stack)
{
    return stack->levels.items[stack->levels.count - 1].hash;
}
