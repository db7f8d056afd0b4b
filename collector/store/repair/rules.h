/* What sound rows look like. A check looks for the rows that break these rules, and a repair mends
 * them. Call these functions inside a transaction. */
#pragma once
#include "collector/store/sqlite/block.h"
#include "collector/store/sqlite/stack_tree.h"

/* A higher id is noise. Even times 256, an id leaves room for arithmetic. */
#define MAX_ID (INT64_C(1) << 38)
#define MAX_ID_SQL "(1 << 38)"
#define IS_ID " BETWEEN 1 AND " MAX_ID_SQL

/* A location needs frames from level 0 up to one that is not inlined, all of one binary. This lists
 * those that lack any, with the binary, address and is_return if a frame still tells them. */
#define UNSOUND_LOCATIONS                                                                       \
    "SELECT f.id >> 8, min(b.id), min(start + (place >> 1)), min(place & 1) FROM _frames f"     \
    " LEFT JOIN _functions n ON n.id = function_id LEFT JOIN _binaries b ON b.id = binary_id"   \
    " GROUP BY 1 HAVING NOT coalesce(count(*) = max(f.id) % 256 + 1 AND count(b.id) = count(*)" \
    " AND sum(NOT inlined) = 1 AND min(b.id) = max(b.id) AND min(f.id) >> 8" IS_ID ", 0)"

/* Lists the pages of the index of locations, each with its binary and is_return. */
#define LOCATION_PAGES \
    "SELECT first_key, entries, map / 32, map / 16 % 2 FROM _maps WHERE map % 16 = 0"

#define ALL_CHUNKS "SELECT series_id, base, span, unit, variance, entries, id FROM _chunks"
/* These two take the current row of ALL_CHUNKS. Only a sound chunk may be read. */
struct chunk rules_open_chunk(sqlite3_stmt *row);
bool rules_chunk_is_sound(struct db *db, sqlite3_stmt *row);

/* A walk over _stacks in order of id. It starts zeroed. */
struct stack_rules {
    struct map chains; /* Maps a sound row that has callers to the length of its chain plus one. */
    int64_t generation;
};

void stack_rules_deinit(struct stack_rules *walk);

enum stack_verdict {
    STACK_IS_SOUND,
    STACK_LACKS_BASE, /* It counts as sound from then on, with only its own callers. */
    STACK_IS_NOISE,
};

#define ALL_STACKS "SELECT id, link, leaf, callers, kind FROM _stacks"
/* Judges the current row of ALL_STACKS. */
enum stack_verdict rules_judge_stack(struct db *db, struct stack_rules *walk, sqlite3_stmt *row);
