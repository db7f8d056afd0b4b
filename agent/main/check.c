#include "agent/main/check.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/perf/streams.h"
#include "agent/process/capabilities.h"
#include "agent/process/kernel.h"
#include "agent/process/memory.h"
#include "agent/runtimes/runtimes.h"
#include "agent/runtimes/survey.h"
#include "agent/uplink/uplink.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

#define HOST_PID_NAMESPACE_INODE 0xeffffffcU /* The kernel's PROC_PID_INIT_INO. */

enum verdict {
    VERDICT_OK,
    VERDICT_WARNING, /* The agent would run, but would collect less than it could. */
    VERDICT_FAILED,
};

struct check {
    struct config *config;
    struct binaries *binaries;
    struct runtimes *runtimes;
    unsigned failures;
};

PRINTF_LIKE(4)
static void report(struct check *check, enum verdict verdict, const char *topic, const char *format,
                   ...)
{
    static const char *const words[] = {"ok", "warning", "FAILED"};
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    SCOPED_BUFFER printable = {0};
    text_append_printable(&printable, text); /* The text may quote a message from a collector. */
    printf("%-8s %s: %s\n", words[verdict], topic, buffer_string(&printable));
    fflush(stdout);
    check->failures += verdict == VERDICT_FAILED;
}

/* The check usually runs as root, but an agent for a host or a cgroup usually does not. A check
 * with only some capabilities, as in a container, already runs as that agent will. */
static void check_perf_access(struct check *check)
{
    if (perf_needs_sys_admin() && capability_is_held(CAP_SYS_MODULE) && !check->config->command &&
        !target_follows_tasks(&check->config->target))
        report(check, VERDICT_WARNING, "kernel",
               "kernel.perf_event_paranoid is above 2, so this check can sample, but the "
               "farstack-agent service cannot; set it to 2 in /etc/sysctl.d/, or grant the service "
               "CAP_SYS_ADMIN");
    else
        report(check, VERDICT_OK, "kernel", "perf events are available");
}

/* Checks whether kernel frames are available. If not, it restricts the events to user code, as a
 * real run would, so that the remaining checks are realistic. */
static void check_kernel_frames(struct check *check, const struct perf_features *features)
{
    SCOPED(kernel_map) kernel = {0};
    if (features->kernel_samples && kernel_map_init(&kernel, check->binaries)) {
        report(check, VERDICT_OK, "kernel frames", "they can be sampled and named");
        return;
    }
    bool is_needed = perf_exclude_kernel(&check->config->plan) != NULL;
    AUTO_FREE char *reason = perf_explain_user_only(features);
    report(check, is_needed ? VERDICT_FAILED : VERDICT_WARNING, "kernel frames", "%s", reason);
}

static void check_walked_events(struct check *check, const struct streams *streams)
{
    ARRAY_EACH (event, check->config->plan.events) {
        bool is_refused = false;
        ARRAY_EACH (stream, streams->all)
            is_refused |= stream->event == event && stream->lacks_walker;
        if (is_refused || (event->attr.type == PERF_TYPE_TRACEPOINT && !event->is_offcpu))
            report(check, VERDICT_WARNING, "events",
                   "%s shows only native frames of interpreters, because %s", event->name,
                   is_refused ? "the kernel refuses the BPF program on it" : "it is a tracepoint");
    }
}

/* Opens the events on the target without enabling them. If the target is a command, the command is
 * not started, and the events are opened on the agent itself. */
