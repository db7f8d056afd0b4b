/* The session blocks its signals and reads them from a signalfd whenever it waits, so it has no
 * signal handlers and no races with them.
 *
 * A private collector runs until its stdin is closed, and then finishes its work and exits. The
 * session holds the other end of that pipe, so the collector also exits if this process is
 * killed. */
#include "collector/cli/session.h"

#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/cli/file_sender.h"
#include "collector/cli/nearby.h"
#include "collector/cli/waiting.h"
#include "collector/store/directory.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/net/net.h"

enum {
    TICK_MS = 100,
    /* How long to wait for a collector that has locked the directory to listen or to exit. */
    BUSY_TIMEOUT_MS = 30000,
    /* Signals this close together count as one, because a terminal and a wrapper script often both
     * send the same signal. */
    REPEAT_WINDOW_MS = 1000,
    COLLECTOR_EXIT_BUSY = 3,
    MAX_TASK_ATTEMPTS = 8,
};

struct task {
    session_task *run;
    void *context;
};

struct session {
    const struct session_setup *setup;
    char *address;
    sigset_t original_mask;
    int signal_fd;
    unsigned stop_count; /* How many times the user has asked to stop. */
    int64_t stop_ms;
    struct program collector, agent;
    int collector_stdin_fd; /* Closing this tells the private collector to finish. */
};

static void session_deinit(struct session *session)
{
    free(session->address);
    file_close(&session->collector_stdin_fd);
    file_close(&session->signal_fd);
    sigprocmask(SIG_SETMASK, &session->original_mask, NULL);
}

static bool catch_signals(struct session *session, struct error *err)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGCHLD);
    struct sigaction hangup;
    /* nohup ignores it. */
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
        sigaddset(&signals, SIGHUP);
    signal(SIGCHLD, SIG_DFL); /* If SIGCHLD were ignored, the kernel would discard exit statuses. */
    sigprocmask(SIG_BLOCK, &signals, &session->original_mask);
    session->signal_fd = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    return session->signal_fd >= 0 || error_errno(err, "watching for signals");
}

static void on_stop_signal(struct session *session, const struct signalfd_siginfo *info)
{
    int64_t now_ms = clock_monotonic_ms();
    if (session->stop_count > 0 && now_ms - session->stop_ms < REPEAT_WINDOW_MS)
        return;
    session->stop_count++;
    session->stop_ms = now_ms;
    if (session->agent.pid) {
        /* Ctrl-C reaches the agent directly, and a second signal would make it exit without sending
         * its last samples. */
        if (info->ssi_signo != SIGINT || info->ssi_code != SI_KERNEL)
            program_signal(&session->agent, SIGTERM);
    } else if (session->stop_count > 1) {
        program_signal(&session->collector, session->stop_count == 2 ? SIGTERM : SIGKILL);
    } else if (session->agent.name) {
        log_info("still storing and naming; interrupt again to leave that to the next collector");
    }
}

/* Waits for TICK_MS, for a signal or for input on fd, which may be -1. Handles any signals, and
 * returns whether fd is ready. */
static bool wait_one_tick(struct session *session, int fd)
{
    struct pollfd fds[] = {{session->signal_fd, POLLIN}, {fd, POLLIN}};
    poll(fds, COUNT_OF(fds), TICK_MS);
    for (struct signalfd_siginfo info; read(session->signal_fd, &info, sizeof info) > 0;)
        if (info.ssi_signo != SIGCHLD)
            on_stop_signal(session, &info);
    return fds[1].revents != 0;
}

static bool collector_is_listening(const struct session *session)
{
    struct error ignored;
    struct net_endpoint endpoint;
    SCOPED(net_addresses) addresses = {0};
    if (!net_endpoint_parse(&endpoint, session->address, 0, &ignored) ||
        !net_resolve(&endpoint, &addresses, &ignored))
        return false;
    const struct net_address *address = &addresses.list.items[0];
    AUTO_CLOSE fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return fd >= 0 && connect(fd, (const struct sockaddr *)&address->storage, address->length) == 0;
}

