#include "agent/pipeline/deferred.h"

#include "agent/process/tracker.h"
#include "shared/base/clock.h"

/* The time between checks for expired waits. It is also how long a chain is kept after it arrives,
 * and how long after a thread's exit its chain is still expected. */
#define SWEEP_INTERVAL_NS (100 * NS_PER_MS)

/* The start of each entry in a wait's samples buffer. The bytes of the sample's chain, branches,
 * registers and stack follow it. */
struct waiting_sample {
    uint32_t event;
    struct record record;
};

/* The samples of one thread that share a cookie. */
struct wait {
    uint64_t cookie, since_ns;
    struct thread_copy copy;
    struct buffer samples;
    /* The chain is kept after it arrives, because another sample with the same cookie can be taken
     * before the thread actually returns to user code. */
    bool has_chain;
    struct buffer chain;
};

static size_t wait_bytes(const struct wait *wait)
{
    return sizeof *wait + wait->samples.capacity + wait->chain.capacity;
}

static struct wait *find_wait(const struct deferred *deferred, uint32_t tid)
{
    return map_get_pointer(&deferred->waits, MAP_KEY(0, tid));
}

static void wait_destroy(struct wait *wait)
{
    thread_copy_deinit(&wait->copy);
    buffer_deinit(&wait->samples);
    buffer_deinit(&wait->chain);
    free(wait);
}

void deferred_deinit(struct deferred *deferred)
{
    MAP_EACH (entry, &deferred->waits)
        wait_destroy(map_pointer(entry->value));
    map_deinit(&deferred->waits);
    ARRAY_FREE(deferred->exits);
    ARRAY_FREE(deferred->joined);
}

static void join(struct deferred *deferred, struct cursor chain)
{
    while (chain.left > 0)
        ARRAY_PUSH(deferred->joined, cursor_u64(&chain));
}

static void emit_samples(struct deferred *deferred, struct wait *wait)
{
    struct cursor c = cursor_over(wait->samples.data, wait->samples.size);
    while (c.left > 0) {
        struct waiting_sample held;
        cursor_read(&c, &held, sizeof held);
        struct record_sample *sample = &held.record.sample;
        deferred->joined.count = 0;
        join(deferred, cursor_split(&c, sample->chain.left));
        if (wait->has_chain) {
            ARRAY_PUSH(deferred->joined, PERF_CONTEXT_USER);
            join(deferred, cursor_over(wait->chain.data, wait->chain.size));
        }
        sample->chain =
            cursor_over(deferred->joined.items, deferred->joined.count * sizeof(uint64_t));
        sample->branches = cursor_split(&c, sample->branches.left);
        sample->registers = cursor_split(&c, sample->registers.left);
        sample->stack = cursor_split(&c, sample->stack.left);
        deferred->emit(deferred->context, held.event, &held.record, &wait->copy.thread);
    }
    wait->samples.size = 0;
}

static void end_wait(struct deferred *deferred, uint32_t tid)
{
    struct wait *wait = find_wait(deferred, tid);
    if (!wait)
        return;
    emit_samples(deferred, wait);
    deferred->bytes -= wait_bytes(wait);
    map_remove(&deferred->waits, MAP_KEY(0, tid));
    wait_destroy(wait);
}

/* Ends the old waits. Waits that still need their chain and waits that have it each have their own
 * cut-off time. */
static void end_waits(struct deferred *deferred, uint64_t without_chain_ns, uint64_t with_chain_ns)
{
    AUTO_FREE ARRAY(uint32_t) tids = {0};
    MAP_EACH (entry, &deferred->waits) {
        const struct wait *wait = map_pointer(entry->value);
        if (wait->since_ns <= (wait->has_chain ? with_chain_ns : without_chain_ns))
            ARRAY_PUSH(tids, wait->copy.thread.tid);
    }
    ARRAY_EACH (tid, tids)
        end_wait(deferred, *tid);
}

void deferred_release_all(struct deferred *deferred)
{
    end_waits(deferred, UINT64_MAX, UINT64_MAX);
}

/* Removes the deferred marker and the cookie from the end of a chain. Returns false if the chain
 * has none. */
static bool take_cookie(struct cursor *chain, uint64_t *cookie)
{
    if (chain->left < 2 * sizeof(uint64_t))
        return false;
    size_t before = chain->left - 2 * sizeof(uint64_t);
    struct cursor end = cursor_from(*chain, before);
    if (cursor_u64(&end) != DEFERRED_CONTEXT)
        return false;
    *cookie = cursor_u64(&end);
    chain->left = before;
    return true;
}

