/* Reads the objects on V8's heap, for the walk and for the agent's naming of sites. */
#pragma once
#include "agent/runtimes/node/layout.h"
#include "agent/runtimes/walk_read.h"

enum {
    NODE_NO_TYPE = 0x10000,
    NODE_CHECKED_CODE_WORDS = 4,
};

WALK_INLINE const struct node_layout *node_layout(const struct walk *walk)
{
    return (const void *)walk->target.layout;
}

WALK_INLINE bool node_is_object(uint64_t word)
{
    return (word & UINT64_C(0xffff800000000007)) == 1;
}

/* Returns 0 if the word cannot be read, and does not fail the walk. */
WALK_INLINE uint64_t node_peek(uint64_t runtime_addr)
{
    uint64_t word = 0;
    walk_copy(runtime_addr, &word, sizeof word);
    return word;
}

WALK_INLINE uint64_t node_field(uint64_t object, uint64_t offset)
{
    return node_peek(object - 1 + offset);
}

WALK_INLINE uint32_t node_map_type(uint64_t map)
{
    uint16_t type = 0;
    return walk_copy(map - 1 + V8_MAP_TYPE, &type, sizeof type) ? type : NODE_NO_TYPE;
}

/* Returns the type of what a word points to, or NODE_NO_TYPE. When the garbage collector moves an
 * object, it replaces the map with the new address. The old copy's other fields stay as they are
 * until all pointers have been updated. */
WALK_INLINE uint32_t node_type(uint64_t object)
{
    if (!node_is_object(object))
        return NODE_NO_TYPE;
    uint64_t map = node_field(object, 0);
    return node_map_type(map & 1 ? map : node_peek(map));
}

struct node_string {
    uint64_t map;
    uint32_t hash, length;
    uint64_t first, second; /* What these hold depends on the form. */
};

/* Returns the type, or NODE_NO_TYPE unless it is a string's. A string that is being moved may get
 * another form, and then its old copy does not fit the new type. */
WALK_INLINE uint32_t node_read_string(uint64_t object, struct node_string *out)
{
    walk_copy(object - 1, out, sizeof *out);
    uint64_t map = out->map;
    if (!(map & 1))
        map = node_peek(map + V8_STRING_CONTENT) == out->first ? node_peek(map) : 0;
    uint32_t type = node_map_type(map);
    return node_is_object(object) && type < V8_FIRST_NONSTRING_TYPE ? type : NODE_NO_TYPE;
}

/* The characters of a string. */
struct node_text {
    uint64_t runtime_addr;
    uint32_t length, is_wide;
};

/* Finds the characters of a string that has been read, if they lie in one piece. */
WALK_INLINE bool node_find_text(uint64_t object, uint32_t type, struct node_string *string,
                                struct node_text *out)
{
    uint64_t skipped = 0, length = string->length;
    if (type != NODE_NO_TYPE && type & 1) { /* A cons, sliced or thin string refers to another. */
        if ((type & V8_STRING_FORM_MASK) == V8_SLICED_STRING)
            skipped = string->second >> V8_SMI_SHIFT;
        object = string->first;
        type = node_read_string(object, string);
    }
    if (type == NODE_NO_TYPE || type & (1 | V8_UNCACHED_STRING) ||
        skipped + length > string->length)
        return false;
    out->is_wide = !(type & V8_ONE_BYTE_STRING);
    out->length = (uint32_t)length;
    out->runtime_addr =
        (type & V8_EXTERNAL_STRING ? string->second : object - 1 + V8_STRING_CONTENT) +
        (skipped << out->is_wide);
    return true;
}

WALK_INLINE bool node_read_text(uint64_t object, struct node_text *out)
{
    struct node_string string;
    return node_find_text(object, node_read_string(object, &string), &string, out);
}

WALK_INLINE void node_read_shared(const struct node_layout *at, uint64_t shared,
                                  struct node_shared *out)
{
    walk_copy(shared - 1 + at->shared_scope, out, sizeof *out);
}

/* Returns the Script that a SharedFunctionInfo's member leads to, or 0. */
WALK_INLINE uint64_t node_script(const struct node_layout *at, uint64_t script)
{
    uint32_t type = node_type(script);
    if (type == at->debug_info_type) {
        script = node_field(script, V8_DEBUG_INFO_SCRIPT);
        type = node_type(script);
    }
    return type == at->script_type ? script : 0;
}

struct node_scope {
    uint64_t map, flags;
    uint64_t tail_addr; /* Of the slot that follows the variables. */
};

WALK_INLINE struct node_scope node_read_scope(const struct node_layout *at, uint64_t scope)
{
    struct {
        uint64_t map, flags, parameter_count, variable_count;
    } head;
    walk_copy(scope - 1, &head, sizeof head);
    uint64_t count = head.variable_count >> V8_SMI_SHIFT;
    uint64_t name_count = count <= V8_SCOPE_MAX_LISTED_NAMES ? count : 1;
    return (struct node_scope){
        head.map, head.flags >> (at->release.scope_flags_shift & V8_SMI_SHIFT),
        scope - 1 + (1 + at->scope_first_variable + name_count + count) * sizeof(uint64_t)};
}

/* Returns a hash that changes if a function is moved or freed. */
WALK_INLINE uint64_t node_function_check(const struct node_shared *shared)
{
    return walk_mix(walk_mix(shared->scope, shared->number_in_script), shared->script);
}

/* Extends that to a hash that also changes if the site's code is replaced. The code before a return
 * address holds the call's relative target and the frame's slots. */
WALK_INLINE uint64_t node_site_check(uint64_t hash, const struct walk_frame *site)
{
    uint64_t words[NODE_CHECKED_CODE_WORDS];
    if (site->variant < NODE_SITE_CODE)
        return hash;
    walk_copy(site->owner_addr - sizeof words, words, sizeof words);
    for (unsigned i = 0; i < NODE_CHECKED_CODE_WORDS; i++)
        hash = walk_mix(hash, words[i]);
    return hash;
}
