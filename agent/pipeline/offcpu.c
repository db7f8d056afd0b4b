#include "agent/pipeline/offcpu.h"

#include "agent/encode/held_sample.h"
#include "shared/base/clock.h"

#define NEVER UINT64_MAX
#define FALLBACK_LIFETIME_NS ((uint64_t)(10 * NS_PER_S))
/* A thread in a long wait is read through /proc this often, because no record reports the wake-up
 * of a thread that has left the sampled cgroup. */
#define RECHECK_INTERVAL_NS ((uint64_t)(30 * NS_PER_S))
#define SHORT_WAIT_NS ((uint64_t)NS_PER_MS)            /* /proc is not read for shorter waits. */
#define LONG_WAIT_NS ((uint64_t)(50 * NS_PER_MS))      /* /proc is read first for longer waits. */
#define INSPECTION_COST_NS ((uint64_t)(2 * NS_PER_MS)) /* Allows reading 500 threads a second. */

enum {
    /* Waits are sorted into classes by their length. The first class ends at 2^14 ns, which is 16
     * microseconds, and each further class ends four times later. */
    LENGTH_CLASSES = 8,
    FIRST_CLASS_BITS = 14,
    /* These are bits of prev_state in sched:sched_switch. */
    KERNEL_UNINTERRUPTIBLE = 0x02,
    KERNEL_DEAD_OR_ZOMBIE = 0x30,
};

/* A stack, and the off-CPU time attributed to it that has not been emitted as a sample yet. */
struct tally {
    struct buffer stack; /* A sample as held_sample_pack wrote it, or empty. */
    uint64_t taken_ns;
    uint64_t blocked_ns, runnable_ns;
    bool is_io;
};

struct wait {
    bool is_open, was_preempted;
    bool is_uncertain; /* It may have ended without a record. */
    uint64_t start_ns;
    uint64_t counted_ns;              /* The wait's time up to here is already in a tally. */
    uint64_t woken_ns;                /* NEVER until the thread becomes runnable. */
    uint64_t inspected_ns, run_count; /* Both are 0 until the thread is read through /proc. */
    /* If /proc showed that the wait is over, this is when /proc was read; otherwise NEVER. The wait
     * is dropped unless a context switch record ends it by then. */
    uint64_t over_by_ns;
};

/* A thread whose off-CPU time is being measured. */
struct waiter {
    struct thread_copy copy;
    uint32_t kernel_tid; /* The tid outside PID namespaces, which tracepoints use; 0 if unknown. */
    bool has_exited;
    uint64_t seen_ns;
    struct wait wait;
    struct tally own; /* The stack and time of the current wait, or of the one about to start. */
    /* The thread's latest stacks, which stand in for waits that have no stack. There is one for
     * each length class of blocking waits, and then the same for preemptions. */
    struct tally fallbacks[2 * LENGTH_CLASSES];
};

static void drop_stack(struct offcpu *offcpu, struct tally *tally)
{
    offcpu->stack_bytes -= tally->stack.capacity;
    buffer_deinit(&tally->stack);
    tally->is_io = false;
}

static void waiter_destroy(struct offcpu *offcpu, struct waiter *waiter)
{
    drop_stack(offcpu, &waiter->own);
    for (size_t i = 0; i < COUNT_OF(waiter->fallbacks); i++)
        drop_stack(offcpu, &waiter->fallbacks[i]);
    thread_copy_deinit(&waiter->copy);
    free(waiter);
}

void offcpu_deinit(struct offcpu *offcpu)
{
    MAP_EACH (entry, &offcpu->waiters)
        waiter_destroy(offcpu, map_pointer(entry->value));
    map_deinit(&offcpu->waiters);
    map_deinit(&offcpu->tids);
    scrubbed_sample_deinit(&offcpu->scratch);
}

static uint64_t elapsed(uint64_t from_ns, uint64_t to_ns)
{
    return to_ns > from_ns ? to_ns - from_ns : 0;
}

