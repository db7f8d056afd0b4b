/* The session blocks its signals and reads them from a signalfd whenever it waits, so it has no
 * signal handlers and no races with them.
 *
 * A private collector runs until its stdin is closed, and then finishes its work and exits. The
 * session holds the other end of that pipe, so the collector exits even if the session is killed.
 */
#include "collector/cli/session.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/store/directory.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    TICK_MS = 100,
    SOURCE_POLL_MS = 25,
    SERVER_POLL_MS = 200,
    /* How long to wait for a collector to appear when work is pending, as it may be starting. */
    NO_COLLECTOR_TIMEOUT_MS = 1000,
    /* How long to wait for a collector that has locked the directory to listen or to exit. */
    BUSY_TIMEOUT_MS = 30000,
    /* Signals within this time count as one, as a terminal and a wrapper script may both send
     * one. */
    REPEAT_WINDOW_MS = 1000,
    COLLECTOR_EXIT_BUSY = 3,
    COLLECTOR_EXIT_CANNOT_STORE = 4,
    MAX_TASK_ATTEMPTS = 8,
};

struct program {
    const char *name; /* The executable, which is looked for beside ours and then in PATH. */
    pid_t pid;        /* 0 before the program starts and after it is reaped. */
    int status;       /* Its wait status, once it is reaped. */
};

struct session {
    const struct session_setup *setup;
    sigset_t original_mask;
    int signal_fd;
    unsigned stop_count; /* How many times the user has asked to stop. */
    int64_t stop_ms;
    struct program collector, agent;
    int collector_stdin_fd; /* Closing this tells the collector that we started to finish. */
};

static void session_deinit(struct session *session)
{
    file_close(&session->collector_stdin_fd);
    file_close(&session->signal_fd);
    sigprocmask(SIG_SETMASK, &session->original_mask, NULL);
}

void strings_deinit(struct strings *strings)
{
    ARRAY_EACH (text, strings->list)
        free(*text);
    ARRAY_FREE(strings->list);
}

static bool redirect(int from_fd, int to_fd)
{
    return (from_fd == to_fd ? fcntl(to_fd, F_SETFD, 0) : dup2(from_fd, to_fd)) >= 0;
}

/* Runs in the forked child, and returns only on failure, with errno set. A program that is given a
 * stdin and a stdout runs in its own process group, so that Ctrl-C does not reach it. Any other
 * program shares the caller's group and streams, and gets SIGTERM if the caller dies. */
static void exec_in_child(const struct session *session, const int *stdio, pid_t parent,
                          char **argv)
{
    if (stdio) {
        signal(SIGTTOU, SIG_IGN); /* This lets a background process group write to the terminal. */
        if (setpgid(0, 0) != 0 || !redirect(stdio[0], STDIN_FILENO) ||
            !redirect(stdio[1], STDOUT_FILENO))
            return;
    } else if (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != parent) {
        return;
    }
    sigprocmask(SIG_SETMASK, &session->original_mask, NULL);
    execvp(argv[0], argv);
}

/* The program's arguments are `fixed`, which ends with NULL, followed by `more`. */
static bool program_start(struct session *session, struct program *program, char *const *fixed,
                          const struct strings *more, const int *stdio, struct error *err)
{
    AUTO_FREE char *self = realpath("/proc/self/exe", NULL);
    AUTO_FREE char *sibling = self ? string_format("%s/%s", dirname(self), program->name) : NULL;
    AUTO_FREE ARRAY(char *) argv = {0};
    ARRAY_PUSH(argv, sibling && access(sibling, X_OK) == 0 ? sibling : (char *)program->name);
    while (*fixed)
        ARRAY_PUSH(argv, *fixed++);
    ARRAY_EACH (word, more->list)
        ARRAY_PUSH(argv, *word);
    ARRAY_PUSH(argv, NULL);

    /* A successful exec closes this pipe. After a failure the child sends errno through it. */
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return error_errno(err, "cannot run %s", program->name);
    AUTO_CLOSE read_fd = ends[0];
    AUTO_CLOSE write_fd = ends[1];
    pid_t parent = getpid(), pid = fork();
    if (pid < 0)
        return error_errno(err, "cannot run %s", program->name);
    if (pid == 0) {
        exec_in_child(session, stdio, parent, argv.items);
        file_write_all(write_fd, &(int){errno}, sizeof(int));
        _exit(127);
    }
    file_close(&write_fd);
    int exec_errno;
    if (TEMP_FAILURE_RETRY(read(read_fd, &exec_errno, sizeof exec_errno)) != sizeof exec_errno) {
        *program = (struct program){program->name, pid};
        return true;
    }
    waitpid(pid, NULL, 0);
    return error_set(err, ERROR_SYSTEM, "cannot run %s: %s; install it beside farstack or in PATH",
                     program->name, strerror(exec_errno));
}

