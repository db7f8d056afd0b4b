#include "agent/pipeline/deferred.h"

#include "shared/base/clock.h"

/* Held samples are checked for expiry this often. It is also how long a user callchain is kept
 * after it arrives, and how long one is still expected after its thread exits. */
#define SWEEP_INTERVAL_NS (100 * NS_PER_MS)

/* The header of each sample in the buffer wait.samples. The sample's callchain, branches,
 * registers, stack and runtime frames follow it. */
struct waiting_sample {
    uint32_t event;
    struct record record;
};

/* The samples of one thread that wait for the same user callchain, whose id is the cookie. */
struct wait {
    uint64_t cookie, since_ns;
    struct thread_copy copy;
    struct buffer samples;
    /* The user callchain, starting with PERF_CONTEXT_USER, or empty until it arrives. It is kept,
     * because a later sample can refer to it before the thread returns to user code. */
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
    buffer_deinit(&deferred->joined);
}

static void append(struct buffer *buffer, struct cursor bytes)
{
    if (bytes.left > 0)
        buffer_append(buffer, bytes.at, bytes.left);
}

static void emit_samples(struct deferred *deferred, struct wait *wait)
{
    struct cursor c = cursor_over(wait->samples.data, wait->samples.size);
    while (c.left > 0) {
        struct waiting_sample held;
        cursor_read(&c, &held, sizeof held);
        struct record_sample *sample = &held.record.sample;
        struct buffer *joined = &deferred->joined;
        joined->size = 0;
        append(joined, cursor_split(&c, sample->chain.left));
        append(joined, cursor_over(wait->chain.data, wait->chain.size));
        sample->chain = cursor_over(joined->data, joined->size);
        sample->branches = cursor_split(&c, sample->branches.left);
        sample->registers = cursor_split(&c, sample->registers.left);
        sample->stack = cursor_split(&c, sample->stack.left);
        sample->runtime_frames = cursor_split(&c, sample->runtime_frames.left);
        deferred->emit(deferred->context, held.event, &held.record, &wait->copy.thread);
    }
    wait->samples.size = 0;
}

static void end_wait(struct deferred *deferred, struct wait *wait)
{
    emit_samples(deferred, wait);
    deferred->bytes -= wait_bytes(wait);
    map_remove(&deferred->waits, MAP_KEY(0, wait->copy.thread.tid));
    wait_destroy(wait);
}

/* Emits the samples of old waits, and frees those waits. The cut-off time is with_chain_ns if the
 * wait's user callchain has arrived, and without_chain_ns if not. */
static void end_waits(struct deferred *deferred, uint64_t without_chain_ns, uint64_t with_chain_ns)
{
    AUTO_FREE ARRAY(struct wait *) old = {0};
    MAP_EACH (entry, &deferred->waits) {
        struct wait *wait = map_pointer(entry->value);
        if (wait->since_ns <= (wait->chain.size > 0 ? with_chain_ns : without_chain_ns))
            ARRAY_PUSH(old, wait);
    }
    ARRAY_EACH (wait, old)
        end_wait(deferred, *wait);
}

void deferred_release_all(struct deferred *deferred)
{
    end_waits(deferred, UINT64_MAX, UINT64_MAX);
}

/* Returns the thread's wait for the user callchain whose id is cookie. Starts one if necessary. */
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
    /* The thread has moved on to another user callchain, so any earlier samples have lost
     * theirs. */
    emit_samples(deferred, wait);
    wait->cookie = cookie;
    wait->since_ns = time_ns;
    wait->chain.size = 0;
    thread_copy_set(&wait->copy, thread);
    return wait;
}

bool deferred_add_sample(struct deferred *deferred, uint32_t event, const struct record *record,
                         const struct thread *thread)
{
    /* If the user frames are deferred, the callchain ends with a marker and the id of the record
     * that will bring them. Both words are removed here. */
    struct cursor chain = record->sample.chain;
    chain.left -= MIN(chain.left, 2 * sizeof(uint64_t));
    struct cursor end = cursor_from(record->sample.chain, chain.left);
    if (cursor_u64(&end) != DEFERRED_CONTEXT || end.left < sizeof(uint64_t))
        return false;
    struct waiting_sample held = {event, *record};
    struct record_sample *sample = &held.record.sample;
    sample->chain = chain;
    sample->read = sample->raw = (struct cursor){0};

    struct wait *wait = wait_for(deferred, thread, cursor_u64(&end), record->time_ns);
    struct cursor parts[] = {
        cursor_over(&held, sizeof held), chain, sample->branches, sample->registers, sample->stack,
        sample->runtime_frames};
    deferred->bytes -= wait_bytes(wait);
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        append(&wait->samples, parts[i]);
    deferred->bytes += wait_bytes(wait);
    if (wait->chain.size > 0)
        emit_samples(deferred, wait);
    if (deferred->bytes > DEFERRED_MAX_BYTES)
        deferred_release_all(deferred);
    return true;
}

bool deferred_is_waiting(const struct deferred *deferred, const struct record *record)
{
    const struct wait *wait = find_wait(deferred, record->tid);
    return wait && wait->chain.size == 0 && wait->cookie == record->deferred.cookie;
}

void deferred_add_chain(struct deferred *deferred, const struct record *record,
                        const struct process *process)
{
    struct wait *wait = find_wait(deferred, record->tid);
    /* After an exec the callchain belongs to the new program, and not to the one that was
     * sampled. */
    if (wait->copy.process.instance != process->instance) {
        end_wait(deferred, wait);
        return;
    }
    wait->since_ns = record->time_ns;
    deferred->bytes -= wait_bytes(wait);
    buffer_append(&wait->chain, &(uint64_t){PERF_CONTEXT_USER}, sizeof(uint64_t));
    append(&wait->chain, record->deferred.chain);
    deferred->bytes += wait_bytes(wait);
    emit_samples(deferred, wait);
}

void deferred_note_exit(struct deferred *deferred, uint32_t tid, uint64_t time_ns)
{
    if (deferred->exits.count < DEFERRED_MAX_BYTES / sizeof(struct deferred_exit))
        ARRAY_PUSH(deferred->exits, (struct deferred_exit){tid, time_ns});
}

void deferred_advance(struct deferred *deferred, uint64_t time_ns)
{
    if (time_ns - deferred->swept_ns < SWEEP_INTERVAL_NS)
        return;
    deferred->swept_ns = time_ns;
    uint64_t expired_ns = time_ns - MIN(time_ns, SWEEP_INTERVAL_NS);
    size_t kept = 0;
    ARRAY_EACH (exit, deferred->exits) {
        struct wait *wait = find_wait(deferred, exit->tid);
        if (exit->time_ns > expired_ns)
            deferred->exits.items[kept++] = *exit;
        else if (wait && wait->since_ns <= exit->time_ns + SWEEP_INTERVAL_NS)
            end_wait(deferred, wait);
    }
    deferred->exits.count = kept;
    end_waits(deferred, time_ns - MIN(time_ns, DEFERRED_MAX_WAIT_S * NS_PER_S), expired_ns);
}