static void check_events(struct check *check, const struct perf_features *features)
{
    struct config *config = check->config;
    if (config->command)
        ARRAY_PUSH(config->target.pids.list, (uint32_t)getpid());
    SCOPED(streams) streams = {0};
    struct error err;
    if (!streams_open(&streams, &config->plan, &config->target, features,
                      runtimes_program_fd(check->runtimes), &err)) {
        report(check, VERDICT_FAILED, "events", "%s", err.text);
        return;
    }
    for (size_t i = 0; i < config->plan.events.count; i++) {
        const struct stream *stream = &streams.all.items[i];
        if (stream->event->is_offcpu && offcpu_limitation(stream->event))
            report(check, VERDICT_WARNING, "events", "%s: %s", stream->event->name,
                   offcpu_limitation(stream->event));
        else if (stream->attr.sample_stack_user < stream->event->attr.sample_stack_user)
            report(check, VERDICT_WARNING, "events",
                   "%s gets only %u bytes of each stack; grant CAP_IPC_LOCK, or use fewer events",
                   stream->event->name, stream->attr.sample_stack_user);
        else
            report(check, VERDICT_OK, "events", "%s can be sampled on %zu CPUs",
                   stream->event->name, stream->rings.count);
    }
    if (streams.walker_fd >= 0)
        check_walked_events(check, &streams);
    const char *stack_problem = process_memory_stack_problem(&config->plan);
    if (stack_problem)
        report(check, VERDICT_WARNING, "stacks", "%s", stack_problem);
}

static void report_runtime(struct check *check, const struct surveyed_runtime *found)
{
    SCOPED_BUFFER what = {0};
    buffer_printf(&what, "%s%s%s in %s", found->runtime->name, *found->build.version ? " " : "",
                  found->build.version, found->path);
    if (found->process_count > 0)
        buffer_printf(&what, " (%u %s)", found->process_count,
                      found->process_count == 1 ? "process" : "processes");
    const char *name = buffer_string(&what);
    if (!(check->config->plan.languages & 1U << found->runtime->language))
        report(check, VERDICT_OK, "runtimes", "%s is left out by --runtimes", name);
    else if (*found->build.problem)
        report(check, VERDICT_WARNING, "runtimes", "%s shows only native frames: %s", name,
               found->build.problem);
    else if (runtimes_problem(check->runtimes))
        report(check, VERDICT_WARNING, "runtimes", "%s shows only native frames without BPF", name);
    else if (found->build.is_incomplete && found->has_closed_memory)
        report(check, VERDICT_WARNING, "runtimes",
               "%s shows only native frames; grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH", name);
    else if (found->build.is_incomplete)
        report(check, VERDICT_OK, "runtimes",
               "%s describes itself only as it runs; check it then with -p", name);
    else if (found->has_closed_memory)
        report(check, VERDICT_WARNING, "runtimes",
               "%s shows its functions, but not those on absent pages or of threads that already "
               "wait; grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH",
               name);
    else
        report(check, VERDICT_OK, "runtimes", "%s shows its functions", name);
}

static void check_runtimes(struct check *check)
{
    const struct config *config = check->config;
    const char *problem = runtimes_problem(check->runtimes);
    if (!config->plan.languages)
        report(check, VERDICT_OK, "runtimes",
               "only native frames are shown; --runtimes auto adds those of interpreters");
    else if (problem)
        report(check, VERDICT_WARNING, "runtimes", "interpreters' frames cannot be read: %s",
               problem);
    else
        report(check, VERDICT_OK, "runtimes", "interpreters' frames can be read");

    SCOPED(survey) survey = {0};
    if (config->command) {
        survey_command(&survey, config->command[0]);
    } else {
        SCOPED(pids) pids = {0};
        target_list_processes(&config->target, &pids);
        survey_processes(&survey, &pids);
    }
    ARRAY_EACH (found, survey.runtimes)
        report_runtime(check, found);
    if (config->command && config->plan.languages && survey.runtimes.count == 0)
        report(check, VERDICT_OK, "runtimes",
               "%s has none built in; any that it starts, or loads as java does, is found later",
               config->command[0]);
}

