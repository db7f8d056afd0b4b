/* Reads the stacks in _stacks. Call these functions inside a transaction.
 *
 * Most of a new stack's outer callers are those of an earlier stack. A row therefore holds only the
 * leaf and the callers that no earlier row had, and links to a *base* for the rest:
 *
 *     id  link                   leaf  callers    stands for, leaf first
 *     1   NULL                   40    ,30,20,10  40 30 20 10
 *     2   6 characters of row 1  60    ,50        60 50 20 10
 *     3   3 characters of row 2  70               70 50 20 10
 *
 * `link` is characters * STACK_GENERATION + (id - base's id). The stack continues with that many
 * characters from the end of its base's `callers`, and then with all that the base continues with.
 * Characters are counted, and not ids, because SQL can cut a text but not a list.
 *
 * Two limits keep reading cheap. A chain has at most STACK_MAX_LINKS links, so the views follow it
 * with plain joins, which is several times faster than a recursive query. And a chain stays within
 * one *generation* of STACK_GENERATION ids, so a generation can be read or cleaned up by itself. */
#pragma once
#include "collector/model/sample.h"
#include "collector/store/sqlite/db.h"

/* The view _stack_locations depends on both numbers. */
#define STACK_GENERATION (INT64_C(1) << 18)
#define STACK_MAX_LINKS 12

/* These convert to and from the `kind` column. */
#define STACK_KIND(method, ending) ((ending)*16 + (method))
#define STACK_KIND_METHOD(kind) ((enum wire_method)((kind) % 8))
#define STACK_KIND_ENDING(kind) ((enum stack_ending)((kind) / 16))
/* This bit of the column says that a frame of the stack has a language, or may get one when it is
 * named. It is only for the view `stacks`, so the kinds that this module returns lack it. */
#define STACK_MAY_HAVE_LANGUAGE 8u

typedef ARRAY(uint64_t) id_list;

static inline void id_list_reverse(id_list *ids)
{
    for (size_t i = 0; i < ids->count / 2; i++) {
        uint64_t id = ids->items[i];
        ids->items[i] = ids->items[ids->count - 1 - i];
        ids->items[ids->count - 1 - i] = id;
    }
}

struct walked_stack {
    uint64_t id;
    size_t index;              /* Its position in the ids that were asked for. */
    const uint64_t *locations; /* Outermost first. */
    size_t depth;
    size_t shared; /* This many of its outer locations are also those of the previous stack. */
    unsigned kind;
};

typedef void stack_visitor(void *context, const struct walked_stack *stack);

/* Visits the stacks with these ids, which must be sorted and distinct. Stacks with common callers
 * are visited one after the other. A missing stack is recorded in the db as damage. The visitor
 * must not change _stacks. */
void stack_tree_walk(struct db *db, const id_list *ids, stack_visitor *visit, void *context);

struct stack_walk {
    struct db *db;
    const id_list *ids;
    stack_visitor *visit;
    void *context;
    /* Unless it is NULL, this gets many of the ids shortly before their visit. They come in no
     * order, so it can prefetch what the visitor keeps for each. */
    void (*announce)(void *context, uint64_t id);
    size_t visited;
};

/* Does the same as stack_tree_walk. Zero `visited` first. */
void stack_tree_run(struct stack_walk *walk);

/* Reads one stack's location ids, leaf first, and its kind. Returns false if it does not exist. */
bool stack_tree_read(struct db *db, int64_t id, id_list *locations, unsigned *kind);
