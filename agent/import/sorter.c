#include "agent/import/sorter.h"

/* What an entry counts for in the budget. Do not change it: it can decide the order of records, on
 * which the ids of batches depend. */
#define ENTRY_BYTES 24

void sorter_deinit(struct sorter *sorter)
{
    buffer_deinit(&sorter->bytes);
    ARRAY_FREE(sorter->entries);
}

static int compare_times(const void *left, const void *right)
{
    const struct sorter_entry *a = left, *b = right;
    return COMPARE(a->time_ns, b->time_ns) ?: COMPARE(a->offset, b->offset);
}

/* Removes the entries up to this one in time order, and compacts the bytes of the others. */
static void remove_through(struct sorter *sorter, const struct sorter_entry *last)
{
    size_t kept = 0;
    sorter->bytes.size = 0;
    ARRAY_EACH (entry, sorter->entries) {
        if (compare_times(entry, last) <= 0)
            continue;
        memmove(sorter->bytes.data + sorter->bytes.size, sorter->bytes.data + entry->offset,
                entry->size);
        entry->offset = (uint32_t)sorter->bytes.size;
        sorter->bytes.size += entry->size;
        sorter->entries.items[kept++] = *entry;
    }
    sorter->entries.count = kept;
}

/* Emits records in time order, until the next is after through_ns or only kept_bytes are left. */
static void emit_oldest(struct sorter *sorter, uint64_t through_ns, size_t kept_bytes)
{
    /* The entries stay in the order of their bytes, and only those that are due are sorted. */
    AUTO_FREE ARRAY(struct sorter_entry) due = {0};
    ARRAY_RESERVE(due, sorter->entries.count);
    ARRAY_EACH (entry, sorter->entries)
        if (entry->time_ns <= through_ns)
            ARRAY_PUSH(due, *entry);
    ARRAY_SORT(due, compare_times);
    const struct sorter_entry *last = NULL;
    size_t left_bytes = sorter->bytes.size;
    ARRAY_EACH (entry, due) {
        if (left_bytes <= kept_bytes)
            break;
        struct cursor bytes = cursor_over(sorter->bytes.data + entry->offset, entry->size);
        sorter->emit(sorter->context,
                     &(struct sorted_record){entry->time_ns, entry->event, bytes, entry->origin});
        left_bytes -= entry->size;
        last = entry;
    }
    if (last)
        remove_through(sorter, last);
}

/* Appends a sample with its stack copy cut to the used part. A stack copy consists of its reserved
 * size, that many bytes, and then the number of bytes that are used. */
static void append_trimmed(struct buffer *out, struct cursor record, struct cursor stack)
{
    size_t start = out->size;
    uint64_t used = stack.left;
    buffer_append(out, record.at, (size_t)(stack.at - record.at) - sizeof used);
    buffer_append(out, &used, sizeof used);
    if (used > 0) {
        buffer_append(out, stack.at, stack.left);
        buffer_append(out, &used, sizeof used);
    }
    uint16_t size = (uint16_t)(out->size - start);
    memcpy(out->data + start + offsetof(struct perf_event_header, size), &size, sizeof size);
}

void sorter_add(struct sorter *sorter, uint32_t event, struct cursor bytes,
                const struct record *parsed)
{
    size_t offset = sorter->bytes.size;
    if (parsed->type == PERF_RECORD_SAMPLE && parsed->sample.stack.at)
        append_trimmed(&sorter->bytes, bytes, parsed->sample.stack);
    else
        buffer_append(&sorter->bytes, bytes.at, bytes.left);
    struct sorter_entry entry = {.time_ns = parsed->time_ns, .event = event};
    if (parsed->type == PERF_RECORD_SAMPLE)
        entry.origin = parsed->sample.origin;
    entry.offset = (uint32_t)offset;
    entry.size = (uint32_t)(sorter->bytes.size - offset);
    ARRAY_PUSH(sorter->entries, entry);
    sorter->latest_ns = MAX(sorter->latest_ns, parsed->time_ns);
    if (sorter->bytes.size + sorter->entries.count * ENTRY_BYTES > sorter->max_bytes)
        emit_oldest(sorter, UINT64_MAX, sorter->bytes.size / 2);
}

void sorter_end_round(struct sorter *sorter)
{
    emit_oldest(sorter, sorter->previous_round_ns, 0);
    sorter->previous_round_ns = sorter->latest_ns;
}

void sorter_finish(struct sorter *sorter)
{
    emit_oldest(sorter, UINT64_MAX, 0);
}