static void emit(struct offcpu *offcpu, struct waiter *waiter, struct tally *tally)
{
    /* A kernel thread has no mappings. It sleeps when it has no work, so that time is idle time. */
    if (!waiter->copy.process.mappings && !tally->is_io)
        tally->blocked_ns = 0;
    if (!tally->blocked_ns && !tally->runnable_ns)
        return;
    struct scrubbed_sample *sample = &offcpu->scratch;
    if (tally->stack.size > 0) {
        held_sample_unpack(&tally->stack, waiter->copy.process.mappings, sample);
    } else { /* Time without a stack is sent as a sample at address 0. */
        scrub_sample(offcpu->scrubber, offcpu->event, &(struct record){0}, &waiter->copy.process,
                     sample);
    }
    sample->header.time_ns = tally->taken_ns;
    sample->header.weight = tally->blocked_ns;
    if (tally->blocked_ns)
        offcpu->emit(offcpu->context, sample, &waiter->copy.thread,
                     tally->is_io ? THREAD_STATE_IO : THREAD_STATE_SLEEP);
    sample->header.weight = tally->runnable_ns;
    if (tally->runnable_ns)
        offcpu->emit(offcpu->context, sample, &waiter->copy.thread, THREAD_STATE_RUNNABLE);
    tally->blocked_ns = tally->runnable_ns = 0;
}

static void move_time(struct tally *from, struct tally *to)
{
    to->blocked_ns += from->blocked_ns;
    to->runnable_ns += from->runnable_ns;
    from->blocked_ns = from->runnable_ns = 0;
}

/* Emits the time of the thread's finished waits. Drops the stacks that are kept to stand in for
 * missing ones, if they were sampled before keep_from_ns. */
static void flush_fallbacks(struct offcpu *offcpu, struct waiter *waiter, uint64_t keep_from_ns)
{
    struct tally unknown = {0};
    for (size_t i = 0; i < COUNT_OF(waiter->fallbacks); i++) {
        struct tally *tally = &waiter->fallbacks[i];
        if (tally->stack.size > 0)
            emit(offcpu, waiter, tally);
        move_time(tally, &unknown);
        if (tally->taken_ns < keep_from_ns)
            drop_stack(offcpu, tally);
    }
    emit(offcpu, waiter, &unknown);
}

static void remove_waiter(struct offcpu *offcpu, struct waiter *waiter)
{
    flush_fallbacks(offcpu, waiter, NEVER);
    map_remove(&offcpu->waiters, MAP_KEY(0, waiter->copy.thread.tid));
    map_remove(&offcpu->tids, MAP_KEY(0, waiter->kernel_tid));
    waiter_destroy(offcpu, waiter);
}

/* Updates the waiter's copy of its thread, whose name, mappings or program may have changed. */
static void refresh(struct offcpu *offcpu, struct waiter *waiter, uint32_t pid, uint32_t tid)
{
    const struct thread *thread = offcpu->find_thread(offcpu->context, pid, tid);
    const struct thread_copy *copy = &waiter->copy;
    bool is_new_program = copy->process.instance != thread->process->instance;
    if (is_new_program || copy->thread.version != thread->version)
        flush_fallbacks(offcpu, waiter, is_new_program ? NEVER : 0);
    thread_copy_set(&waiter->copy, thread);
    waiter->has_exited = thread->has_exited;
}

static struct waiter *find_waiter(const struct offcpu *offcpu, uint32_t tid)
{
    return map_get_pointer(&offcpu->waiters, MAP_KEY(0, tid));
}

/* Returns the thread's waiter, and adds it if it is new. Returns NULL if there are too many. */
static struct waiter *require_waiter(struct offcpu *offcpu, uint32_t pid, uint32_t tid)
{
    struct waiter *waiter = find_waiter(offcpu, tid);
    if (waiter || offcpu->waiters.count >= OFFCPU_MAX_THREADS)
        return waiter;
    waiter = NEW(struct waiter);
    map_put_pointer(&offcpu->waiters, MAP_KEY(0, tid), waiter);
    refresh(offcpu, waiter, pid, tid);
    return waiter;
}

/* Scrubs a sample of the program's data, and keeps it as the stack of the thread's current wait. */
static void hold_stack(struct offcpu *offcpu, struct waiter *waiter,
                       const struct record_sample *sample, uint64_t time_ns)
{
    struct buffer *stack = &waiter->own.stack;
    offcpu->stack_bytes -= stack->capacity;
    scrub_sample(offcpu->scrubber, offcpu->event, &(struct record){.sample = *sample},
                 &waiter->copy.process, &offcpu->scratch);
    held_sample_pack(&offcpu->scratch, stack);
    offcpu->stack_bytes += stack->capacity;
    waiter->own.taken_ns = time_ns;
    if (offcpu->stack_bytes > OFFCPU_MAX_STACK_BYTES)
        drop_stack(offcpu, &waiter->own);
}

/* Closes the wait and forgets its stack. Any of its time that was not counted yet is dropped. */
static void close_wait(struct waiter *waiter)
{
    waiter->wait.is_open = waiter->own.is_io = false;
    waiter->own.stack.size = 0;
}

