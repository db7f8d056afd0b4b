#include "agent/runtimes/code_index.h"

#include <ctype.h>

#include "shared/base/map.h"

#define MAX_RECENT 1024
#define DELETED UINT64_MAX /* The name_offset of a function that was replaced. */

/* V8 ends a function's name with " URL:LINE:COLUMN". A data URL is the module's whole source, which
 * must not leave the host, so only its scheme stays. */
static void remove_data_url(char *text)
{
    for (char *body = text; (body = strcasestr(body, " data:"));) {
        body += strlen(" data:");
        if (!isalpha((uint8_t)*body)) /* A media type follows. */
            continue;
        char *place = body + strlen(body);
        for (int numbers = 0; numbers < 2; numbers++) {
            char *digits = place;
            while (isdigit((uint8_t)digits[-1]))
                digits--;
            if (digits < place && digits[-1] == ':')
                place = digits - 1;
        }
        memmove(body, place, strlen(place) + 1);
        return;
    }
}

struct code_name *code_name_create(const char *text, size_t length)
{
    struct code_name *name = memory_zeroed(1, sizeof *name + length + 1);
    memcpy(name->text, text, length);
    remove_data_url(name->text);
    name->hash = map_key_of_bytes(name->text, strlen(name->text)).low;
    return name;
}

void code_name_add_details(struct code_name *name, struct code_details *details)
{
    if (details->eh_frame.size > 0)
        name->hash ^= map_key_of_bytes(details->eh_frame.data, details->eh_frame.size).high;
    if (details->lines.items || details->files.data || details->eh_frame.data)
        name->details = memory_copy(details, sizeof *details);
}

size_t code_name_bytes(const struct code_name *name)
{
    const struct code_details *details = name->details;
    size_t bytes = sizeof *name + strlen(name->text);
    if (details)
        bytes += sizeof *details + details->lines.capacity * sizeof *details->lines.items +
                 details->files.capacity + details->eh_frame.capacity;
    return bytes;
}

static void code_name_destroy(struct code_name *name)
{
    if (name && name->details) {
        ARRAY_FREE(name->details->lines);
        buffer_deinit(&name->details->files);
        buffer_deinit(&name->details->eh_frame);
        free(name->details);
    }
    free(name);
}

void code_index_free_names(struct code_index *index)
{
    ARRAY_EACH (function, index->merged.list)
        code_name_destroy(TAKE(function->name));
    ARRAY_EACH (function, index->recent.list)
        code_name_destroy(TAKE(function->name));
}

void code_index_deinit(struct code_index *index)
{
    code_index_free_names(index);
    ARRAY_FREE(index->merged.list);
    ARRAY_FREE(index->recent.list);
}

static struct code_function *find_in(const struct code_functions *functions, uint64_t runtime_addr)
{
    size_t count = ARRAY_COUNT_THROUGH(functions->list, runtime_addr);
    struct code_function *last = count ? &functions->list.items[count - 1] : NULL;
    return last && last->end > runtime_addr && last->name_offset != DELETED ? last : NULL;
}

/* Marks the functions in the main list that a new function overlaps as deleted. Merely hiding them
 * behind the new function would let them reappear when that function is replaced in turn. */
static void delete_overlapped(struct code_functions *merged, const struct code_function *added)
{
    for (size_t i = ARRAY_COUNT_THROUGH(merged->list, added->end - 1); i-- > 0;) {
        struct code_function *function = &merged->list.items[i];
        if (function->end <= added->start)
            break;
        code_name_destroy(TAKE(function->name));
        function->name_offset = DELETED;
    }
}

static void merge_recent(struct code_index *index)
{
    struct code_functions merged = {0};
    const struct code_function *recent = index->recent.list.items;
    size_t next = 0, count = index->recent.list.count;
    ARRAY_RESERVE(merged.list, code_index_count(index));
    ARRAY_EACH (function, index->merged.list) {
        while (next < count && recent[next].start < function->start)
            ARRAY_PUSH(merged.list, recent[next++]);
        if (function->name_offset != DELETED)
            ARRAY_PUSH(merged.list, *function);
    }
    while (next < count)
        ARRAY_PUSH(merged.list, recent[next++]);
    ARRAY_FREE(index->merged.list);
    index->merged = merged;
    index->recent.list.count = 0;
}

void code_index_add(struct code_index *index, const struct code_function *function,
                    size_t max_count)
{
    if (code_index_count(index) >= max_count)
        code_index_deinit(index);
    if (function->end <= function->start) {
        code_name_destroy(function->name);
        return;
    }
    if (index->recent.list.count == MAX_RECENT)
        merge_recent(index);
    if (index->merged.list.items)
        delete_overlapped(&index->merged, function);

    struct code_functions *recent = &index->recent;
    ARRAY_RESERVE(recent->list, recent->list.count + 1);
    struct code_function *items = recent->list.items;
    size_t end = ARRAY_COUNT_THROUGH(recent->list, function->end - 1), first = end;
    while (first > 0 && items[first - 1].end > function->start)
        code_name_destroy(items[--first].name);
    memmove(items + first + 1, items + end, (recent->list.count - end) * sizeof *items);
    items[first] = *function;
    recent->list.count += first + 1 - end;
}

struct code_function *code_index_find(const struct code_index *index, uint64_t runtime_addr)
{
    struct code_function *function = find_in(&index->recent, runtime_addr);
    return function ? function : find_in(&index->merged, runtime_addr);
}

size_t code_index_count(const struct code_index *index)
{
    return index->merged.list.count + index->recent.list.count;
}
