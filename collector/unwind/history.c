#include "collector/unwind/history.h"

struct history {
    size_t max_bytes, thread_bytes, binary_bytes;
    uint64_t batch_number;
    struct map threads;     /* key -> struct thread_history */
    struct map binary_keys; /* binary_ref_key -> the binary's number plus one */
    /* A binary's number is its index here. The history owns the strings. */
    ARRAY(struct binary_ref) binaries;

    /* The fields below translate between the history and the current batch. */
    struct sample_batch *batch;
    ARRAY(uint32_t) number_of_binary; /* the batch's index of a binary -> its number plus one */
    struct map batch_binaries;        /* a binary's number -> the batch's index plus one */
    struct map batch_locations;       /* a location of the history -> the batch's index plus one */
};

struct history *history_create(size_t max_bytes)
{
    struct history *history = NEW(struct history);
    history->max_bytes = max_bytes;
    return history;
}

/* Deletes the threads whose last batch has a number from `first` to `last`. */
static void delete_threads(struct history *history, uint64_t first, uint64_t last)
{
    struct map kept = {0};
    MAP_EACH (entry, &history->threads) {
        struct thread_history *thread = map_pointer(entry->value);
        if (thread->last_batch < first || thread->last_batch > last) {
            map_put(&kept, entry->key, entry->value);
            continue;
        }
        history->thread_bytes -= thread->bytes;
        ARRAY_FREE(thread->lbr.calls);
        ARRAY_FREE(thread->frames.known);
        ARRAY_FREE(thread->frames.latest);
        map_deinit(&thread->frames.by_position);
        free(thread);
    }
    map_deinit(&history->threads);
    history->threads = kept;
}

static void clear(struct history *history)
{
    delete_threads(history, 0, UINT64_MAX);
    ARRAY_EACH (binary, history->binaries) {
        free((char *)binary->name);
        free((char *)binary->file);
    }
    ARRAY_FREE(history->binaries);
    map_deinit(&history->binary_keys);
    history->binary_bytes = 0;
}

void history_destroy(struct history *history)
{
    if (!history)
        return;
    clear(history);
    ARRAY_FREE(history->number_of_binary);
    map_deinit(&history->batch_binaries);
    map_deinit(&history->batch_locations);
    free(history);
}

void history_begin(struct history *history, struct sample_batch *batch)
{
    history->batch_number++;
    /* Any thread may refer to any binary, so the binaries can only be deleted together with all the
     * threads. */
    if (history->binary_bytes > history->max_bytes / 4)
        clear(history);
    uint64_t max_idle_batches = history->batch_number;
    while (history->thread_bytes > history->max_bytes / 2) {
        max_idle_batches /= 2;
        delete_threads(history, 0, history->batch_number - max_idle_batches - 1);
    }
    history->batch = batch;
    history->number_of_binary.count = 0;
    map_deinit(&history->batch_binaries);
    map_deinit(&history->batch_locations);
}

void history_discard_batch(struct history *history)
{
    delete_threads(history, history->batch_number, history->batch_number);
}

struct thread_history *history_thread(struct history *history, struct map_key key)
{
    if (history->thread_bytes + history->binary_bytes > history->max_bytes)
        return NULL;
    uint64_t *slot = map_slot(&history->threads, key);
    if (!*slot) {
        *slot = (uintptr_t)NEW(struct thread_history);
        history_update_size(history, map_pointer(*slot));
    }
    struct thread_history *thread = map_pointer(*slot);
    thread->last_batch = history->batch_number;
    return thread;
}

bool history_has_thread(const struct history *history, struct map_key key)
{
    return map_get(&history->threads, key) != 0;
}

void history_update_size(struct history *history, struct thread_history *thread)
{
    size_t bytes = sizeof *thread + 2 * sizeof(struct map_entry) +
                   thread->lbr.calls.capacity * sizeof(struct lbr_call) +
                   thread->frames.known.capacity * sizeof(struct known_frame) +
                   thread->frames.latest.capacity * sizeof(struct latest_frame) +
                   map_bytes(&thread->frames.by_position);
    history->thread_bytes += bytes - thread->bytes;
    thread->bytes = bytes;
}

static uint32_t intern_binary(struct history *history, const struct binary_ref *binary)
{
    uint64_t *slot = map_slot(&history->binary_keys, binary_ref_key(binary));
    if (!*slot) {
        struct binary_ref copy = *binary;
        copy.name = string_copy(binary->name);
        copy.file = binary->file ? string_copy(binary->file) : NULL;
        ARRAY_PUSH(history->binaries, copy);
        history->binary_bytes +=
            2 * sizeof copy + strlen(copy.name) + (copy.file ? strlen(copy.file) : 0);
        *slot = history->binaries.count;
    }
    return (uint32_t)*slot - 1;
}

struct location history_import_location(struct history *history, uint32_t index)
{
    const struct location *location = &history->batch->locations.items[index];
    while (history->number_of_binary.count <= location->binary)
        ARRAY_PUSH(history->number_of_binary, 0);
    uint32_t *number = &history->number_of_binary.items[location->binary];
    if (!*number) {
        *number = intern_binary(history, &history->batch->binaries.items[location->binary]) + 1;
        map_put(&history->batch_binaries, MAP_KEY(*number - 1, 0), location->binary + 1);
    }
    return (struct location){location->offset, *number - 1, location->is_return};
}

/* Returns the batch's index for one of the history's binaries, and adds the binary to the batch if
 * necessary. */
static uint32_t export_binary(struct history *history, uint32_t number)
{
    struct sample_batch *batch = history->batch;
    uint64_t *slot = map_slot(&history->batch_binaries, MAP_KEY(number, 0));
    if (!*slot) {
        struct binary_ref binary = history->binaries.items[number];
        binary.name = ARRAY_PUSH(batch->owned_names, string_copy(binary.name));
        if (binary.file)
            binary.file = ARRAY_PUSH(batch->owned_names, string_copy(binary.file));
        ARRAY_PUSH(batch->binaries, binary);
        *slot = batch->binaries.count;
    }
    return (uint32_t)*slot - 1;
}

uint32_t history_export_location(struct history *history, struct location location)
{
    uint64_t *slot =
        map_slot(&history->batch_locations,
                 MAP_KEY((uint64_t)location.binary * 2 + location.is_return, location.offset));
    if (!*slot) {
        uint32_t binary = export_binary(history, location.binary);
        ARRAY_PUSH(history->batch->locations,
                   (struct location){location.offset, binary, location.is_return});
        *slot = history->batch->locations.count;
    }
    return (uint32_t)*slot - 1;
}