static void open_wait(struct waiter *waiter, uint64_t time_ns, bool was_preempted)
{
    waiter->wait = (struct wait){.is_open = true,
                                 .was_preempted = was_preempted,
                                 .start_ns = time_ns,
                                 .counted_ns = time_ns,
                                 .woken_ns = was_preempted ? time_ns : NEVER,
                                 .over_by_ns = NEVER};
}

/* Returns the tally of this thread's earlier waits that were about as long as its current wait is
 * at time_ns. */
static struct tally *fallback_for(struct waiter *waiter, uint64_t time_ns)
{
    size_t length_class = 0;
    for (uint64_t rest = elapsed(waiter->wait.start_ns, time_ns) >> FIRST_CLASS_BITS;
         rest > 0 && length_class < LENGTH_CLASSES - 1; rest /= 4)
        length_class++;
    return &waiter->fallbacks[(waiter->wait.was_preempted ? LENGTH_CLASSES : 0) + length_class];
}

/* Adds the current wait's time up to time_ns to a tally. That is the wait's own tally if it has a
 * stack or is known to be I/O, and otherwise the tally of earlier waits of similar length. */
static void count_wait(struct waiter *waiter, uint64_t time_ns)
{
    struct wait *wait = &waiter->wait;
    bool is_known = waiter->own.stack.size > 0 || waiter->own.is_io;
    struct tally *tally = is_known ? &waiter->own : fallback_for(waiter, time_ns);
    tally->blocked_ns += elapsed(wait->counted_ns, MIN(time_ns, wait->woken_ns));
    tally->runnable_ns += elapsed(MAX(wait->counted_ns, wait->woken_ns), time_ns);
    wait->counted_ns = MAX(wait->counted_ns, time_ns);
}

static void finish_wait(struct offcpu *offcpu, struct waiter *waiter, uint64_t time_ns)
{
    struct tally *own = &waiter->own;
    /* If the wait ended before its stack was read through /proc, that stack is a later wait's. */
    if (own->taken_ns > time_ns)
        close_wait(waiter);
    count_wait(waiter, time_ns);
    /* This stack will stand in for later waits of similar length, so the one that did so until now
     * is emitted. Such stacks may use only half of the memory, to leave room for ongoing waits. */
    if (own->stack.size > 0 && offcpu->stack_bytes < OFFCPU_MAX_STACK_BYTES / 2) {
        struct tally *fallback = fallback_for(waiter, time_ns), former = *fallback;
        if (former.stack.size == 0)
            move_time(&former, own);
        *fallback = *own;
        *own = former;
    }
    emit(offcpu, waiter, own);
    close_wait(waiter);
}

void offcpu_adopt(struct offcpu *offcpu, uint32_t pid, uint32_t tid, uint64_t time_ns)
{
    struct waiter *waiter = require_waiter(offcpu, pid, tid);
    if (!waiter || waiter->has_exited)
        return;
    open_wait(waiter, time_ns, false);
    waiter->wait.is_uncertain = true;
}

/* Returns a field of a tracepoint's data, or 0 if the field is missing. */
static uint64_t read_field(const struct record_sample *sample, struct raw_field field)
{
    struct cursor c = cursor_from(sample->raw, field.offset);
    if (field.size == 0)
        return 0;
    return field.size == sizeof(uint64_t) ? cursor_u64(&c) : cursor_u32(&c);
}

void offcpu_add_stack(struct offcpu *offcpu, const struct record *record)
{
    const struct plan_event *event = offcpu->event;
    struct waiter *waiter = require_waiter(offcpu, record->pid, record->tid);
    if (!waiter)
        return;
    close_wait(waiter);
    refresh(offcpu, waiter, record->pid, record->tid);
    uint64_t state = read_field(&record->sample, event->offcpu.state);
    waiter->has_exited |= (state & KERNEL_DEAD_OR_ZOMBIE) != 0;
    waiter->seen_ns = record->time_ns;
    uint32_t kernel_tid = (uint32_t)read_field(&record->sample, event->offcpu.tid);
    offcpu->has_kernel_tids = kernel_tid == record->tid;
    if (kernel_tid != waiter->kernel_tid) {
        map_remove(&offcpu->tids, MAP_KEY(0, waiter->kernel_tid));
        waiter->kernel_tid = kernel_tid;
        if (kernel_tid != record->tid)
            map_put(&offcpu->tids, MAP_KEY(0, kernel_tid), record->tid);
    }
    if (waiter->has_exited)
        return;
    struct record_sample sample = record->sample;
    if (event->attr.exclude_kernel)
        sample.ip = 0; /* scrub_sample then uses the innermost user address as the ip. */
    if (offcpu->runtimes)
        sample.runtime_frames =
            runtimes_switch_frames(offcpu->runtimes, &waiter->copy.thread, record->time_ns);
    hold_stack(offcpu, waiter, &sample, record->time_ns);
    waiter->own.is_io = state == KERNEL_UNINTERRUPTIBLE;
}