/* Returns the thread's wait for this cookie, and starts one if necessary. */
static struct wait *wait_for(struct deferred *deferred, const struct thread *thread,
                             uint64_t cookie, uint64_t time_ns)
{
    struct wait *wait = find_wait(deferred, thread->tid);
    if (!wait) {
        wait = NEW(struct wait);
        map_put_pointer(&deferred->waits, MAP_KEY(0, thread->tid), wait);
        deferred->bytes += wait_bytes(wait);
    } else if (wait->cookie == cookie && wait->copy.process.instance == thread->process->instance) {
        return wait;
    }
    /* A new cookie means that the chain for any earlier samples was lost, so they are emitted
     * without it. */
    emit_samples(deferred, wait);
    wait->cookie = cookie;
    wait->since_ns = time_ns;
    wait->has_chain = false;
    thread_copy_set(&wait->copy, thread);
    return wait;
}

static void append(struct deferred *deferred, struct buffer *buffer, struct cursor bytes)
{
    deferred->bytes -= buffer->capacity;
    if (bytes.left > 0)
        buffer_append(buffer, bytes.at, bytes.left);
    deferred->bytes += buffer->capacity;
}

bool deferred_add_sample(struct deferred *deferred, uint32_t event, const struct record *record,
                         const struct thread *thread)
{
    struct cursor chain = record->sample.chain;
    uint64_t cookie;
    if (!take_cookie(&chain, &cookie))
        return false;
    struct waiting_sample held = {event, *record};
    struct record_sample *sample = &held.record.sample;
    sample->chain = chain;
    sample->read = sample->raw = (struct cursor){0};

    struct wait *wait = wait_for(deferred, thread, cookie, record->time_ns);
    struct cursor parts[] = {cursor_over(&held, sizeof held), chain, sample->branches,
                             sample->registers, sample->stack};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        append(deferred, &wait->samples, parts[i]);
    if (wait->has_chain)
        emit_samples(deferred, wait);
    if (deferred->bytes > DEFERRED_MAX_BYTES)
        deferred_release_all(deferred);
    return true;
}

bool deferred_is_waiting(const struct deferred *deferred, const struct record *record)
{
    const struct wait *wait = find_wait(deferred, record->tid);
    return wait && !wait->has_chain && wait->cookie == record->deferred.cookie;
}

void deferred_add_chain(struct deferred *deferred, const struct record *record,
                        const struct process *process)
{
    struct wait *wait = find_wait(deferred, record->tid);
    /* After an exec the chain belongs to the new program, which did not make the sampled system
     * call. */
    if (wait->copy.process.instance != process->instance) {
        end_wait(deferred, record->tid);
        return;
    }
    wait->has_chain = true;
    wait->since_ns = record->time_ns;
    wait->chain.size = 0;
    append(deferred, &wait->chain, record->deferred.chain);
    emit_samples(deferred, wait);
}

void deferred_note_exit(struct deferred *deferred, uint32_t tid, uint64_t time_ns)
{
    if (deferred->exits.count < DEFERRED_MAX_BYTES / sizeof(struct deferred_exit))
        ARRAY_PUSH(deferred->exits, (struct deferred_exit){tid, time_ns});
}

static uint64_t before(uint64_t time_ns, uint64_t interval_ns)
{
    return time_ns - MIN(time_ns, interval_ns);
}

void deferred_advance(struct deferred *deferred, uint64_t time_ns)
{
    if (time_ns - deferred->swept_ns < SWEEP_INTERVAL_NS)
        return;
    deferred->swept_ns = time_ns;
    uint64_t expired_ns = before(time_ns, SWEEP_INTERVAL_NS);
    size_t kept = 0;
    ARRAY_EACH (exit, deferred->exits) {
        const struct wait *wait = find_wait(deferred, exit->tid);
        if (exit->time_ns > expired_ns)
            deferred->exits.items[kept++] = *exit;
        else if (wait && wait->since_ns <= exit->time_ns + SWEEP_INTERVAL_NS)
            end_wait(deferred, exit->tid);
    }
    deferred->exits.count = kept;
    end_waits(deferred, before(time_ns, DEFERRED_MAX_WAIT_S * NS_PER_S), expired_ns);
}
