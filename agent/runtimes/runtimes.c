#include "agent/runtimes/runtimes.h"

#include <sys/random.h>

#include "agent/runtimes/found_runtimes.h"
#include "agent/runtimes/pending_walks.h"
#include "agent/runtimes/walk_names.h"
#include "agent/runtimes/walker.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/wire/pack.h"

#define MIN_RING_BYTES (512 * KIB)
#define MAX_RING_BYTES (16 * MIB)
#define TYPICAL_WALK_BYTES (4 * KIB)
#define GUESSED_HZ 1000 /* The rate assumed for an event with a fixed period. */
#define MAX_WARNINGS 256
#define MIN_WALK_WAIT_NS 1000000
#define WALK_POLL_NS 50000

struct runtimes {
    struct process_observer observer;
    const struct plan *plan;
    struct binaries *binaries;
    struct walker *walker; /* NULL if it is not wanted or could not be loaded. */
    struct error failure;
    struct map processes; /* By pid, a struct process_runtimes. */
    struct pending_walks pending;
    struct walk_names names;
    ARRAY(struct binary *) sampled; /* References to the binaries that the next batch reports. */
    struct map warnings;            /* The set of those that have been logged. */
    struct buffer frames;
};

static void add_record(void *context, struct cursor record)
{
    struct runtimes *runtimes = context;
    struct cursor head = record;
    if (cursor_u32(&head) == WALK_RECORD_FUNCTION)
        walk_names_add_function(&runtimes->names, record);
    else
        pending_walks_add(&runtimes->pending, record);
}

/* Returns why a runtime's frames are not read, or NULL. */
static const char *find_problem(const struct runtimes *runtimes, const struct found_runtime *found)
{
    if (!(runtimes->plan->languages & 1U << found->runtime->language))
        return "--runtimes leaves it out; use --runtimes auto";
    if (*found->build.problem)
        return found->build.problem;
    return runtimes_problem(runtimes);
}

/* Tells the walker what a process now holds. It had `former_count` runtimes. */
static void update_walker(struct runtimes *runtimes, uint32_t pid, struct process_runtimes *held,
                          size_t former_count)
{
    if (!runtimes->walker)
        return;
    unsigned slot = 0;
    bool is_left_out = false, is_waiting = false;
    for (size_t i = 0; i < held->count; i++) {
        const struct found_runtime *found = held->list[i].binary->runtime;
        if (found->build.is_incomplete && !find_problem(runtimes, found))
            is_waiting |= !loaded_runtime_complete(&held->list[i], pid);
        if (found->build.is_incomplete || find_problem(runtimes, found))
            continue;
        struct walk_target target = loaded_runtime_target(&held->list[i]);
        is_left_out |= !walker_set_target(runtimes->walker, pid, slot++, &target);
    }
    held->is_left_out = is_left_out;
    held->is_waiting = is_waiting;
    for (; slot < former_count; slot++)
        walker_set_target(runtimes->walker, pid, slot, NULL);
}

static struct process_runtimes *held_by(const struct runtimes *runtimes,
                                        const struct process *process)
{
    struct process_runtimes *held = map_get_pointer(&runtimes->processes, MAP_KEY(0, process->pid));
    return held && held->instance == process->instance ? held : NULL;
}

static void on_end(struct process_observer *observer, const struct process *process)
{
    struct runtimes *runtimes = (struct runtimes *)observer;
    AUTO_FREE struct process_runtimes *held = held_by(runtimes, process);
    if (!held)
        return;
    size_t former_count = held->count;
    process_runtimes_deinit(held);
    update_walker(runtimes, process->pid, held, former_count);
    map_remove(&runtimes->processes, MAP_KEY(0, process->pid));
}

static struct process_runtimes *add_process(struct runtimes *runtimes,
                                            const struct process *process)
{
    struct process_runtimes *held = NEW(struct process_runtimes);
    held->instance = process->instance;
    map_put_pointer(&runtimes->processes, MAP_KEY(0, process->pid), held);
    return held;
}

static void on_mapping(struct process_observer *observer, const struct process *process,
                       const struct mapping *mapping)
{
    struct runtimes *runtimes = (struct runtimes *)observer;
    struct process_runtimes *held = held_by(runtimes, process);
    bool has_runtime = mapping->binary && found_runtime_in(runtimes->binaries, mapping->binary);
    if (has_runtime && !held)
        held = add_process(runtimes, process);
    if (!held)
        return;
    size_t former_count = held->count;
    if ((has_runtime && process_runtimes_add(held, process, mapping)) || held->is_waiting)
        update_walker(runtimes, process->pid, held, former_count);
}

