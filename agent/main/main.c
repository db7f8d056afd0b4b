/* Most runs use two threads. The sampler thread owns the pipeline, and adds finished batches to
 * the spool. The main thread runs the event loop, which handles signals, the command and the
 * uplink. For an import, the importer thread replaces the sampler thread and has its own pipeline.
 *
 * When sampling stops, the main thread takes over the pipeline and flushes the last batch. It then
 * keeps the loop running until check_finished finds that everything has been delivered, or that the
 * collector has made no progress for too long. */
#include <event2/thread.h>
#include <inttypes.h>
#include <signal.h>

#include "agent/main/check.h"
#include "agent/perf/command.h"
#include "agent/perf/sampler.h"
#include "agent/process/live_system.h"
#include "agent/process/memory.h"
#include "agent/uplink/uplink.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/net/service_manager.h"

enum {
    TICK_MS = 100,
    TARGET_POLL_MS = 500, /* Used only for a target that has no pidfd to wait on. */
    /* After sampling has ended, the agent waits this long for the collector to make progress. */
    DELIVERY_TIMEOUT_MS = 30000,
    TIMEOUT_AFTER_SIGNAL_MS = 5000, /* Replaces that timeout after SIGINT or SIGTERM. */
    /* These shorter timeouts apply when all remaining batches are on disk and none is in flight. */
    TIMEOUT_WITH_DISK_MS = 3000,
    TIMEOUT_WITH_DISK_AND_NO_COLLECTOR_MS = 500,
    COMMAND_GRACE_MS = 3000, /* The time between SIGTERM and SIGKILL. */
};

struct run {
    struct config *config;
    struct command command;
    struct binaries *binaries;
    struct live_system *system;
    struct runtimes *runtimes;
    struct streams streams;
    struct pipeline *pipeline;
    struct sampler *sampler;   /* NULL once sampling has ended. */
    struct importer *importer; /* NULL once the import has ended. */
    struct pipeline_totals imported;
    struct error import_failure;
    struct spool *spool;
    struct uplink *uplink;
    struct boost_queue *boosts; /* NULL for an import. */
    struct event_base *base;
    ARRAY(struct event *) events;
    struct event *tick;
    int target_fd; /* The pidfd that watch_target waits on, or -1. */

    int64_t stopped_ms, progress_ms; /* When sampling stopped, and when delivery last progressed. */
    int64_t timeout_ms;              /* How long delivery may go without progress. */
    unsigned signal_count;
};

static void end_import(struct run *run)
{
    if (!run->importer)
        return;
    importer_interrupt(run->importer);
    spool_stop_waiting(run->spool);
    importer_finish(run->importer, &run->imported, &run->import_failure);
    importer_destroy(TAKE(run->importer));
}

static void run_deinit(struct run *run)
{
    importer_destroy(run->importer);
    sampler_stop(run->sampler);
    command_deinit(&run->command);
    uplink_destroy(run->uplink);
    boost_queue_destroy(run->boosts);
    ARRAY_EACH (event, run->events)
        event_free(*event);
    ARRAY_FREE(run->events);
    if (run->base)
        event_base_free(run->base);
    file_close(&run->target_fd);
    pipeline_destroy(run->pipeline);
    spool_destroy(run->spool);
    streams_deinit(&run->streams);
    runtimes_destroy(run->runtimes);
    live_system_destroy(run->system);
    binaries_destroy(run->binaries);
}

static void deliver(void *context, struct batch *batch)
{
    struct run *run = context;
    if (run->config->import.path)
        spool_add_when_room(run->spool, batch);
    else
        spool_add(run->spool, batch);
    uplink_wake(run->uplink);
}

static void on_boost_answer(void *context)
{
    struct run *run = context;
    uplink_wake(run->uplink);
}

/* Has the event loop run the callback once, after the delay. Safe from any thread. */
static void call_later(struct run *run, int64_t delay_ms, event_callback_fn callback)
{
    struct timeval delay = clock_timeval(delay_ms);
    event_base_once(run->base, -1, EV_TIMEOUT, callback, run, &delay);
}

static void start_delivery_timeout(struct run *run)
{
    run->progress_ms = clock_monotonic_ms();
    uplink_hurry(run->uplink);
    struct timeval interval = clock_timeval(TICK_MS);
    evtimer_add(run->tick, &interval);
}

