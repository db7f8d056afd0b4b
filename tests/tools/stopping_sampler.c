/* ORACLE_OUTPUT=FILE ORACLE_POINTS=N ORACLE_SEED=N stack_oracle [AGENT OPTIONS] -p PID[,PID...]
 *
 * stack_oracle is farstack-agent with this file in place of its sampler. It stops a thread at each
 * of its samples, so that the true stack can be found for the very state that the kernel sampled.
 *
 * Every thread is traced with ptrace, and has a perf event of its own with the agent's attributes.
 * The event takes one sample after a random amount of CPU time, and sends the thread SIGSTOP, which
 * arrives before the thread runs another instruction of its own. The waits are exponentially
 * distributed, so each moment of CPU time is equally likely to become a point, however short-lived
 * its thread is.
 *
 * The sample goes into the agent's pipeline unchanged, but its thread is first renamed to the
 * point's number, by which a test finds it in the database. The true stack becomes a line of the
 * output, leaf first and with tabs between the fields:
 *
 *     NUMBER  ROOT_DEPTH  cfi|run  PATH  FILE_OFFSET  OFFSET_IN_FUNCTION  PATH ...
 *
 * ROOT_DEPTH is described in cfi_walk.h. "run" means that the thread had to run to show a caller.
 * OFFSET_IN_FUNCTION is 0 outside Go programs. After N points, the tool logs that and waits for the
 * processes to exit. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/perf/sampler.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"
#include "tests/tools/true_stack.h"

#define RING_BYTES (128 * KIB)
/* A thread may use this much CPU time to show its callers. Some functions never return. */
#define RUN_LIMIT_NS (300 * NS_PER_MS)

struct traced_thread {
    struct tracee tracee;
    struct ring ring; /* Its fd is the thread's event, or -1. */
    bool is_armed;    /* The event has yet to take its one sample. */
    uint64_t point;   /* The number of the point whose stack is being found, or 0. */
    struct true_stack truth;
};

struct sampler {
    struct streams *streams;
    struct pipeline *pipeline;
    pthread_t thread;
    pthread_barrier_t attached;
    ARRAY(struct traced_thread *) threads;
    struct buffer scratch;
    FILE *out;
    uint64_t wanted_points, started_points, finished_points;
    unsigned short random_state[3];
};

static void require(bool condition, const char *what)
{
    if (!condition) {
        log_error("%s: %s", what, strerror(errno));
        _exit(1);
    }
}

static const struct perf_event_attr *sample_attr(const struct sampler *sampler)
{
    return &sampler->streams->all.items[0].attr;
}

static void read_metadata(struct sampler *sampler)
{
    struct stream *stream = streams_metadata(sampler->streams);
    ARRAY_EACH (ring, stream->rings) {
        for (ring_snapshot(ring); !ring_is_empty(ring);) {
            struct cursor bytes = ring_front(ring, &sampler->scratch);
            struct record record;
            if (record_parse(&stream->attr, bytes, &record))
                pipeline_add_metadata(sampler->pipeline, &record);
            ring_pop(ring, bytes);
        }
    }
}

static void sample_after(struct traced_thread *thread, uint64_t cpu_ns)
{
    ioctl(thread->ring.fd, PERF_EVENT_IOC_PERIOD, &cpu_ns);
    if (!thread->is_armed)
        ioctl(thread->ring.fd, PERF_EVENT_IOC_REFRESH, 1);
    thread->is_armed = true;
}

static void schedule_point(struct sampler *sampler, struct traced_thread *thread)
{
    double mean_ns = (double)NS_PER_S / (double)sample_attr(sampler)->sample_freq;
    if (sampler->finished_points < sampler->wanted_points)
        sample_after(thread, 1 + (uint64_t)(-mean_ns * log(1 - erand48(sampler->random_state))));
}

static void open_event(const struct sampler *sampler, struct traced_thread *thread)
{
    struct perf_event_attr attr = *sample_attr(sampler);
    attr.inherit = attr.freq = false;
    attr.sample_period = RUN_LIMIT_NS;
    AUTO_CLOSE fd = perf_open(&attr, thread->tracee.tid, -1, 0);
    if (fd < 0 && errno == ESRCH)
        return;
    require(fd >= 0, "opening a thread's event");
    size_t page_bytes = (size_t)getpagesize();
    void *memory = mmap(NULL, page_bytes + RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(memory != MAP_FAILED, "mapping a thread's ring");
    require(fcntl(fd, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, thread->tracee.tid}) == 0 &&
                fcntl(fd, F_SETSIG, SIGSTOP) == 0 && fcntl(fd, F_SETFL, O_ASYNC) == 0,
            "making an event stop its thread");
    thread->ring = (struct ring){.fd = file_take(&fd), .control = memory, .size = RING_BYTES};
    thread->ring.data = (uint8_t *)memory + page_bytes;
}