static void on_fork(struct process_observer *observer, const struct process *parent,
                    const struct process *child)
{
    struct runtimes *runtimes = (struct runtimes *)observer;
    const struct process_runtimes *inherited = held_by(runtimes, parent);
    if (!inherited)
        return;
    struct process_runtimes *held = add_process(runtimes, child);
    for (; held->count < inherited->count; held->count++) {
        held->list[held->count] = inherited->list[held->count];
        binary_hold(held->list[held->count].binary);
    }
    update_walker(runtimes, child->pid, held, 0);
}

/* Like a ring of samples, the walker's ring holds about a quarter of a second. It cannot grow, so
 * it also holds a sixteenth of a second at the highest rate of a boost. */
static size_t choose_ring_bytes(const struct plan *plan)
{
    uint64_t hz = 0;
    ARRAY_EACH (event, plan->events) {
        if (event->is_offcpu)
            hz += MAX(event->offcpu.budget_hz, GUESSED_HZ);
        else if (event->attr.freq)
            hz += event->attr.sample_freq;
        else
            hz += event_is_clock(&event->attr) ? NS_PER_S / event->attr.sample_period : GUESSED_HZ;
    }
    hz = MAX(hz, plan->max_boost_hz / 4);
    size_t size = MIN_RING_BYTES;
    while (size < MAX_RING_BYTES && size < hz * plan->cpu_count * TYPICAL_WALK_BYTES / 4)
        size *= 2;
    return size;
}

struct runtimes *runtimes_create(const struct plan *plan, struct binaries *binaries)
{
    struct runtimes *runtimes = NEW(struct runtimes);
    *runtimes = (struct runtimes){{on_mapping, on_fork, on_end}, plan, binaries};
    if (getrandom(&runtimes->names.seed, sizeof runtimes->names.seed, 0) < 0)
        error_errno(&runtimes->failure, "reading random bytes");
    else if (plan->languages)
        runtimes->walker = walker_create(choose_ring_bytes(plan), runtimes->names.seed, add_record,
                                         runtimes, &runtimes->failure);
    return runtimes;
}

void runtimes_destroy(struct runtimes *runtimes)
{
    if (!runtimes)
        return;
    walker_destroy(runtimes->walker);
    MAP_EACH (entry, &runtimes->processes) {
        process_runtimes_deinit(map_pointer(entry->value));
        free(map_pointer(entry->value));
    }
    map_deinit(&runtimes->processes);
    pending_walks_deinit(&runtimes->pending);
    walk_names_deinit(&runtimes->names);
    ARRAY_EACH (binary, runtimes->sampled)
        binary_release(*binary);
    ARRAY_FREE(runtimes->sampled);
    map_deinit(&runtimes->warnings);
    buffer_deinit(&runtimes->frames);
    free(runtimes);
}

const char *runtimes_problem(const struct runtimes *runtimes)
{
    return runtimes->failure.kind == ERROR_NONE ? NULL : runtimes->failure.text;
}

int runtimes_program_fd(const struct runtimes *runtimes)
{
    return runtimes->walker ? walker_program_fd(runtimes->walker) : -1;
}

int runtimes_poll_fd(const struct runtimes *runtimes)
{
    return runtimes->walker ? walker_poll_fd(runtimes->walker) : -1;
}

uint64_t runtimes_walk_ns(const struct runtimes *runtimes)
{
    return runtimes->pending.typical_ns;
}

struct process_observer *runtimes_observer(struct runtimes *runtimes)
{
    return &runtimes->observer;
}

struct functions *runtimes_functions(struct runtimes *runtimes)
{
    return &runtimes->names.functions;
}

void runtimes_read(struct runtimes *runtimes)
{
    if (runtimes->walker)
        walker_read(runtimes->walker);
}

void runtimes_advance(struct runtimes *runtimes, uint64_t time_ns)
{
    pending_walks_expire(&runtimes->pending, time_ns);
    if (functions_age(&runtimes->names.functions, time_ns) && runtimes->walker)
        walker_forget_functions(runtimes->walker);
}

static void warn_once(struct runtimes *runtimes, const struct binary *binary, const char *problem)
{
    const struct found_runtime *found = binary->runtime;
    struct map_key key = map_key_extend(map_key_of_string(problem), found->runtime->language);
    if (runtimes->warnings.count == MAX_WARNINGS || map_get(&runtimes->warnings, key))
        return;
    map_put(&runtimes->warnings, key, true);
    log_write(runtimes->plan->languages & 1U << found->runtime->language ? LOG_LEVEL_WARNING
                                                                         : LOG_LEVEL_INFO,
              "%s functions are not shown for %s, only native frames: %s", found->runtime->name,
              binary->name, problem);
}

/* Counts a sample for the next batch's report. */
static void count_sample(struct runtimes *runtimes, const struct process_runtimes *held,
                         struct binary *binary, bool is_read)
{
    struct found_runtime *found = binary->runtime;
    if (found->samples == 0) {
        if (runtimes->sampled.count == WIRE_MAX_RUNTIMES)
            return;
        ARRAY_PUSH(runtimes->sampled, binary_hold(binary));
    }
    const char *problem = find_problem(runtimes, found);
    if (!problem && held->is_left_out)
        problem = "the host has more interpreter processes than the agent can follow";
    if (problem && !found->problem) {
        found->problem = problem;
        warn_once(runtimes, binary, problem);
    }
    found->samples++;
    found->unread_samples += !is_read || problem;
}

