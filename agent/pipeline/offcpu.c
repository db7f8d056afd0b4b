#include "agent/pipeline/offcpu.h"

#include "agent/encode/held_sample.h"
#include "agent/process/thread_copy.h"
#include "shared/base/clock.h"

#define NEVER UINT64_MAX
#define STAND_IN_LIFE_NS ((uint64_t)(10 * NS_PER_S))
/* A thread that leaves the sampled cgroup is never seen to wake. */
#define ROLL_CALL_INTERVAL_NS ((uint64_t)(30 * NS_PER_S))
#define SHORT_WAIT_NS ((uint64_t)NS_PER_MS)            /* Shorter ones are not inspected. */
#define LONG_WAIT_NS ((uint64_t)(50 * NS_PER_MS))      /* These are inspected first. */
#define INSPECTION_COST_NS ((uint64_t)(2 * NS_PER_MS)) /* So there are 500 a second. */

enum {
    /* Each holds waits four times as long as the one before; the first ends at 16 microseconds. */
    LENGTH_CLASSES = 8,
    FIRST_CLASS_BITS = 14,
    /* Bits of prev_state in sched:sched_switch. */
    KERNEL_UNINTERRUPTIBLE = 0x02,
    KERNEL_DEAD_OR_ZOMBIE = 0x30,
};

/* A stack, and the time on it that has yet to be passed on. */
struct tally {
    struct buffer stack; /* A held sample, or empty. */
    uint64_t taken_ns;
    uint64_t blocked_ns, runnable_ns;
    bool is_io;
};

struct wait {
    bool is_open, was_preempted;
    bool is_in_doubt; /* Its end may have gone unrecorded. */
    uint64_t start_ns, counted_ns, woken_ns;
    uint64_t inspected_ns, run_count; /* Zero until it is inspected. */
    uint64_t void_ns; /* The system says that a record should have ended it by this time. */
};

struct waiter {
    struct thread_copy who;
    uint32_t kernel_tid; /* As tracepoints name it, outside any PID namespace; 0 if unknown. */
    bool has_exited;
    uint64_t seen_ns;
    struct wait wait;
    struct tally own;                           /* Of the open wait, or the one about to start. */
    struct tally stand_ins[2 * LENGTH_CLASSES]; /* By length; those of preemptions come last. */
};

struct offcpu {
    struct offcpu_setup setup;
    struct sample_holder holder;
    struct map waiters;   /* By tid. */
    struct map tids;      /* By kernel_tid, where that differs. */
    bool has_kernel_tids; /* We are in no PID namespace. */
    size_t stack_bytes;
    uint64_t inspections_paid_ns; /* Each moves it on, and it must stay in the past. */
};

struct offcpu *offcpu_create(const struct offcpu_setup *setup)
{
    struct offcpu *offcpu = NEW(struct offcpu);
    offcpu->setup = *setup;
    offcpu->holder =
        (struct sample_holder){arch_by_name(setup->plan->arch), setup->event->attr.sample_regs_user,
                               setup->plan->keeps_raw_stacks};
    return offcpu;
}

static void drop_stack(struct offcpu *offcpu, struct tally *tally)
{
    offcpu->stack_bytes -= tally->stack.capacity;
    buffer_deinit(&tally->stack);
    tally->stack = (struct buffer){0};
    tally->is_io = false;
}

static void waiter_destroy(struct offcpu *offcpu, struct waiter *waiter)
{
    drop_stack(offcpu, &waiter->own);
    for (size_t i = 0; i < COUNT_OF(waiter->stand_ins); i++)
        drop_stack(offcpu, &waiter->stand_ins[i]);
    thread_copy_deinit(&waiter->who);
    free(waiter);
}

void offcpu_destroy(struct offcpu *offcpu)
{
    if (!offcpu)
        return;
    MAP_EACH (entry, &offcpu->waiters)
        waiter_destroy(offcpu, map_pointer(entry->value));
    map_deinit(&offcpu->waiters);
    map_deinit(&offcpu->tids);
    sample_holder_deinit(&offcpu->holder);
    free(offcpu);
}

static uint64_t elapsed(uint64_t from_ns, uint64_t to_ns)
{
    return to_ns > from_ns ? to_ns - from_ns : 0;
}