static void stop_sampling(struct run *run)
{
    if (!run->sampler)
        return;
    sampler_stop(TAKE(run->sampler));
    command_signal(&run->command, SIGTERM);
    pipeline_finish(run->pipeline);
    spool_flush(run->spool);
    start_delivery_timeout(run);
    run->stopped_ms = run->progress_ms;
}

/* Ends the event loop once there is nothing left to wait for, or the wait has timed out. */
static void check_finished(struct run *run)
{
    if (run->sampler)
        return;
    int64_t now_ms = clock_monotonic_ms();
    if (now_ms - run->stopped_ms >= COMMAND_GRACE_MS)
        command_signal(&run->command, SIGKILL);
    struct spool_status spool = spool_status(run->spool);
    struct uplink_status uplink = uplink_status(run->uplink);
    bool is_all_delivered = spool.batches == 0 && uplink.pending_uploads == 0;
    /* Time spent waiting for more of the recording does not count toward the delivery timeout. */
    if (run->importer && is_all_delivered)
        run->progress_ms = now_ms;

    bool is_rest_on_disk = !spool.unsaved_batches && !spool.in_flight && !uplink.pending_uploads;
    int64_t disk_timeout_ms =
        uplink.has_tried_all ? TIMEOUT_WITH_DISK_AND_NO_COLLECTOR_MS : TIMEOUT_WITH_DISK_MS;
    bool is_safe =
        is_all_delivered || (is_rest_on_disk && now_ms - run->progress_ms >= disk_timeout_ms);
    if ((is_safe && !run->command.pid && !run->importer) ||
        now_ms - run->progress_ms >= run->timeout_ms)
        event_base_loopbreak(run->base);
}

static void on_progress(void *context)
{
    struct run *run = context;
    run->progress_ms = clock_monotonic_ms();
    check_finished(run);
}

/* Stops sampling if the target has ended. Otherwise it schedules itself to check again. */
static void watch_target(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct run *run = context;
    struct target *target = &run->config->target;
    file_close(&run->target_fd);
    if (!run->sampler)
        return;
    if (target_has_ended(target)) {
        if (target->kind == TARGET_CGROUP)
            log_info("%s was removed; to follow a service across restarts, sample its parent",
                     target->cgroup_dir);
        stop_sampling(run);
        check_finished(run);
        return;
    }
    run->target_fd = target_open_pidfd(target);
    if (run->target_fd < 0)
        call_later(run, TARGET_POLL_MS, watch_target);
    else
        event_base_once(run->base, run->target_fd, EV_READ, watch_target, run, NULL);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct run *run = context;
    if (!run->sampler && !run->importer && clock_monotonic_ms() - run->stopped_ms >= 1000)
        log_progress("waiting for the collector to take %zu batches and %zu binaries",
                     spool_status(run->spool).batches, uplink_status(run->uplink).pending_uploads);
    check_finished(run);
}

static void on_duration(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    stop_sampling(context);
}

static void on_stop_signal(evutil_socket_t signal_number, short what, void *context)
{
    (void)signal_number, (void)what;
    struct run *run = context;
    /* A terminal and a wrapper script often both send a signal at once. So a second signal aborts
     * delivery only if it comes at least a second after sampling stopped. */
    if (run->signal_count++ > 0 && clock_monotonic_ms() - run->stopped_ms >= 1000)
        event_base_loopbreak(run->base);
    run->timeout_ms = TIMEOUT_AFTER_SIGNAL_MS;
    if (run->importer) {
        importer_interrupt(run->importer);
        run->stopped_ms = clock_monotonic_ms();
    }
    stop_sampling(run);
}

static void on_child(evutil_socket_t signal_number, short what, void *context)
{
    (void)signal_number, (void)what;
    struct run *run = context;
    if (!run->command.pid || !command_reap(&run->command))
        return;
    stop_sampling(run);
    check_finished(run);
}

static void on_import_done(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct run *run = context;
    end_import(run);
    run->stopped_ms = clock_monotonic_ms();
    check_finished(run);
}

/* The importer calls this on its own thread, so the work is passed to the event loop. */
static void announce_import_done(void *context)
{
    call_later(context, 0, on_import_done);
}

static void handle_signal(struct run *run, int signal_number, event_callback_fn callback)
{
    struct event *event = evsignal_new(run->base, signal_number, callback, run);
    ARRAY_PUSH(run->events, event);
    evsignal_add(event, NULL);
}