/* Takes the walk of a sample, and waits for it until wait_ns after the sample. */
static struct walk_record *take_walk(struct runtimes *runtimes, uint32_t tid, uint64_t time_ns,
                                     uint64_t wait_ns)
{
    struct walk_record *walk = pending_walks_take(&runtimes->pending, tid, time_ns);
    while (!walk && runtimes->walker) {
        bool is_overdue = !wait_ns || (uint64_t)clock_read_ns(CLOCK_MONOTONIC) >= time_ns + wait_ns;
        /* The ring cannot be read past a record that another CPU is still writing. */
        walker_read(runtimes->walker);
        walk = pending_walks_take(&runtimes->pending, tid, time_ns);
        if (walk || is_overdue)
            break;
        nanosleep(&(struct timespec){.tv_nsec = WALK_POLL_NS}, NULL);
    }
    return walk;
}

static struct cursor copied_frames(struct runtimes *runtimes, const struct thread *thread,
                                   uint64_t time_ns, uint64_t wait_ns)
{
    struct process_runtimes *held = held_by(runtimes, thread->process);
    if (!held)
        return (struct cursor){0};
    if (held->is_waiting)
        update_walker(runtimes, thread->process->pid, held, 0);
    struct walk_record *walk = take_walk(runtimes, thread->tid, time_ns, wait_ns);
    runtimes->frames.size = 0;
    for (const struct loaded_runtime *loaded = held->list; loaded < held->list + held->count;
         loaded++) {
        bool is_read = walk != NULL;
        if (walk && walk->target_id == loaded_runtime_id(loaded))
            is_read = walk_names_list(&runtimes->names, loaded, thread->process->pid, walk,
                                      &runtimes->frames);
        count_sample(runtimes, held, loaded->binary, is_read);
    }
    return cursor_over(runtimes->frames.data, runtimes->frames.size);
}

struct cursor runtimes_sampled_frames(struct runtimes *runtimes, const struct thread *thread,
                                      uint64_t time_ns)
{
    return copied_frames(runtimes, thread, time_ns, 0);
}

/* The kernel writes this sample, and wakes the agent, before it runs the walk. */
struct cursor runtimes_switch_frames(struct runtimes *runtimes, const struct thread *thread,
                                     uint64_t time_ns)
{
    return copied_frames(runtimes, thread, time_ns,
                         MIN_WALK_WAIT_NS + 4 * runtimes_walk_ns(runtimes));
}

void runtimes_skip_tracepoint(struct runtimes *runtimes, const struct thread *thread)
{
    const struct process_runtimes *held = held_by(runtimes, thread->process);
    for (size_t i = 0; held && i < held->count; i++)
        if (!find_problem(runtimes, held->list[i].binary->runtime))
            warn_once(runtimes, held->list[i].binary,
                      "this holds for tracepoints; the other events and offcpu show them");
}

struct cursor runtimes_blocked_frames(struct runtimes *runtimes, const struct thread *thread,
                                      uint64_t pc, uint64_t sp)
{
    const struct process_runtimes *held = held_by(runtimes, thread->process);
    if (!held)
        return (struct cursor){0};
    runtimes->frames.size = 0;
    for (const struct loaded_runtime *loaded = held->list; loaded < held->list + held->count;
         loaded++) {
        const struct found_runtime *found = loaded->binary->runtime;
        bool is_read = !found->build.is_incomplete;
        if (is_read && runtimes->frames.size == 0 && !find_problem(runtimes, found))
            is_read = walk_names_list_blocked(&runtimes->names, loaded, thread, pc, sp,
                                              &runtimes->frames);
        count_sample(runtimes, held, loaded->binary, is_read);
    }
    return cursor_over(runtimes->frames.data, runtimes->frames.size);
}

void runtimes_pack_report(struct runtimes *runtimes, struct buffer *out)
{
    pack_string(out, "runtimes");
    pack_array(out, runtimes ? runtimes->sampled.count : 0);
    if (!runtimes)
        return;
    ARRAY_EACH (binary, runtimes->sampled) {
        struct found_runtime *found = (*binary)->runtime;
        pack_array(out, 6);
        pack_string(out, found->runtime->name);
        pack_string(out, found->build.version);
        pack_string(out, (*binary)->name);
        pack_string(out, TAKE(found->problem));
        pack_uint(out, found->samples);
        pack_uint(out, found->unread_samples);
        found->samples = found->unread_samples = 0;
        binary_release(*binary);
    }
    runtimes->sampled.count = 0;
}