static bool spawn_collector(struct session *session, int *output_fd, struct error *err)
{
    SCOPED(arguments) arguments = {0};
    arguments_add(&arguments, "--data=%s", session->setup->data_dir);
    arguments_add(&arguments, "--private");
    arguments_add(&arguments, "--ignore-environment");
    arguments_add(&arguments, "--resolution=1s");
    arguments_add(&arguments, "--log-level=warning");
    ARRAY_EACH (word, session->setup->collector_arguments->list)
        arguments_add(&arguments, "%s", *word);

    int input[2], output[2];
    if (pipe2(input, O_CLOEXEC) != 0)
        return error_errno(err, "starting a collector");
    AUTO_CLOSE child_input = input[0];
    file_close(&session->collector_stdin_fd);
    session->collector_stdin_fd = input[1];
    if (pipe2(output, O_CLOEXEC) != 0)
        return error_errno(err, "starting a collector");
    AUTO_CLOSE child_output = output[1];
    *output_fd = output[0];
    struct program_setup setup = {
        .name = "farstack-collector",
        .arguments = &arguments,
        .signal_mask = &session->original_mask,
        .in_background = true,
        .input_fd = child_input,
        .output_fd = child_output,
    };
    return program_start(&session->collector, &setup, err);
}

/* Starts a private collector and waits until it is ready. Fails with ERROR_BUSY if another
 * collector has locked the directory. */
static bool start_collector(struct session *session, struct error *err)
{
    AUTO_CLOSE output_fd = -1;
    if (!spawn_collector(session, &output_fd, err))
        return false;
    while (!wait_one_tick(session, output_fd))
        log_progress("starting a collector");
    log_progress_end();
    char line[16]; /* The collector writes only "ready", in a single write. */
    if (read(output_fd, line, sizeof line) > 0)
        return true;

    while (program_is_running(&session->collector))
        wait_one_tick(session, -1);
    int status = session->collector.status;
    if (WIFEXITED(status) && WEXITSTATUS(status) == COLLECTOR_EXIT_BUSY)
        return error_set(err, ERROR_BUSY, "another collector has the directory");
    return program_check_exit(&session->collector, err) &&
           error_set(err, ERROR_SYSTEM, "farstack-collector ended before it was ready");
}

static bool find_or_start_collector(struct session *session, struct error *err)
{
    const char *data_dir = session->setup->data_dir;
    int64_t deadline_ms = clock_monotonic_ms() + BUSY_TIMEOUT_MS;
    while (session->stop_count == 0 && clock_monotonic_ms() < deadline_ms) {
        if (collector_is_listening(session)) {
            log_progress_end();
            session->collector = (struct program){0};
            return true;
        }
        /* If the directory is not writable, a collector is started anyway, because its error
         * message is the most useful one. */
        if (!store_has_collector(data_dir) || access(data_dir, W_OK) != 0) {
            if (start_collector(session, err))
                return true;
            if (err->kind != ERROR_BUSY)
                return false;
        }
        log_progress("waiting for the collector that has %s", data_dir);
        wait_one_tick(session, -1);
    }
    if (session->stop_count > 0)
        return error_set(err, ERROR_SYSTEM, "interrupted while waiting for a collector");
    return error_set(err, ERROR_BUSY,
                     "a collector has %s but does not answer on its agent.sock; stop it, or choose "
                     "another directory with --data",
                     data_dir);
}

static bool start_agent(struct session *session, struct error *err)
{
    if (session->stop_count > 0)
        return error_set(err, ERROR_SYSTEM, "interrupted before sampling began");
    SCOPED(arguments) arguments = {0};
    arguments_add(&arguments, "--collector=%s", session->address);
    arguments_add(&arguments, "--ignore-environment");
    ARRAY_EACH (word, session->setup->agent_arguments->list)
        arguments_add(&arguments, "%s", *word);
    struct program_setup setup = {
        .name = "farstack-agent", .arguments = &arguments, .signal_mask = &session->original_mask};
    return program_start(&session->agent, &setup, err);
}

/* Starts a new collector if none is serving the directory. A private collector may crash, and
 * another session's collector exits with that session. The agent keeps every batch until it is
 * acknowledged, so no samples are lost. */
static void replace_lost_collector(struct session *session)
{
    if (program_is_running(&session->collector) || store_has_collector(session->setup->data_dir))
        return;
    struct error err;
    if (!program_check_exit(&session->collector, &err))
        log_warning("%s; starting another", err.text);
    if (!start_collector(session, &err) && err.kind != ERROR_BUSY) {
        log_warning("%s", err.text);
        program_signal(&session->agent, SIGTERM);
        while (program_is_running(&session->agent))
            wait_one_tick(session, -1);
    }
}