/* Returns whether the program is still running, and reaps it if it has exited. */
static bool program_is_running(struct program *program)
{
    if (program->pid && waitpid(program->pid, &program->status, WNOHANG) != 0)
        program->pid = 0;
    return program->pid != 0;
}

static void program_signal(const struct program *program, int signal_number)
{
    if (program->pid)
        kill(program->pid, signal_number);
}

static bool program_check_exit(const struct program *program, struct error *err)
{
    if (WIFSIGNALED(program->status))
        return error_set(err, ERROR_SYSTEM, "%s was ended by signal %d (%s)", program->name,
                         WTERMSIG(program->status), strsignal(WTERMSIG(program->status)));
    int code = WEXITSTATUS(program->status);
    return code == 0 || error_set(err, code == 2 ? ERROR_USAGE : ERROR_SYSTEM,
                                  "%s failed; its message is above", program->name);
}

static bool collector_exited_with(const struct session *session, int code)
{
    int status = session->collector.status;
    return WIFEXITED(status) && WEXITSTATUS(status) == code;
}

static bool check_collector_exit(const struct session *session, struct error *err)
{
    if (collector_exited_with(session, COLLECTOR_EXIT_CANNOT_STORE))
        return error_set(err, ERROR_SYSTEM, "cannot store in %s; the cause is above",
                         session->setup->data_dir);
    return program_check_exit(&session->collector, err);
}

static bool catch_signals(struct session *session, struct error *err)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGCHLD);
    struct sigaction hangup; /* Under nohup, SIGHUP is ignored and must stay so. */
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
    } else if (session->agent.name) { /* The agent has exited. */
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
    AUTO_FREE char *path = string_format("%s/agent.sock", session->setup->data_dir);
    SCOPED(net_addresses) addresses = {0};
    if (!net_resolve(&(struct net_endpoint){.path = path}, &addresses, &ignored))
        return false;
    const struct net_address *address = &addresses.list.items[0];
    AUTO_CLOSE fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return fd >= 0 && connect(fd, (const struct sockaddr *)&address->storage, address->length) == 0;
}

static bool spawn_collector(struct session *session, int *output_fd, struct error *err)
{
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
    AUTO_FREE char *data = string_format("--data=%s", session->setup->data_dir);
    char *fixed[] = {
        data, "--private", "--ignore-environment", "--resolution=1s", "--log-level=warning", NULL};
    session->collector.name = "farstack-collector";
    return program_start(session, &session->collector, fixed, &session->setup->collector_arguments,
                         (int[]){child_input, child_output}, err);
}

/* Starts a collector as a child process and waits until it is ready. Fails with ERROR_BUSY if
 * another collector has locked the data directory. */