static struct traced_thread *find_or_add_thread(struct sampler *sampler, pid_t tid)
{
    ARRAY_EACH (thread, sampler->threads)
        if ((*thread)->tracee.tid == tid)
            return *thread;
    struct traced_thread *thread = NEW(struct traced_thread);
    *thread = (struct traced_thread){.tracee.tid = tid, .ring.fd = -1};
    true_stack_init(&thread->truth, &thread->tracee);
    open_event(sampler, thread);
    schedule_point(sampler, thread);
    ARRAY_PUSH(sampler->threads, thread);
    return thread;
}

static void finish_point(struct sampler *sampler, struct traced_thread *thread)
{
    const struct true_stack *truth = &thread->truth;
    fprintf(sampler->out, "%" PRIu64 "\t%zu\t%s", thread->point, truth->stack.root_depth,
            truth->has_run ? "run" : "cfi");
    ARRAY_EACH (frame, truth->stack.frames) {
        const struct code_mapping *mapping = cfi_walker_find(&truth->walker, frame->pc);
        fprintf(sampler->out, "\t%s\t%" PRIu64 "\t%" PRIu64, mapping ? mapping->path : "[unknown]",
                mapping ? frame->pc - mapping->start + mapping->file_offset : 0,
                go_offset_in_function(&truth->walker.go, frame->pc));
    }
    fputc('\n', sampler->out);
    if (++sampler->finished_points == sampler->wanted_points)
        log_info("took all points");
    thread->point = 0;
    tracee_set_breakpoints(&thread->tracee, NULL, 0);
    schedule_point(sampler, thread);
}

static void remove_thread(struct sampler *sampler, struct traced_thread *thread)
{
    if (thread->point)
        finish_point(sampler, thread);
    if (thread->ring.fd >= 0)
        ring_deinit(&thread->ring);
    true_stack_deinit(&thread->truth);
    ARRAY_EACH (slot, sampler->threads)
        if (*slot == thread)
            *slot = sampler->threads.items[--sampler->threads.count];
    free(thread);
}

/* Returns the thread as the sample saw it. */
static struct tracee sampled_state(const struct sampler *sampler, const struct tracee *stopped,
                                   const struct record_sample *sample)
{
    struct tracee sampled = *stopped;
    struct user_regs_struct *r = &sampled.registers;
    unsigned long long *by_perf_number[] = {
        &r->rax, &r->rbx,    &r->rcx, &r->rdx, &r->rsi, &r->rdi, &r->rbp, &r->rsp,
        &r->rip, &r->eflags, &r->cs,  &r->ss,  &r->ds,  &r->es,  &r->fs,  &r->gs,
        &r->r8,  &r->r9,     &r->r10, &r->r11, &r->r12, &r->r13, &r->r14, &r->r15};
    struct cursor values = sample->registers;
    for (size_t i = 0; i < COUNT_OF(by_perf_number) && values.left > 0; i++)
        if (sample_attr(sampler)->sample_regs_user >> i & 1)
            *by_perf_number[i] = cursor_u64(&values);
    sampled.stack_copy = sample->stack;
    return sampled;
}

static void start_point(struct sampler *sampler, struct traced_thread *thread,
                        const struct record *record)
{
    thread->point = ++sampler->started_points;
    AUTO_FREE char *name = string_format("%" PRIu64, thread->point);
    pipeline_add_metadata(sampler->pipeline, &(struct record){.type = PERF_RECORD_COMM,
                                                              .pid = record->pid,
                                                              .tid = record->tid,
                                                              .time_ns = record->time_ns,
                                                              .comm = name});
    pipeline_add_sample(sampler->pipeline, 0, record);

    /* The kernel changes the registers itself when it enters or leaves a signal handler. The stack
     * is then walked from the sample, and running the thread would show nothing about it. */
    struct tracee stopped = thread->tracee;
    struct tracee sampled = sampled_state(sampler, &stopped, &record->sample);
    if (sampled.registers.rip != stopped.registers.rip ||
        sampled.registers.rsp != stopped.registers.rsp) {
        thread->tracee = sampled;
        true_stack_begin(&thread->truth);
        cfi_walk(&thread->truth.walker, &thread->truth.stack);
        thread->tracee = stopped;
        finish_point(sampler, thread);
        return;
    }
    true_stack_begin(&thread->truth);
    if (true_stack_advance(&thread->truth))
        sample_after(thread, RUN_LIMIT_NS);
    else
        finish_point(sampler, thread);
}

/* A sample starts a point, or ends one whose thread has run for too long. A sample from within
 * execve is not a point, because the stack that it belongs to is gone. */