bool offcpu_add_switch(struct offcpu *offcpu, const struct record *record)
{
    bool is_out = record_is_switch_out(record);
    struct waiter *waiter = is_out ? require_waiter(offcpu, record->pid, record->tid)
                                   : find_waiter(offcpu, record->tid);
    if (!waiter)
        return !is_out;
    waiter->seen_ns = record->time_ns;
    if (record->type == PERF_RECORD_FORK) { /* A new thread has reused the tid. */
        remove_waiter(offcpu, waiter);
    } else if (record->type == PERF_RECORD_EXIT) {
        close_wait(waiter);
        waiter->has_exited = true;
    } else if (is_out && !waiter->has_exited) {
        if (waiter->wait.is_open)
            close_wait(waiter);
        open_wait(waiter, record->time_ns, record->misc & PERF_RECORD_MISC_SWITCH_OUT_PREEMPT);
    } else if (waiter->wait.is_open) {
        finish_wait(offcpu, waiter, record->time_ns);
    } else {
        close_wait(waiter);
    }
    return true;
}

void offcpu_add_wakeup(struct offcpu *offcpu, const struct record *record)
{
    uint32_t kernel_tid = (uint32_t)read_field(&record->sample, offcpu->event->offcpu.woken_tid);
    uint32_t tid = (uint32_t)map_get(&offcpu->tids, MAP_KEY(0, kernel_tid));
    if (!tid && offcpu->has_kernel_tids)
        tid = kernel_tid;
    struct waiter *waiter = find_waiter(offcpu, tid);
    if (waiter)
        waiter->wait.woken_ns = MIN(waiter->wait.woken_ns, record->time_ns);
}

void offcpu_note_gap(struct offcpu *offcpu, uint64_t start_ns, uint64_t end_ns)
{
    MAP_EACH (entry, &offcpu->waiters) {
        struct waiter *waiter = map_pointer(entry->value);
        if (waiter->has_exited)
            continue;
        /* A thread that was recently active may have blocked while records were being lost, but has
         * probably not waited through all of that gap. So its wait counts only from the gap's
         * end. */
        if (!waiter->wait.is_open || elapsed(waiter->wait.start_ns, start_ns) < LONG_WAIT_NS) {
            close_wait(waiter);
            open_wait(waiter, end_ns, false);
        }
        waiter->wait.is_uncertain = true;
    }
}

/* Keeps the registers and stack that were read through /proc as the current wait's stack. They are
 * first converted into a sample like those that the kernel writes. */
static void hold_snapshot(struct offcpu *offcpu, struct waiter *waiter,
                          const struct wait_snapshot *snapshot, struct cursor runtime_frames)
{
    const struct perf_event_attr *attr = &offcpu->event->attr;
    const struct arch *arch = offcpu->scrubber->host_arch;
    uint64_t chain[] = {PERF_CONTEXT_USER, snapshot->pc}, registers[64];
    struct record_sample sample = {
        .ip = snapshot->pc, .chain = cursor_over(chain, sizeof chain), .stack = snapshot->stack};
    if (arch && attr->sample_stack_user) {
        bool is_32_bit = !mappings_from(waiter->copy.process.mappings, UINT32_MAX);
        sample.register_abi = is_32_bit ? PERF_SAMPLE_REGS_ABI_32 : PERF_SAMPLE_REGS_ABI_64;
        size_t count = 0;
        for (uint64_t mask = attr->sample_regs_user; mask; mask &= mask - 1) {
            unsigned number = arch->perf_registers[__builtin_ctzll(mask)];
            uint64_t value = RECORD_UNKNOWN_REGISTER;
            if (number == ARCH_PC)
                value = snapshot->pc;
            else if (number == arch->sp)
                value = snapshot->sp;
            registers[count++] = value;
        }
        sample.registers = cursor_over(registers, count * sizeof *registers);
    }
    sample.runtime_frames = runtime_frames;
    hold_stack(offcpu, waiter, &sample, snapshot->time_ns);
}

