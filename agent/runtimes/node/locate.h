/* Finds the name and the file of a JavaScript function, at the instant of the sample. */
#pragma once
#include "agent/runtimes/node/objects.h"

/* The start of a walk's state. Reads of the process take most of a walk's time, so this keeps what
 * has been read of the latest function, and what the next one is likely to share with it. */
struct node_function {
    uint64_t shared; /* Its SharedFunctionInfo. */
    uint64_t script, scope_flags, scope_tail_addr, check;
    uint64_t function_map, scope_map; /* Maps whose types have been checked. */
    uint64_t file_script;             /* The script that `file` names. */
    struct node_text file;
};

WALK_INLINE struct node_function *node_function(struct walk *walk)
{
    return (void *)walk->state;
}

/* Returns whether a SharedFunctionInfo is that of compiled JavaScript, which has a ScopeInfo. */
WALK_INLINE bool node_read_function(struct walk *walk, uint64_t shared_addr)
{
    const struct node_layout *at = node_layout(walk);
    struct node_function *function = node_function(walk);
    struct node_shared shared;
    node_read_shared(at, shared_addr, &shared);
    struct node_scope scope = node_read_scope(at, shared.scope);
    if (!scope.map ||
        (scope.map != function->scope_map && node_type(shared.scope) != at->scope_type))
        return false;
    function->scope_map = scope.map;
    function->shared = shared_addr;
    function->script = shared.script;
    function->scope_flags = scope.flags;
    function->scope_tail_addr = scope.tail_addr;
    function->check = node_function_check(&shared);
    return true;
}

WALK_INLINE void node_set_text(struct walk *walk, unsigned index, const struct node_text *text)
{
    walk_set_text(walk, index, text->runtime_addr, (uint64_t)text->length << text->is_wide);
    walk->parts.numbers[NODE_NUMBER_WIDE] |= text->is_wide << index;
}

WALK_INLINE bool node_is_cons(uint32_t type)
{
    return (type & (NODE_NO_TYPE | V8_STRING_FORM_MASK)) == V8_CONS_STRING;
}

/* V8 infers a name such as `Module._compile` as a list of cons strings, whose heads are by turns a
 * word and a dot. This takes one word and its dot off the list, or else all that is left, and then
 * sets *rest to 0. */
WALK_INLINE bool node_take_piece(struct walk *walk, unsigned index, uint64_t *rest)
{
    struct node_string string;
    struct node_text text;
    uint64_t word = *rest;
    uint32_t type = node_read_string(word, &string);
    *rest = 0;
    if (node_is_cons(type)) {
        word = string.first;
        *rest = string.second;
        if (node_is_cons(node_read_string(*rest, &string))) {
            uint64_t after = string.second;
            type = node_read_string(string.first, &string);
            if ((type & (V8_STRING_FORM_MASK | V8_ONE_BYTE_STRING)) == V8_ONE_BYTE_STRING &&
                string.length == 1 && (uint8_t)string.first == '.') {
                walk->parts.numbers[NODE_NUMBER_DOTS] |= 1U << index;
                *rest = after;
            }
        }
        type = node_read_string(word, &string);
    }
    if (!node_find_text(word, type, &string, &text))
        return false;
    node_set_text(walk, index, &text);
    return true;
}

/* Returns the string that names a function, or 0 if it has none. */
WALK_INLINE uint64_t node_name(const struct node_function *function)
{
    uint64_t flags = function->scope_flags, slot = function->scope_tail_addr;
    if (flags & V8_SCOPE_HAS_NAME) {
        uint64_t name = node_peek(slot);
        if (node_is_object(name) && (uint32_t)node_field(name, V8_STRING_LENGTH) > 0)
            return name;
        slot += 2 * sizeof(uint64_t);
    }
    uint64_t inferred = flags & V8_SCOPE_HAS_INFERRED_NAME ? node_peek(slot) : 0;
    return node_type(inferred) < V8_FIRST_NONSTRING_TYPE ? inferred : 0;
}

WALK_INLINE bool node_locate(struct walk *walk, const struct walk_frame *frame)
{
    const struct node_layout *at = node_layout(walk);
    walk->parts.numbers[NODE_NUMBER_KIND] = frame->variant;
    if (frame->variant == NODE_REGEXP)
        return true;
    struct node_function *function = node_function(walk);
    if (!frame->function_addr || (function->shared != frame->function_addr &&
                                  !node_read_function(walk, frame->function_addr)))
        return false;
    if (!function->script || function->script != function->file_script) {
        uint64_t script = node_script(at, function->script);
        if (!script)
            return false;
        function->file_script = function->script;
        function->file = (struct node_text){0}; /* Code from `eval` has none. */
        node_read_text(node_field(script, V8_SCRIPT_NAME), &function->file);
    }
    node_set_text(walk, NODE_FILE_TEXT, &function->file);

    uint64_t rest = node_name(function);
#ifdef __clang__
#pragma unroll
#endif
    for (unsigned i = 0; i < NODE_NAME_PIECES; i++)
        if (rest && !node_take_piece(walk, i, &rest))
            return false;
    walk->parts.numbers[NODE_NUMBER_IS_CUT] = rest != 0;
    return true;
}