static void take_sample(struct sampler *sampler, struct traced_thread *thread, bool is_after_exec)
{
    if (thread->ring.fd < 0)
        return;
    for (ring_snapshot(&thread->ring); !ring_is_empty(&thread->ring);) {
        struct cursor bytes = ring_front(&thread->ring, &sampler->scratch);
        struct record record;
        if (record_parse(sample_attr(sampler), bytes, &record) &&
            record.type == PERF_RECORD_SAMPLE) {
            thread->is_armed = false;
            if (thread->point) {
                true_stack_give_up(&thread->truth);
                finish_point(sampler, thread);
            } else if (is_after_exec || sampler->finished_points >= sampler->wanted_points) {
                schedule_point(sampler, thread);
            } else {
                start_point(sampler, thread, &record);
            }
        }
        ring_pop(&thread->ring, bytes);
    }
}

static void handle_stop(struct sampler *sampler, struct traced_thread *thread, int status)
{
    int event = status >> 16;
    siginfo_t signal = {0};
    if (!tracee_read_registers(&thread->tracee) ||
        (!event && ptrace(PTRACE_GETSIGINFO, thread->tracee.tid, NULL, &signal) != 0))
        return;
    bool is_our_trap =
        signal.si_signo == SIGTRAP && signal.si_code > 0 && signal.si_code != SI_KERNEL;
    int delivered = is_our_trap || signal.si_signo == SIGSTOP ? 0 : signal.si_signo;

    if (thread->point &&
        (event == PTRACE_EVENT_EXEC || (is_our_trap && !true_stack_advance(&thread->truth))))
        finish_point(sampler, thread);
    take_sample(sampler, thread, event == PTRACE_EVENT_EXEC);
    if (thread->point && delivered)
        true_stack_await_handler(&thread->truth);
    tracee_resume(&thread->tracee, thread->point && thread->truth.is_single_step, delivered);
}

static void attach(struct sampler *sampler)
{
    long options = PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK |
                   PTRACE_O_TRACEEXEC | PTRACE_O_TRACEEXIT | PTRACE_O_EXITKILL;
    stream_set_enabled(streams_metadata(sampler->streams), true);
    ARRAY_EACH (pid, sampler->streams->target->pids.list) {
        pipeline_load_process(sampler->pipeline, *pid);
        SCOPED(pids) tids = {0};
        procfs_list_threads(*pid, &tids);
        ARRAY_EACH (tid, tids.list) {
            if (ptrace(PTRACE_SEIZE, *tid, NULL, options) == 0)
                find_or_add_thread(sampler, (pid_t)*tid);
            else
                log_warning("cannot trace thread %u: %s", *tid, strerror(errno));
        }
    }
}

static void *trace(void *context)
{
    struct sampler *sampler = context;
    attach(sampler);
    pthread_barrier_wait(&sampler->attached);
    int status;
    for (pid_t tid; (tid = TEMP_FAILURE_RETRY(waitpid(-1, &status, __WALL))) > 0;) {
        struct traced_thread *thread = find_or_add_thread(sampler, tid);
        read_metadata(sampler);
        if (WIFSTOPPED(status))
            handle_stop(sampler, thread, status);
        else
            remove_thread(sampler, thread);
    }
    return NULL;
}

static const char *setting(const char *name)
{
    errno = EINVAL;
    require(getenv(name), name);
    return getenv(name);
}

struct sampler *sampler_start(struct streams *streams, struct pipeline *pipeline,
                              struct runtimes *runtimes, struct boost_queue *boosts,
                              bool reads_environments, struct error *err)
{
    (void)runtimes, (void)boosts, (void)reads_environments;
    if (streams->target->kind != TARGET_PROCESSES) {
        error_set(err, ERROR_USAGE, "name the processes with -p");
        return NULL;
    }
    uint64_t seed = strtoull(setting("ORACLE_SEED"), NULL, 10);
    struct sampler *sampler = NEW(struct sampler);
    *sampler = (struct sampler){.streams = streams,
                                .pipeline = pipeline,
                                .out = fopen(setting("ORACLE_OUTPUT"), "we"),
                                .random_state = {0x330e, (uint16_t)seed, (uint16_t)(seed >> 16)}};
    require(sampler->out, "creating the output");
    setlinebuf(sampler->out); /* A test watches the file for progress. */
    sampler->wanted_points = strtoull(setting("ORACLE_POINTS"), NULL, 10);
    elf_version(EV_CURRENT);
    signal(SIGCHLD, SIG_DFL); /* Otherwise every stop would wake the agent's event loop. */
    pthread_barrier_init(&sampler->attached, NULL, 2);
    sampler->thread = thread_start("tracer", trace, sampler);
    pthread_barrier_wait(&sampler->attached);
    return sampler;
}

void sampler_stop(struct sampler *sampler)
{
    if (!sampler)
        return;
    pthread_join(sampler->thread, NULL);
    while (sampler->threads.count > 0)
        remove_thread(sampler, sampler->threads.items[--sampler->threads.count]);
    require(fclose(sampler->out) == 0, "writing the output");
    ARRAY_FREE(sampler->threads);
    buffer_deinit(&sampler->scratch);
    free(sampler);
}