/* Reads a waiting thread's state and stack through /proc. The result is newer than the records
 * added so far, so the records that follow can still show that it belongs to a later wait. */
static void inspect(struct offcpu *offcpu, struct waiter *waiter)
{
    struct wait *wait = &waiter->wait;
    uint32_t pid = waiter->copy.process.pid, tid = waiter->copy.thread.tid;
    struct wait_snapshot found;
    offcpu->system->read_wait(offcpu->system, pid, tid, offcpu->event->attr.sample_stack_user,
                              &found);
    bool was_uncertain = wait->is_uncertain;
    bool has_run = wait->inspected_ns ? found.run_count != wait->run_count : was_uncertain;
    wait->inspected_ns = found.time_ns;
    wait->run_count = found.run_count;
    wait->is_uncertain = false;
    bool is_blocked = found.state == THREAD_STATE_SLEEP || found.state == THREAD_STATE_IO;
    /* A wait whose end may have gone unrecorded continues if the thread is blocked now. Any other
     * wait continues if the thread has not run since we last read its state. */
    bool continues = was_uncertain ? is_blocked : !has_run;
    if (found.state == THREAD_STATE_NONE || !continues) {
        wait->over_by_ns = found.time_ns;
        return;
    }
    if (!is_blocked || (waiter->own.stack.size > 0 && !has_run))
        return;
    if (was_uncertain) {
        wait->woken_ns = NEVER;
        wait->was_preempted = false;
    }
    refresh(offcpu, waiter, pid, tid);
    struct cursor runtime_frames = {0};
    if (found.pc && offcpu->runtimes)
        runtime_frames =
            runtimes_blocked_frames(offcpu->runtimes, &waiter->copy.thread, found.pc, found.sp);
    /* The thread must also not have woken up while those frames were read. */
    if (runtime_frames.left > 0)
        found.time_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC);
    if (found.pc)
        hold_snapshot(offcpu, waiter, &found, runtime_frames);
    waiter->own.taken_ns = found.time_ns;
    waiter->own.is_io = found.state == THREAD_STATE_IO;
}

static bool needs_inspection(const struct waiter *waiter, uint64_t time_ns, uint64_t min_length_ns)
{
    const struct wait *wait = &waiter->wait;
    if (!wait->is_open || wait->over_by_ns != NEVER ||
        elapsed(wait->start_ns, time_ns) < min_length_ns)
        return false;
    bool needs_stack =
        !wait->inspected_ns && waiter->own.stack.size == 0 && wait->woken_ns == NEVER;
    uint64_t checked_ns = wait->inspected_ns ? wait->inspected_ns : wait->start_ns;
    return wait->is_uncertain || needs_stack || elapsed(checked_ns, time_ns) >= RECHECK_INTERVAL_NS;
}

void offcpu_inspect(struct offcpu *offcpu, uint64_t time_ns)
{
    if (!offcpu->system->read_wait)
        return;
    uint64_t *clock_ns = &offcpu->inspection_clock_ns;
    *clock_ns = MAX(*clock_ns, elapsed(NS_PER_S, time_ns));
    static const uint64_t min_lengths_ns[] = {LONG_WAIT_NS, SHORT_WAIT_NS};
    for (size_t i = 0; i < COUNT_OF(min_lengths_ns); i++) {
        MAP_EACH (entry, &offcpu->waiters) {
            if (*clock_ns >= time_ns)
                return;
            if (needs_inspection(map_pointer(entry->value), time_ns, min_lengths_ns[i])) {
                inspect(offcpu, map_pointer(entry->value));
                *clock_ns += INSPECTION_COST_NS;
            }
        }
    }
}

void offcpu_flush(struct offcpu *offcpu, uint64_t time_ns)
{
    uint64_t stale_ns = elapsed(FALLBACK_LIFETIME_NS, time_ns);
    AUTO_FREE ARRAY(struct waiter *) unused = {0};
    MAP_EACH (entry, &offcpu->waiters) {
        struct waiter *waiter = map_pointer(entry->value);
        if (waiter->wait.is_open && waiter->wait.over_by_ns <= time_ns)
            close_wait(waiter);
        if (waiter->wait.is_open)
            count_wait(waiter, time_ns);
        emit(offcpu, waiter, &waiter->own);
        flush_fallbacks(offcpu, waiter, stale_ns);
        if (waiter->has_exited || (!waiter->wait.is_open && waiter->seen_ns < stale_ns))
            ARRAY_PUSH(unused, waiter);
    }
    ARRAY_EACH (waiter, unused)
        remove_waiter(offcpu, *waiter);
}