static void pass_on(struct offcpu *offcpu, const struct waiter *waiter, struct tally *tally)
{
    /* A kernel thread sleeps when it has no work, which is idle time. */
    if (!waiter->who.process.mappings && !tally->is_io)
        tally->blocked_ns = 0;
    if (!tally->blocked_ns && !tally->runnable_ns)
        return;
    const struct offcpu_setup *setup = &offcpu->setup;
    struct record record = {PERF_RECORD_SAMPLE, .time_ns = tally->taken_ns,
                            .sample = held_sample_unpack(&offcpu->holder, &tally->stack)};
    record.sample.period = tally->blocked_ns;
    if (tally->blocked_ns)
        setup->pass_on(setup->context, &record, &waiter->who.thread,
                       tally->is_io ? THREAD_STATE_IO : THREAD_STATE_SLEEP);
    record.sample.period = tally->runnable_ns;
    if (tally->runnable_ns)
        setup->pass_on(setup->context, &record, &waiter->who.thread, THREAD_STATE_RUNNABLE);
    tally->blocked_ns = tally->runnable_ns = 0;
}

static void move_time(struct tally *from, struct tally *to)
{
    to->blocked_ns += from->blocked_ns;
    to->runnable_ns += from->runnable_ns;
    from->blocked_ns = from->runnable_ns = 0;
}

/* Passes on the time of finished waits, and drops the stand-ins taken before keep_from_ns. */
static void settle_stand_ins(struct offcpu *offcpu, struct waiter *waiter, uint64_t keep_from_ns)
{
    struct tally unknown = {0};
    for (size_t i = 0; i < COUNT_OF(waiter->stand_ins); i++) {
        struct tally *tally = &waiter->stand_ins[i];
        if (tally->stack.size > 0)
            pass_on(offcpu, waiter, tally);
        move_time(tally, &unknown);
        if (tally->taken_ns < keep_from_ns)
            drop_stack(offcpu, tally);
    }
    pass_on(offcpu, waiter, &unknown);
}

static void remove_waiter(struct offcpu *offcpu, struct waiter *waiter)
{
    settle_stand_ins(offcpu, waiter, NEVER);
    map_remove(&offcpu->waiters, MAP_KEY(0, waiter->who.thread.tid));
    map_remove(&offcpu->tids, MAP_KEY(0, waiter->kernel_tid));
    waiter_destroy(offcpu, waiter);
}

/* Catches up with new names and mappings, and with an exec. */
static void refresh(struct offcpu *offcpu, struct waiter *waiter, uint32_t pid, uint32_t tid)
{
    const struct thread *thread = offcpu->setup.find_thread(offcpu->setup.context, pid, tid);
    const struct thread_copy *who = &waiter->who;
    bool is_new_program = who->process.instance != thread->process->instance;
    if (is_new_program || who->thread.version != thread->version)
        settle_stand_ins(offcpu, waiter, is_new_program ? NEVER : 0);
    thread_copy_set(&waiter->who, thread);
    waiter->has_exited = thread->has_exited;
}

static struct waiter *find_waiter(const struct offcpu *offcpu, uint32_t tid)
{
    return map_get_pointer(&offcpu->waiters, MAP_KEY(0, tid));
}

/* NULL if there are too many. */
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

static void hold_stack(struct offcpu *offcpu, struct waiter *waiter,
                       const struct record_sample *sample, uint64_t time_ns)
{
    struct buffer *stack = &waiter->own.stack;
    offcpu->stack_bytes -= stack->capacity;
    held_sample_pack(&offcpu->holder, sample, waiter->who.process.mappings, stack);
    offcpu->stack_bytes += stack->capacity;
    waiter->own.taken_ns = time_ns;
    if (offcpu->stack_bytes > OFFCPU_MAX_STACK_BYTES)
        drop_stack(offcpu, &waiter->own);
}

/* What was not yet counted of it is given up. */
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
                                 .void_ns = NEVER};
}

static struct tally *stand_in_for(struct waiter *waiter, uint64_t time_ns)
{
    size_t class = 0;
    for (uint64_t rest = elapsed(waiter->wait.start_ns, time_ns) >> FIRST_CLASS_BITS;
         rest > 0 && class < LENGTH_CLASSES - 1; rest /= 4)
        class ++;
    return &waiter->stand_ins[(waiter->wait.was_preempted ? LENGTH_CLASSES : 0) + class];
}

/* Counts the open wait up to that time: for its own tally if anything is known of it. */
static void count_wait(struct waiter *waiter, uint64_t time_ns)
{
    struct wait *wait = &waiter->wait;
    bool is_known = waiter->own.stack.size > 0 || waiter->own.is_io;
    struct tally *tally = is_known ? &waiter->own : stand_in_for(waiter, time_ns);
    tally->blocked_ns += elapsed(wait->counted_ns, MIN(time_ns, wait->woken_ns));
    tally->runnable_ns += elapsed(MAX(wait->counted_ns, wait->woken_ns), time_ns);
    wait->counted_ns = MAX(wait->counted_ns, time_ns);
}