static void check_other_processes(struct check *check)
{
    if (!capability_is_held(CAP_SYS_PTRACE) ||
        !(capability_is_held(CAP_DAC_READ_SEARCH) || capability_is_held(CAP_DAC_OVERRIDE)))
        report(check, VERDICT_FAILED, "processes",
               "other users' binaries cannot be read, so their stacks would have no names; grant "
               "CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH");
    else if (!capability_is_held(CAP_CHECKPOINT_RESTORE) && !capability_is_held(CAP_SYS_ADMIN))
        report(
            check, VERDICT_WARNING, "processes",
            "libraries that an upgrade has replaced cannot be read; grant CAP_CHECKPOINT_RESTORE");
    else
        report(check, VERDICT_OK, "processes", "every user's binaries can be read");

    struct stat namespace;
    if (stat("/proc/self/ns/pid", &namespace) == 0 && namespace.st_ino != HOST_PID_NAMESPACE_INODE)
        report(check, VERDICT_WARNING, "processes",
               "only those in this PID namespace are seen; give a container --pid=host, or a pod "
               "hostPID");
}

/* Checks the spool directory without creating or locking it. A running agent may hold the lock, and
 * a directory that root created during a check would be unusable for the service's user. */
static void check_spool(struct check *check, const char *path)
{
    AUTO_FREE char *copy = string_copy(path);
    char *existing = copy;
    while (access(existing, F_OK) != 0 && errno == ENOENT && strlen(existing) > 1)
        existing = dirname(existing);
    AUTO_FREE char *as_directory = string_format("%s/", existing);
    if (faccessat(AT_FDCWD, as_directory, W_OK | X_OK, AT_EACCESS) == 0)
        report(check, VERDICT_OK, "spool", "%s can be written", path);
    else
        report(check, VERDICT_FAILED, "spool",
               "%s: %s; give --spool a directory that this user can write to", existing,
               strerror(errno));
}

static void end_loop(void *base)
{
    event_base_loopbreak(base);
}

/* Connects to one collector. Each is checked separately, because a real run would stop at the first
 * that works and so hide a broken standby. */
static void check_collector(struct check *check, char *const *address)
{
    struct event_base *base = event_base_new();
    if (!base) {
        report(check, VERDICT_FAILED, "collector", "cannot start an event loop; raise 'ulimit -n'");
        return;
    }
    OWNED(spool) spool = spool_create(check->config->spool_bytes);
    struct uplink_setup setup = {.base = base, .spool = spool, .binaries = check->binaries};
    setup.route = (struct route){address, 1, .host = check->config->plan.host ?: ""};
    setup.credentials = &check->config->credentials;
    setup.on_progress = setup.on_attempt = end_loop;
    setup.context = base;
    struct uplink *uplink = uplink_create(&setup);
    event_base_dispatch(base);
    const char *problem = uplink_status(uplink).problem;
    if (*problem)
        report(check, VERDICT_FAILED, "collector",
               "%s; check --collector, and that farstack-collector runs and admits this agent",
               problem);
    else
        report(check, VERDICT_OK, "collector", "%s accepts this agent", *address);
    uplink_destroy(uplink);
    event_base_free(base);
}

int check_agent(struct config *config)
{
    struct check check = {.config = config, .binaries = binaries_create(false)};
    signal(SIGPIPE, SIG_IGN);
    if (!config->logs_details) /* The warnings of a normal run would repeat the findings. */
        log_set_level(LOG_LEVEL_ERROR);
    struct perf_features features;
    struct error err;
    if (!config->import.path && perf_probe(&features, &err)) {
        check_perf_access(&check);
        check_kernel_frames(&check, &features);
        streams_raise_limits();
        check.runtimes = runtimes_create(&config->plan, check.binaries);
        check_events(&check, &features);
        check_runtimes(&check);
    } else if (!config->import.path) {
        report(&check, VERDICT_FAILED, "kernel", "%s", err.text);
    }
    if (!config->import.path && !target_follows_tasks(&config->target))
        check_other_processes(&check);
    if (config->spool_path)
        check_spool(&check, config->spool_path);
    ARRAY_EACH (address, config->collectors)
        check_collector(&check, address);
    runtimes_destroy(check.runtimes);
    binaries_destroy(check.binaries);
    if (check.failures > 0)
        log_error("%u of the checks failed", check.failures);
    return check.failures > 0;
}
