#include "agent/runtimes/functions.h"

#include "shared/base/clock.h"

#define GENERATION_BYTES (3 * MIB / 2)
/* The stack of a long wait is looked up once a second, and must not lose its names in between. */
#define MIN_GENERATION_NS ((uint64_t)(3 * NS_PER_S))
#define ALLOCATION_OVERHEAD_BYTES 16

#define SHRINK(array)                                                                            \
    ((array).count > 0                                                                           \
         ? (void)((array).items = memory_resize((array).items, (array).capacity = (array).count, \
                                                sizeof *(array).items))                          \
         : (void)0)

void runtime_function_deinit(struct runtime_function *function)
{
    free(function->name);
    free(function->symbol);
    free(function->file);
    ARRAY_FREE(function->lines);
    ARRAY_FREE(function->calls);
    *function = (struct runtime_function){0};
}

void runtime_function_add_line(struct runtime_function *function, uint32_t position, uint32_t line)
{
    if (function->lines.count == 0 || function->lines.items[function->lines.count - 1].line != line)
        ARRAY_PUSH(function->lines, (struct line_run){position, line});
}

uint32_t runtime_function_line(const struct runtime_function *function, uint32_t position)
{
    if (function->positions_are_lines)
        return position;
    size_t low = 0, high = function->lines.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (function->lines.items[middle].position <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 ? function->lines.items[low - 1].line : 0;
}

static size_t text_bytes(const char *text)
{
    return text ? strlen(text) + ALLOCATION_OVERHEAD_BYTES : 0;
}

static void add_to_young(struct functions *functions, uint64_t key,
                         struct runtime_function *function)
{
    map_put_pointer(&functions->young, MAP_KEY(0, key), function);
    functions->young_bytes += sizeof *function + 2 * sizeof(struct map_entry) +
                              text_bytes(function->name) + text_bytes(function->symbol) +
                              text_bytes(function->file) + ALLOCATION_OVERHEAD_BYTES +
                              function->lines.capacity * sizeof(struct line_run) +
                              function->calls.capacity * sizeof(struct runtime_call);
}

static void drop_generation(struct map *generation)
{
    MAP_EACH (entry, generation) {
        runtime_function_deinit(map_pointer(entry->value));
        free(map_pointer(entry->value));
    }
    map_deinit(generation);
}

void functions_deinit(struct functions *functions)
{
    drop_generation(&functions->young);
    drop_generation(&functions->old);
}

const struct runtime_function *functions_find(struct functions *functions, uint64_t key)
{
    struct runtime_function *function = map_get_pointer(&functions->young, MAP_KEY(0, key));
    if (function)
        return function;
    function = map_get_pointer(&functions->old, MAP_KEY(0, key));
    if (function) {
        map_remove(&functions->old, MAP_KEY(0, key));
        add_to_young(functions, key, function);
    }
    return function;
}

void functions_add(struct functions *functions, uint64_t key, struct runtime_function *function)
{
    if (functions_find(functions, key) || functions->young_bytes > 2 * GENERATION_BYTES) {
        runtime_function_deinit(function);
        return;
    }
    SHRINK(function->lines);
    SHRINK(function->calls);
    add_to_young(functions, key, memory_copy(function, sizeof *function));
    *function = (struct runtime_function){0};
}

bool functions_age(struct functions *functions, uint64_t now_ns)
{
    if (functions->young_bytes < GENERATION_BYTES ||
        now_ns - functions->aged_ns < MIN_GENERATION_NS)
        return false;
    drop_generation(&functions->old);
    functions->old = functions->young;
    functions->young = (struct map){0};
    functions->young_bytes = 0;
    functions->aged_ns = now_ns;
    functions->generation++;
    return true;
}
