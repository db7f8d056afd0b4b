#include "collector/unwind/history.h"

struct history {
    size_t max_bytes, thread_bytes, binary_bytes;
    uint64_t batch_number;
    struct map threads;     /* key -> struct thread_history */
    struct map binary_keys; /* hash of a binary -> its number plus one */
    ARRAY(struct binary_ref) binaries;

    struct sample_batch *batch;
    ARRAY(uint32_t) number_of_binary; /* By the batch's index; the number plus one. */
    struct map batch_binaries;        /* number -> the batch's index plus one */
    struct map batch_locations;       /* place -> the batch's location plus one */
};

struct history *history_create(size_t max_bytes)
{
    struct history *history = NEW(struct history);
    history->max_bytes = max_bytes;
    return history;
}

static void forget_threads_before(struct history *history, uint64_t batch_number)
{
    struct map kept = {0};
    MAP_EACH (entry, &history->threads) {
        struct thread_history *thread = map_pointer(entry->value);
        if (thread->last_batch >= batch_number) {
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

static void forget_all(struct history *history)
{
    forget_threads_before(history, UINT64_MAX);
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
    forget_all(history);
    ARRAY_FREE(history->number_of_binary);
    map_deinit(&history->batch_binaries);
    map_deinit(&history->batch_locations);
    free(history);
}

void history_begin(struct history *history, struct sample_batch *batch)
{
    history->batch_number++;
    if (history->binary_bytes > history->max_bytes / 4)
        forget_all(history);
    for (uint64_t age = history->batch_number; history->thread_bytes > history->max_bytes / 2;) {
        age /= 2;
        forget_threads_before(history, history->batch_number - age);
    }
    history->batch = batch;
    history->number_of_binary.count = 0;
    map_deinit(&history->batch_binaries);
    map_deinit(&history->batch_locations);
}

struct thread_history *history_thread(struct history *history, struct map_key key)
{
    if (history->thread_bytes + history->binary_bytes > history->max_bytes)
        return NULL;
    uint64_t *slot = map_slot(&history->threads, key);
    if (!*slot) {
        *slot = (uintptr_t)NEW(struct thread_history);
        history_account(history, map_pointer(*slot));
    }
    struct thread_history *thread = map_pointer(*slot);
    thread->last_batch = history->batch_number;
    return thread;
}

bool history_knows(const struct history *history, struct map_key key)
{
    return map_get(&history->threads, key) != 0;
}

void history_account(struct history *history, struct thread_history *thread)
{
    size_t bytes = sizeof *thread + 2 * sizeof(struct map_entry) +
                   thread->lbr.calls.capacity * sizeof(struct lbr_call) +
                   thread->frames.known.capacity * sizeof(struct known_frame) +
                   thread->frames.latest.capacity * sizeof(struct latest_frame) +
                   map_bytes(&thread->frames.by_position);
    history->thread_bytes += bytes - thread->bytes;
    thread->bytes = bytes;
}

static uint32_t number_binary(struct history *history, const struct binary_ref *binary)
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

struct location history_place(struct history *history, uint32_t location)
{
    const struct location *where = &history->batch->locations.items[location];
    while (history->number_of_binary.count <= where->binary)
        ARRAY_PUSH(history->number_of_binary, 0);
    uint32_t *number = &history->number_of_binary.items[where->binary];
    if (!*number) {
        *number = number_binary(history, &history->batch->binaries.items[where->binary]) + 1;
        map_put(&history->batch_binaries, MAP_KEY(*number - 1, 0), where->binary + 1);
    }
    return (struct location){where->offset, *number - 1, where->is_return};
}

static uint32_t batch_binary(struct history *history, uint32_t number)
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

uint32_t history_location(struct history *history, struct location place)
{
    uint64_t *slot = map_slot(&history->batch_locations,
                              MAP_KEY((uint64_t)place.binary * 2 + place.is_return, place.offset));
    if (!*slot) {
        uint32_t binary = batch_binary(history, place.binary);
        ARRAY_PUSH(history->batch->locations,
                   (struct location){place.offset, binary, place.is_return});
        *slot = history->batch->locations.count;
    }
    return (uint32_t)*slot - 1;
}