static bool start_collector(struct session *session, struct error *err)
{
    AUTO_CLOSE output_fd = -1;
    if (!spawn_collector(session, &output_fd, err))
        return false;
    while (!wait_one_tick(session, output_fd)) {
        /* A migration shows its own progress, and may take long. */
        if (!store_is_migrating(session->setup->data_dir))
            log_progress("starting a collector");
        else if (session->stop_count > 0)
            program_signal(&session->collector, SIGTERM);
    }
    log_progress_end();
    char line[16]; /* The collector writes only "ready", in a single write. */
    if (read(output_fd, line, sizeof line) > 0)
        return true;

    while (program_is_running(&session->collector))
        wait_one_tick(session, -1);
    if (collector_exited_with(session, COLLECTOR_EXIT_BUSY))
        return error_set(err, ERROR_BUSY, "another collector has the directory");
    return check_collector_exit(session, err) &&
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
        if (store_is_migrating(data_dir))
            deadline_ms = clock_monotonic_ms() + BUSY_TIMEOUT_MS;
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

/* Starts a new collector if none is serving the data directory. Our own collector may crash, and
 * one that another `farstack` command started exits with that command. The agent keeps every batch
 * until it is acknowledged, so no samples are lost. Fails if the samples have nowhere to go. */
static bool replace_lost_collector(struct session *session, struct error *err)
{
    if (program_is_running(&session->collector))
        return true;
    if (collector_exited_with(session, COLLECTOR_EXIT_CANNOT_STORE))
        return check_collector_exit(session, err);
    if (store_has_collector(session->setup->data_dir))
        return true;
    if (!check_collector_exit(session, err))
        log_warning("%s; starting another", err->text);
    return start_collector(session, err) || err->kind == ERROR_BUSY;
}

static void stop_agent(struct session *session)
{
    program_signal(&session->agent, SIGTERM);
    while (program_is_running(&session->agent))
        wait_one_tick(session, -1);
}

static bool run_agent(struct session *session, struct error *err)
{
    if (session->stop_count > 0)
        return error_set(err, ERROR_SYSTEM, "interrupted before sampling began");
    AUTO_FREE char *address =
        string_format("--collector=unix:%s/agent.sock", session->setup->data_dir);
    char *fixed[] = {address, "--ignore-environment", NULL};
    session->agent.name = "farstack-agent";
    if (!program_start(session, &session->agent, fixed, &session->setup->agent_arguments, NULL,
                       err))
        return false;
    int64_t start_ms = clock_monotonic_ms(), shown_s = 0;
    for (wait_one_tick(session, -1); program_is_running(&session->agent);
         wait_one_tick(session, -1)) {
        if (!replace_lost_collector(session, err)) {
            stop_agent(session);
            return false;
        }
        int64_t elapsed_s = (clock_monotonic_ms() - start_ms) / 1000;
        if (session->setup->is_terminal_free && session->stop_count == 0 && elapsed_s > shown_s) {
            shown_s = elapsed_s;
            /* The carriage return makes the agent's next message overwrite the progress line. */
            log_progress("recording, %" PRId64 " s", shown_s);
            fputs(isatty(STDERR_FILENO) ? "\r" : "", stderr);
        }
    }
    return program_check_exit(&session->agent, err);
}

/* Returns a list of the pending work, which is stored in `text`. It is "" if nothing is pending. */
static const char *describe_pending(const struct pending_work *pending, struct buffer *text)
{
    const int64_t counts[] = {pending->parked_batches, pending->pending_binaries,
                              pending->binaries_to_look_up, pending->unnamed_binaries,
                              /* Data for ClickHouse is not waited for during an outage. */
                              pending->failing_sends ? 0 : pending->unsent_parts};
    static const char *const kinds[] = {"batches to unwind", "binaries to fetch",
                                        "binaries to look up", "binaries to name",
                                        "parts to forward"};
    text->size = 0;
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (counts[i] > 0)
            buffer_printf(text, "%s%s: %" PRId64, text->size ? ", " : "", kinds[i], counts[i]);
    return buffer_string(text);
}

/* Shows the pending work as a progress line, if stderr is a terminal and the database exists. */
static void show_pending(const char *data_dir)
{
    struct error ignored;
    struct source_address address = {data_dir};
    OWNED(source) source = isatty(STDERR_FILENO) ? source_create(&address, &ignored) : NULL;
    SCOPED_BUFFER text = {0};
    struct pending_work pending;
    if (source && source->methods->pending(source, &pending, &ignored))
        log_progress("%s", *describe_pending(&pending, &text) ? buffer_string(&text)
                                                              : "waiting for the collector");
}

bool collector_wait(const struct source_address *address, struct http_client *client,
                    int64_t timeout_ms, struct error *err)
{
    int64_t start_ms = clock_monotonic_ms();
    while (!client && address->data_dir && store_is_migrating(address->data_dir) &&
           (timeout_ms == WAIT_FOREVER || clock_monotonic_ms() - start_ms < timeout_ms)) {
        log_progress("waiting for the migration");
        poll(NULL, 0, SOURCE_POLL_MS);
    }
    OWNED(source) source = client ? NULL : source_create(address, err);
    if (!client && !source)
        return false;
    SCOPED_BUFFER text = {0};
    int64_t seen_ms = clock_monotonic_ms(), awaited_change = 0;
    struct pending_work pending;
    while (client ? http_client_pending(client, &pending, err)
                  : source->methods->pending(source, &pending, err)) {
        const char *work = awaited_change ? "" : describe_pending(&pending, &text);
        /* New samples keep coming, so only the changes so far are waited for. */
        if (!*work && !awaited_change)
            awaited_change = pending.last_change;
        if (!*work && pending.summarized_change < awaited_change)
            work = "updating the hot_ views";
        if (!*work) {
            log_progress_end();
            return true;
        }
        int64_t now_ms = clock_monotonic_ms();
        if (pending.has_collector)
            seen_ms = now_ms;
        if (now_ms - seen_ms >= NO_COLLECTOR_TIMEOUT_MS)
            return error_set(err, ERROR_SYSTEM,
                             "work is pending (%s) but no collector is running; finish it with "
                             "'farstack-collector --data %s'",
                             work, client ? "DIR" : address->data_dir);
        if (timeout_ms != WAIT_FOREVER && now_ms - start_ms >= timeout_ms)
            return error_set(err, ERROR_TIMEOUT,
                             "work is still pending (%s); allow a longer --timeout", work);
        log_progress("%s", work);
        poll(NULL, 0, client ? SERVER_POLL_MS : SOURCE_POLL_MS);
    }
    return false;
}

static bool stop_private_collector(struct session *session, struct error *err)
{
    file_close(&session->collector_stdin_fd);
    for (wait_one_tick(session, -1); program_is_running(&session->collector);
         wait_one_tick(session, -1))
        show_pending(session->setup->data_dir);
    log_progress_end();
    return check_collector_exit(session, err);
}

/* Runs the upload task with signals unblocked, so that a signal ends this process at once. The
 * collector keeps the files that it has received by then. */
static bool run_task_once(struct session *session, struct error *err)
{
    sigset_t blocked;
    sigprocmask(SIG_SETMASK, &session->original_mask, &blocked);
    const struct session_setup *setup = session->setup;
    SCOPED(http_client) client = {0};
    bool succeeded = http_client_init_local(&client, setup->data_dir, err) &&
                     setup->task(setup->context, &client, err);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    return succeeded;
}

/* Runs the upload task. It retries if another command's collector may have exited meanwhile. */
static bool run_task(struct session *session, struct error *err)
{
    for (int attempt = 1; !run_task_once(session, err); attempt++)
        if (session->collector.pid || err->kind != ERROR_SYSTEM || attempt == MAX_TASK_ATTEMPTS ||
            !find_or_start_collector(session, err))
            return false;
    return true;
}

static bool run_with_signals_caught(const struct session_setup *setup, bool *had_private_collector,
                                    struct error *err)
{
    SCOPED(session) session = {.setup = setup, .signal_fd = -1, .collector_stdin_fd = -1};
    if (!catch_signals(&session, err) || !find_or_start_collector(&session, err))
        return false;
    bool succeeded = setup->task ? run_task(&session, err) : run_agent(&session, err);
    *had_private_collector = session.collector.pid != 0;
    struct error ignored;
    if (*had_private_collector && !stop_private_collector(&session, succeeded ? err : &ignored))
        return false;
    return succeeded;
}

bool session_run(const struct session_setup *setup, struct error *err)
{
    bool had_private_collector = false;
    if (!run_with_signals_caught(setup, &had_private_collector, err))
        return false;
    /* A collector that we started has finished its work by now. For any other collector we wait
     * with signals unblocked, because that collector carries on if a signal ends this process. */
    return had_private_collector ||
           collector_wait(&(struct source_address){setup->data_dir}, NULL, WAIT_FOREVER, err);
}