static void finish_wait(struct offcpu *offcpu, struct waiter *waiter, uint64_t time_ns)
{
    struct tally *own = &waiter->own;
    if (own->taken_ns > time_ns) /* The inspection came too late, and saw another wait. */
        close_wait(waiter);
    count_wait(waiter, time_ns);
    /* Half of the room is kept for the stacks of open waits. */
    if (own->stack.size > 0 && offcpu->stack_bytes < OFFCPU_MAX_STACK_BYTES / 2) {
        struct tally *stand_in = stand_in_for(waiter, time_ns), former = *stand_in;
        if (former.stack.size == 0)
            move_time(&former, own);
        *stand_in = *own;
        *own = former;
    }
    pass_on(offcpu, waiter, own);
    close_wait(waiter);
}

void offcpu_adopt(struct offcpu *offcpu, uint32_t pid, uint32_t tid, uint64_t time_ns)
{
    struct waiter *waiter = require_waiter(offcpu, pid, tid);
    if (!waiter || waiter->has_exited)
        return;
    open_wait(waiter, time_ns, false);
    waiter->wait.is_in_doubt = true;
}

/* 0 if the sample has no such field. */
static uint64_t read_field(const struct record_sample *sample, struct raw_field field)
{
    struct cursor c = cursor_from(sample->raw, field.offset);
    return field.size == sizeof(uint64_t) ? cursor_u64(&c) : field.size ? cursor_u32(&c) : 0;
}

static void learn_kernel_tid(struct offcpu *offcpu, struct waiter *waiter, uint32_t kernel_tid)
{
    uint32_t tid = waiter->who.thread.tid;
    offcpu->has_kernel_tids = kernel_tid == tid;
    if (kernel_tid == waiter->kernel_tid)
        return;
    map_remove(&offcpu->tids, MAP_KEY(0, waiter->kernel_tid));
    waiter->kernel_tid = kernel_tid;
    if (kernel_tid != tid)
        map_put(&offcpu->tids, MAP_KEY(0, kernel_tid), tid);
}

