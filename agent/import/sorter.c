#include "agent/import/sorter.h"

/* What an entry counts for in the budget. Do not change it: it can decide the order of records, on
 * which the ids of batches depend. */
#define ENTRY_BYTES 24

void sorter_deinit(struct sorter *sorter)
{
    buffer_deinit(&sorter->bytes);
    ARRAY_FREE(sorter->entries);
}

static int compare_offsets(const void *left, const void *right)
{
    const struct sorter_entry *a = left, *b = right;
    return COMPARE(a->offset, b->offset);
}

static int compare_times(const void *left, const void *right)
{
    const struct sorter_entry *a = left, *b = right;
    return COMPARE(a->time_ns, b->time_ns) ?: compare_offsets(a, b);
}

/* Emits records in time order, until the next is after through_ns or only kept_bytes are left. */
static void emit_oldest(struct sorter *sorter, uint64_t through_ns, size_t kept_bytes)
{
    ARRAY_SORT(sorter->entries, compare_times);
    size_t count = 0, left_bytes = sorter->bytes.size;
    ARRAY_EACH (entry, sorter->entries) {
        if (entry->time_ns > through_ns || left_bytes <= kept_bytes)
            break;
        struct cursor bytes = cursor_over(sorter->bytes.data + entry->offset, entry->size);
        sorter->emit(sorter->context,
                     &(struct sorted_record){entry->time_ns, entry->event, bytes, entry->origin});
        left_bytes -= entry->size;
        count++;
    }
    if (count == 0)
        return;

    /* Remove the emitted entries, and compact the bytes of the remaining ones. */
    sorter->entries.count -= count;
    memmove(sorter->entries.items, sorter->entries.items + count,
            sorter->entries.count * sizeof *sorter->entries.items);
    ARRAY_SORT(sorter->entries, compare_offsets);
    sorter->bytes.size = 0;
    ARRAY_EACH (entry, sorter->entries) {
        memmove(sorter->bytes.data + sorter->bytes.size, sorter->bytes.data + entry->offset,
                entry->size);
        entry->offset = (uint32_t)sorter->bytes.size;
        sorter->bytes.size += entry->size;
    }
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
