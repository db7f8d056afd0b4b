#include "collector/store/repair/rules.h"

#include "collector/profile/profile.h"

static bool skip(const char **text, const char *expected)
{
    bool is_there = strncmp(*text, expected, strlen(expected)) == 0;
    *text += is_there ? strlen(expected) : 0;
    return is_there;
}

/* JSON has no leading zeroes. */
static bool skip_number(const char **text)
{
    size_t digits = strspn(*text, "0123456789");
    bool is_number = digits == 1 || (digits > 1 && digits < 20 && **text != '0');
    *text += digits;
    return is_number;
}

static bool is_entry_list(const char *text, bool has_weights)
{
    if (!skip(&text, has_weights ? "{\"" : "["))
        return false;
    do {
        if (!skip_number(&text) || (has_weights && !(skip(&text, "\":") && skip_number(&text))))
            return false;
    } while (skip(&text, has_weights ? ",\"" : ","));
    return strcmp(text, has_weights ? "}" : "]") == 0;
}

struct chunk rules_open_chunk(sqlite3_stmt *row)
{
    struct chunk chunk = {.series_id = db_uint(row, 0),
                          .base = db_uint(row, 1),
                          .span = db_uint(row, 2),
                          .unit = db_uint(row, 3),
                          .variance_per_weight = sqlite3_column_double(row, 4),
                          .text = (const char *)sqlite3_column_text(row, 5)};
    chunk.end = chunk.text; /* This is slower, but does not read ahead. */
    return chunk;
}

bool rules_chunk_is_sound(struct db *db, sqlite3_stmt *row)
{
    struct chunk chunk = rules_open_chunk(row);
    if (chunk.series_id - 1 >= MAX_ID || chunk.base - 1 >= MAX_ID || chunk.span - 1 >= MAX_ID ||
        !(chunk.variance_per_weight >= 0))
        return false;
    if (!chunk.text)
        return db_int(row, 3) > 0 && chunk.span <= MAX_CHUNK_ROWS;
    if (!is_entry_list(chunk.text, chunk.unit == 0))
        return false;
    while (chunk_next(db, &chunk))
        if (chunk.stack_id > MAX_ID || (chunk.count | chunk.weight) > INT64_MAX)
            return false;
    return true;
}

static bool is_caller_list(const char *text)
{
    for (uint64_t id; *text;)
        if (*text != ',' || text[1] == '0' || !id_text_next(&text, &id) || id > MAX_ID)
            return false;
    return true;
}

void stack_rules_deinit(struct stack_rules *walk)
{
    map_deinit(&walk->chains);
}

/* Returns the length of a linked row's chain, or 0 if its base is not there. */
static int64_t chain_length(struct db *db, const struct stack_rules *walk, int64_t id, int64_t link)
{
    int64_t base_id = id - link % STACK_GENERATION;
    int64_t length = (int64_t)map_get(&walk->chains, MAP_KEY(0, base_id));
    bool fits = link >= STACK_GENERATION && length > 0 && length <= STACK_MAX_LINKS &&
                DB_RUN(db,
                       "SELECT ?1 <= length(callers) AND substr(callers, -?1, 1) = ','"
                       " FROM _stacks WHERE id = ?2",
                       DB_INT(link / STACK_GENERATION), DB_INT(base_id));
    return fits ? length : 0;
}

enum stack_verdict rules_judge_stack(struct db *db, struct stack_rules *walk, sqlite3_stmt *row)
{
    int64_t id = db_int(row, 0);
    uint64_t kind = db_uint(row, 4);
    bool has_leaf = sqlite3_column_type(row, 2) != SQLITE_NULL;
    if (id < 1 || id > MAX_ID || (has_leaf && db_uint(row, 2) - 1 >= MAX_ID) ||
        !is_caller_list(db_text(row, 3)) || kind >= STACK_KIND(0, (uint64_t)ENDING_COUNT) ||
        STACK_KIND_METHOD(kind) >= COUNT_OF(profile_method_names))
        return STACK_IS_NOISE;
    if (id / STACK_GENERATION != walk->generation)
        map_clear(&walk->chains);
    walk->generation = id / STACK_GENERATION;
    bool has_link = sqlite3_column_type(row, 1) != SQLITE_NULL;
    int64_t length = has_link ? chain_length(db, walk, id, db_int(row, 1)) : 0;
    if (*db_text(row, 3))
        map_put(&walk->chains, MAP_KEY(0, id), (uint64_t)length + 1);
    return has_link && length == 0 ? STACK_LACKS_BASE : STACK_IS_SOUND;
}
