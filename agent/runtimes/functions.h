/* The functions that runtimes have described, by a hash of their contents. So all processes that
 * run the same code share one entry, and no entry goes stale when an address is reused.
 *
 * The cache has two generations. When the young one is full, the old one is dropped, and the young
 * one takes its place. A function that is looked up moves back to the young one. One thread at a
 * time. */
#pragma once
#include "shared/base/map.h"
#include "shared/base/memory.h"

/* These keys stand for no function. All others have their top bit set. */
enum {
    FUNCTION_UNKNOWN = 0,
    FUNCTION_TRUNCATED = 1,     /* The outer frames that a walk did not reach. */
    FUNCTION_OF_NEXT_FRAME = 2, /* A site's last call may only give the line of the next frame. */
};
#define FUNCTION_KEY_BIT (UINT64_C(1) << 63)

struct runtime_call {
    uint64_t function;
    uint32_t line;
};

/* A function owns its strings, which need not be valid UTF-8. */
struct runtime_function {
    char *name;   /* As the language names it. */
    char *symbol; /* The runtime's raw name, or NULL if that is the same. */
    char *file;   /* May be NULL. */
    /* In the order of the positions. Each line, or 0, holds up to the position of the next entry.
     */
    ARRAY(struct line_run { uint32_t position, line; })
    lines;
    bool positions_are_lines; /* It needs no table. */
    bool is_hidden;           /* The runtime's own backtraces leave it out. */
    bool is_stub; /* It is code that the runtime generated for itself, and has no language. */
    /* A site, which is a place in generated code, is cached like a function, but has only these:
     * the calls that the place stands for, leaf first. */
    ARRAY(struct runtime_call) calls;
};

void runtime_function_deinit(struct runtime_function *function);
/* Says that the code from this position on is at this line. Positions must not go down. */
void runtime_function_add_line(struct runtime_function *function, uint32_t position, uint32_t line);
uint32_t runtime_function_line(const struct runtime_function *function, uint32_t position);

/* All zeroes is an empty cache. */
struct functions {
    uint32_t generation; /* Counts how often functions have been dropped. */

    /* Private. */
    struct map young, old;
    size_t young_bytes;
    uint64_t aged_ns;
};

void functions_deinit(struct functions *functions);
/* Takes what the function owns. Drops it if the key is known, or if the cache is far over budget.
 */
void functions_add(struct functions *functions, uint64_t key, struct runtime_function *function);
/* Returns NULL if the key is unknown. The result is valid until the next call of functions_age. */
const struct runtime_function *functions_find(struct functions *functions, uint64_t key);
/* Starts a new generation if the young one is full, and returns whether it did. */
bool functions_age(struct functions *functions, uint64_t now_ns);