static bool start_loop(struct run *run, struct error *err)
{
    evthread_use_pthreads();
    run->base = event_base_new();
    if (!run->base)
        return error_errno(err, "starting the event loop");
    signal(SIGPIPE, SIG_IGN);
    handle_signal(run, SIGINT, on_stop_signal);
    handle_signal(run, SIGTERM, on_stop_signal);
    /* A daemon ignores SIGHUP. A command or import stops with its terminal, except under nohup. */
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN && (run->config->command || run->importer))
        handle_signal(run, SIGHUP, on_stop_signal);
    handle_signal(run, SIGCHLD, on_child);
    run->tick = event_new(run->base, -1, EV_PERSIST, on_tick, run);
    ARRAY_PUSH(run->events, run->tick);

    /* The parent process may have left signals blocked. */
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    return true;
}

/* Restricts the events to user code if kernel code cannot be sampled or named. */
static bool choose_kernel_sampling(struct run *run, const struct perf_features *features,
                                   struct error *err)
{
    struct plan *plan = &run->config->plan;
    bool wants_kernel = false;
    ARRAY_EACH (event, plan->events)
        wants_kernel |= !event->attr.exclude_kernel;
    if (!wants_kernel || (features->kernel_samples && live_system_map_kernel(run->system)))
        return true;

    AUTO_FREE char *reason = perf_explain_user_only(features);
    const struct plan_event *needs_kernel = perf_exclude_kernel(plan);
    if (needs_kernel)
        return error_set(err, ERROR_SYSTEM, "cannot sample %s: %s", needs_kernel->name, reason);
    log_info("sampling user frames only: %s", reason);
    return true;
}

static bool start_delivery(struct run *run, struct error *err)
{
    struct config *config = run->config;
    run->spool = spool_create(config->spool_bytes);
    if (config->spool_path &&
        !spool_use_directory(run->spool, config->spool_path, run->binaries, err))
        return error_wrap(err, "--spool");
    if (!start_loop(run, err))
        return false;
    run->uplink = uplink_create(&(struct uplink_setup){
        .base = run->base,
        .route = {config->collectors.items, config->collectors.count, .host = config->plan.host},
        .credentials = &config->credentials,
        .spool = run->spool,
        .binaries = run->binaries,
        .boosts = run->boosts,
        .on_progress = on_progress,
        .context = run});
    return true;
}

static bool start_import(struct run *run, struct error *err)
{
    struct config *config = run->config;
    file_raise_limit();
    struct importer_setup setup = {.source = config->import,
                                   .plan = &config->plan,
                                   .binaries = run->binaries,
                                   .reports_missing_files = config->may_upload,
                                   .deliver = deliver,
                                   .on_done = announce_import_done,
                                   .context = run};
    run->importer = importer_create(&setup, err);
    if (!run->importer || !start_delivery(run, err))
        return false;
    start_delivery_timeout(run);
    importer_start(run->importer);
    return true;
}

static bool start_sampling(struct run *run, struct error *err)
{
    struct config *config = run->config;
    if (config->command) {
        if (!command_fork(&run->command, config->command, err))
            return false;
        ARRAY_PUSH(config->target.pids.list, (uint32_t)run->command.pid);
    }
    streams_raise_limits();
    run->system = live_system_create(run->binaries, &config->environment_labels);
    live_system_interface(run->system)->host = config->plan.host;
    struct perf_features features;
    run->boosts = boost_queue_create(on_boost_answer, run, err);
    if (!run->boosts || !start_delivery(run, err) || !perf_probe(&features, err) ||
        !choose_kernel_sampling(run, &features, err))
        return false;
    run->runtimes = runtimes_create(&config->plan, run->binaries);
    if (!streams_open(&run->streams, &config->plan, &config->target, &features,
                      runtimes_program_fd(run->runtimes), err))
        return false;
    const char *stack_problem = process_memory_stack_problem(&config->plan);
    if (stack_problem)
        log_warning("%s", stack_problem);
    struct pipeline_setup setup = {.plan = &config->plan,
                                   .system = live_system_interface(run->system),
                                   .binaries = run->binaries,
                                   .runtimes = run->runtimes,
                                   .start_ns = (uint64_t)clock_read_ns(CLOCK_MONOTONIC),
                                   .wall_offset_ns = sampler_wall_offset_ns(),
                                   .flush_interval_s = config->flush_interval_s,
                                   .deliver = deliver,
                                   .context = run};
    run->pipeline = pipeline_create(&setup);
    /* This empty batch tells the collector to let the samples of a closer look go before those of
     * the host's agent, from the first second on. */
    if (!config->plan.is_whole_host)
        pipeline_flush(run->pipeline);
    bool reads_environments = config->environment_labels.list.count > 0;
    run->sampler = sampler_start(&run->streams, run->pipeline, run->runtimes, run->boosts,
                                 reads_environments, err);
    if (!run->sampler || (config->command && !command_release(&run->command, err)))
        return false;

    if (config->target.kind == TARGET_PROCESSES || config->target.kind == TARGET_CGROUP)
        call_later(run, 0, watch_target);
    if (config->duration_ms)
        call_later(run, config->duration_ms, on_duration);
    /* The command may have exited before the SIGCHLD handler was installed. */
    if (config->command) {
        call_later(run, 0, on_child);
    } else {
        log_info("sampling; stop with Ctrl-C or SIGTERM");
        service_manager_notify_ready();
    }
    return true;
}