void offcpu_add_stack(struct offcpu *offcpu, const struct record *record)
{
    const struct plan_event *event = offcpu->setup.event;
    struct waiter *waiter = require_waiter(offcpu, record->pid, record->tid);
    if (!waiter)
        return;
    close_wait(waiter);
    refresh(offcpu, waiter, record->pid, record->tid);
    uint64_t state = read_field(&record->sample, event->offcpu.state);
    waiter->has_exited |= (state & KERNEL_DEAD_OR_ZOMBIE) != 0;
    waiter->seen_ns = record->time_ns;
    learn_kernel_tid(offcpu, waiter, (uint32_t)read_field(&record->sample, event->offcpu.tid));
    if (waiter->has_exited)
        return;
    struct record_sample sample = record->sample;
    if (event->attr.exclude_kernel)
        sample.ip = 0; /* The encoder then takes the leaf from the user part. */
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
    if (record->type == PERF_RECORD_FORK) { /* The id has passed to a new thread. */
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
    uint64_t tid = read_field(&record->sample, offcpu->setup.event->offcpu.woken_tid);
    tid = map_get(&offcpu->tids, MAP_KEY(0, tid)) ?: offcpu->has_kernel_tids ? tid : 0;
    struct waiter *waiter = find_waiter(offcpu, (uint32_t)tid);
    if (waiter)
        waiter->wait.woken_ns = MIN(waiter->wait.woken_ns, record->time_ns);
}

void offcpu_note_gap(struct offcpu *offcpu, uint64_t start_ns, uint64_t end_ns)
{
    MAP_EACH (entry, &offcpu->waiters) {
        struct waiter *waiter = map_pointer(entry->value);
        if (waiter->has_exited)
            continue;
        /* A thread that was busy may have blocked for good, but has hardly waited all along. */
        if (!waiter->wait.is_open || elapsed(waiter->wait.start_ns, start_ns) < LONG_WAIT_NS) {
            close_wait(waiter);
            open_wait(waiter, end_ns, false);
        }
        waiter->wait.is_in_doubt = true;
    }
}

/* Dresses what the system knows as a sample of the event. */
static void hold_snapshot(struct offcpu *offcpu, struct waiter *waiter,
                          const struct wait_snapshot *snapshot)
{
    const struct perf_event_attr *attr = &offcpu->setup.event->attr;
    const struct arch *arch = offcpu->holder.host_arch;
    uint64_t chain[] = {PERF_CONTEXT_USER, snapshot->pc}, registers[64];
    struct record_sample sample = {.ip = snapshot->pc, .stack = snapshot->stack};
    if (!attr->exclude_callchain_user)
        sample.chain = cursor_over(chain, sizeof chain);
    if (arch && attr->sample_stack_user) {
        bool is_32_bit = !mappings_from(waiter->who.process.mappings, UINT32_MAX);
        sample.register_abi = is_32_bit ? PERF_SAMPLE_REGS_ABI_32 : PERF_SAMPLE_REGS_ABI_64;
        size_t count = 0;
        for (uint64_t mask = attr->sample_regs_user; mask; mask &= mask - 1) {
            unsigned number = arch->perf_registers[__builtin_ctzll(mask)];
            registers[count++] = number == ARCH_PC    ? snapshot->pc
                                 : number == arch->sp ? snapshot->sp
                                                      : RECORD_UNKNOWN_REGISTER;
        }
        sample.registers = cursor_over(registers, count * sizeof *registers);
    }
    hold_stack(offcpu, waiter, &sample, snapshot->time_ns);
}

/* The answer is newer than the records so far, so those that follow can still overrule it. */
static void inspect(struct offcpu *offcpu, struct waiter *waiter)
{
    struct system *system = offcpu->setup.system;
    struct wait *wait = &waiter->wait;
    uint32_t pid = waiter->who.process.pid, tid = waiter->who.thread.tid;
    struct wait_snapshot found;
    system->read_wait(system, pid, tid, offcpu->setup.event->attr.sample_stack_user, &found);
    bool was_in_doubt = wait->is_in_doubt;
    bool has_run = wait->inspected_ns ? found.run_count != wait->run_count : was_in_doubt;
    wait->inspected_ns = found.time_ns;
    wait->run_count = found.run_count;
    wait->is_in_doubt = false;
    bool is_blocked = found.state == THREAD_STATE_SLEEP || found.state == THREAD_STATE_IO;
    if (found.state == THREAD_STATE_NONE || (was_in_doubt ? !is_blocked : has_run)) {
        wait->void_ns = found.time_ns;
        return;
    }
    if (!is_blocked || (waiter->own.stack.size > 0 && !has_run))
        return;
    if (was_in_doubt) {
        wait->woken_ns = NEVER;
        wait->was_preempted = false;
    }
    refresh(offcpu, waiter, pid, tid);
    if (found.pc)
        hold_snapshot(offcpu, waiter, &found);
    waiter->own.taken_ns = found.time_ns;
    waiter->own.is_io = found.state == THREAD_STATE_IO;
}

static bool needs_inspection(const struct waiter *waiter, uint64_t time_ns, uint64_t min_length_ns)
{
    const struct wait *wait = &waiter->wait;
    if (!wait->is_open || wait->void_ns != NEVER ||
        elapsed(wait->start_ns, time_ns) < min_length_ns)
        return false;
    return wait->is_in_doubt ||
           (!wait->inspected_ns && waiter->own.stack.size == 0 && wait->woken_ns == NEVER) ||
           elapsed(wait->inspected_ns ?: wait->start_ns, time_ns) >= ROLL_CALL_INTERVAL_NS;
}

void offcpu_inspect(struct offcpu *offcpu, uint64_t time_ns)
{
    if (!offcpu->setup.system->read_wait)
        return;
    uint64_t *paid_ns = &offcpu->inspections_paid_ns;
    *paid_ns = MAX(*paid_ns, elapsed(NS_PER_S, time_ns));
    static const uint64_t min_lengths_ns[] = {LONG_WAIT_NS, SHORT_WAIT_NS};
    for (size_t i = 0; i < COUNT_OF(min_lengths_ns); i++) {
        MAP_EACH (entry, &offcpu->waiters) {
            if (*paid_ns >= time_ns)
                return;
            if (needs_inspection(map_pointer(entry->value), time_ns, min_lengths_ns[i])) {
                inspect(offcpu, map_pointer(entry->value));
                *paid_ns += INSPECTION_COST_NS;
            }
        }
    }
}

void offcpu_settle(struct offcpu *offcpu, uint64_t time_ns)
{
    uint64_t stale_ns = elapsed(STAND_IN_LIFE_NS, time_ns);
    AUTO_FREE ARRAY(struct waiter *) unused = {0};
    MAP_EACH (entry, &offcpu->waiters) {
        struct waiter *waiter = map_pointer(entry->value);
        if (waiter->wait.is_open && waiter->wait.void_ns <= time_ns)
            close_wait(waiter);
        if (waiter->wait.is_open)
            count_wait(waiter, time_ns);
        pass_on(offcpu, waiter, &waiter->own);
        settle_stand_ins(offcpu, waiter, stale_ns);
        if (waiter->has_exited || (!waiter->wait.is_open && waiter->seen_ns < stale_ns))
            ARRAY_PUSH(unused, waiter);
    }
    ARRAY_EACH (waiter, unused)
        remove_waiter(offcpu, *waiter);
}