static bool run_agent(struct session *session, struct error *err)
{
    if (!start_agent(session, err))
        return false;
    int64_t start_ms = clock_monotonic_ms(), shown_s = 0;
    for (wait_one_tick(session, -1); program_is_running(&session->agent);
         wait_one_tick(session, -1)) {
        replace_lost_collector(session);
        int64_t elapsed_s = (clock_monotonic_ms() - start_ms) / 1000;
        if (session->setup->is_terminal_free && session->stop_count == 0 && elapsed_s > shown_s) {
            shown_s = elapsed_s;
            /* The cursor goes back to the start of the line, so that a message from the agent
             * overwrites the progress line. */
            log_progress("recording, %" PRId64 " s", shown_s);
            fputs(isatty(STDERR_FILENO) ? "\r" : "", stderr);
        }
    }
    return program_check_exit(&session->agent, err);
}

static bool stop_private_collector(struct session *session, struct error *err)
{
    file_close(&session->collector_stdin_fd);
    for (wait_one_tick(session, -1); program_is_running(&session->collector);
         wait_one_tick(session, -1))
        waiting_show_pending(session->setup->data_dir);
    log_progress_end();
    return program_check_exit(&session->collector, err);
}

/* Runs the task with signals unblocked, so that a signal ends this process at once. The collector
 * keeps what it has received by then. */
static bool run_task_once(struct session *session, const struct task *task, struct error *err)
{
    sigset_t blocked;
    sigprocmask(SIG_SETMASK, &session->original_mask, &blocked);
    bool succeeded = task->run(task->context, err);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    return succeeded;
}

/* Retries the task if it fails while it uses another session's collector, which may have exited. */
static bool run_task(struct session *session, const struct task *task, struct error *err)
{
    for (int attempt = 1; !run_task_once(session, task, err); attempt++)
        if (session->collector.pid || err->kind != ERROR_SYSTEM || attempt == MAX_TASK_ATTEMPTS ||
            !find_or_start_collector(session, err))
            return false;
    return true;
}

static bool run_with_signals_caught(const struct session_setup *setup, const struct task *task,
                                    bool *had_private_collector, struct error *err)
{
    SCOPED(session)
    session = {
        .setup = setup,
        .address = string_format("unix:%s/agent.sock", setup->data_dir),
        .signal_fd = -1,
        .collector_stdin_fd = -1,
    };
    if (!catch_signals(&session, err) || !find_or_start_collector(&session, err))
        return false;
    bool succeeded = task ? run_task(&session, task, err) : run_agent(&session, err);
    *had_private_collector = session.collector.pid != 0;
    struct error ignored;
    if (*had_private_collector && !stop_private_collector(&session, succeeded ? err : &ignored))
        return false;
    return succeeded;
}

/* Runs the task, or the agent if `task` is NULL, and waits until the collector has no work left. */
static bool run_and_wait(const struct session_setup *setup, const struct task *task,
                         struct error *err)
{
    bool had_private_collector = false;
    if (!run_with_signals_caught(setup, task, &had_private_collector, err))
        return false;
    /* A private collector has finished its work by now. Any other collector is waited for with
     * signals unblocked, because it carries on if a signal ends this process. */
    return had_private_collector ||
           waiting_for_source(&(struct source_address){setup->data_dir}, WAITING_FOREVER, err);
}

bool session_run_task(const char *data_dir, session_task *task, void *context, struct error *err)
{
    struct session_setup setup = {data_dir, &(struct arguments){.list = {0}}};
    return run_and_wait(&setup, &(struct task){task, context}, err);
}

struct found_files {
    const char *data_dir;
    const struct arguments *paths;
};

static bool add_found_files(void *context, struct error *err)
{
    const struct found_files *found = context;
    OWNED(http_client) client = http_client_for_data_dir(found->data_dir, err);
    if (!client)
        return false;
    ARRAY_EACH (path, found->paths->list) {
        struct sent_file sent;
        if (file_sender_send(client, *path, &sent, err))
            continue;
        if (err->kind != ERROR_INPUT)
            return error_wrap(err, "adding %s", *path);
        log_warning("%s: %s", *path, err->text);
    }
    return true;
}

/* The agent runs first, and then the debug files found near its binaries are added. An added file
 * can refer to further files, so the search repeats until it finds nothing new. */
bool session_run(const struct session_setup *setup, struct error *err)
{
    SCOPED(nearby) nearby = {.root = setup->binaries_root};
    struct task add = {add_found_files, &(struct found_files){setup->data_dir, &nearby.paths}};
    for (const struct task *task = NULL; !task || nearby.paths.list.count > 0; task = &add)
        if (!run_and_wait(setup, task, err) || !nearby_search(&nearby, setup->data_dir, err))
            return false;
    return true;
}