static bool check_delivery(struct run *run, struct error *err)
{
    struct spool_status spool = spool_status(run->spool);
    struct uplink_status uplink = uplink_status(run->uplink);
    if (spool.refused_tombstones > 0)
        return error_set(err, ERROR_INPUT,
                         "the collector refuses even the count of what it refused; see its log "
                         "for the reason");
    if (spool.batches > spool.unsaved_batches)
        log_info("%" PRIu64 " samples in %zu batches stay in %s for the next run to send",
                 spool.samples - spool.unsaved_samples, spool.batches - spool.unsaved_batches,
                 run->config->spool_path);
    if (spool.unsaved_batches == 0 && uplink.pending_uploads == 0)
        return true;
    const char *cause = "they were sent to a collector with another database, which is gone";
    if (*uplink.problem)
        cause = uplink.problem;
    else if (spool.in_flight || uplink.pending_uploads)
        cause = "it does not answer";
    return error_set(err, ERROR_TIMEOUT,
                     "%" PRIu64 " samples in %zu batches, and %zu binaries, were not delivered to "
                     "the collector (%s); check --collector, and that farstack-collector runs",
                     spool.unsaved_samples, spool.unsaved_batches, uplink.pending_uploads, cause);
}

static bool check_import(const struct run *run, struct error *err)
{
    *err = run->import_failure;
    if (err->kind != ERROR_NONE)
        return false;
    if (spool_status(run->spool).dropped_samples > 0)
        return error_set(
            err, ERROR_INPUT,
            "the collector did not store all of the recording; see its log for the reason");
    struct uplink_status uplink = uplink_status(run->uplink);
    if (uplink.duplicate_batches > 0)
        log_info(uplink.stored_batches > 0
                     ? "part of this recording was already stored; the rest was added"
                     : "this recording was already stored; no samples were added");
    return true;
}

/* Samples or imports until the work ends or a signal arrives, and returns the exit status. */
static int run_agent(struct config *config)
{
    SCOPED(run) run = {.config = config, .target_fd = -1, .timeout_ms = DELIVERY_TIMEOUT_MS};
    run.binaries = binaries_create(config->may_upload);
    struct error err;
    bool is_import = config->import.path != NULL;
    if (!(is_import ? start_import(&run, &err) : start_sampling(&run, &err)))
        return log_failure(&err);
    event_base_dispatch(run.base);
    command_deinit(&run.command);
    end_import(&run);
    bool succeeded = check_delivery(&run, &err) && (!is_import || check_import(&run, &err));
    int status = succeeded ? 0 : log_failure(&err);
    spool_save_before_exit(run.spool);
    log_progress_end();
    struct pipeline_totals totals = run.pipeline ? pipeline_totals(run.pipeline) : run.imported;
    struct spool_status spool = spool_status(run.spool);
    struct uplink_status uplink = uplink_status(run.uplink);
    fprintf(stderr,
            "farstack-agent: %" PRIu64 " samples, %" PRIu64 " lost, %" PRIu64
            " bytes in batches, %" PRIu64 " bytes in binaries\n",
            totals.samples, totals.lost + spool.dropped_samples + spool.unsaved_samples,
            uplink.batch_bytes, uplink.binary_bytes);
    return status;
}

int main(int argc, char **argv)
{
    log_init(config_syntax.program);
    SCOPED(options) options = {0};
    SCOPED(config) config = {0};
    struct error err;
    if (!options_parse(&options, &config_syntax, argc, argv, &err))
        return log_failure(&err);
    if (options.printed_help)
        return 0;
    if (!config_read(&config, &options, &err))
        return log_failure(&err);
    return config.only_checks ? check_agent(&config) : run_agent(&config);
}
