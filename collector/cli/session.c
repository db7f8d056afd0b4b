/* Signals are blocked and taken where the session waits, so there are no handlers and no races.
 * A private collector lives as long as its stdin is open, and so never outlives this process for
 * longer than it takes to finish its work. */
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
#include "collector/store/database.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/net/net.h"

enum {
    TICK_MS = 100,
    BUSY_PATIENCE_MS = 30000, /* For another collector to open its socket or to leave. */
    REPEAT_WINDOW_MS = 1000,  /* A terminal and a wrapper often both send the same signal. */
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
    unsigned stop_count; /* How often the user has asked. */
    int64_t stop_ms;
    struct program collector, agent;
    int lifeline_fd; /* The private collector's stdin. */
};

static void session_deinit(struct session *session)
{
    free(session->address);
    file_close(&session->lifeline_fd);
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
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* As by nohup. */
        sigaddset(&signals, SIGHUP);
    signal(SIGCHLD, SIG_DFL); /* If it is ignored, exit statuses are thrown away. */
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
        /* Ctrl-C has reached the agent too, and a second signal would tell it to give up. */
        if (info->ssi_signo != SIGINT || info->ssi_code != SI_KERNEL)
            program_signal(&session->agent, SIGTERM);
    } else if (session->stop_count > 1) {
        program_signal(&session->collector, session->stop_count == 2 ? SIGTERM : SIGKILL);
    } else if (session->agent.name) {
        log_info("still storing and naming; interrupt again to leave that to the next collector");
    }
}

/* Waits for a tick, a signal or input on fd, which may be -1. Says whether there is input. */
static bool pause_for(struct session *session, int fd)
{
    struct pollfd fds[] = {{session->signal_fd, POLLIN}, {fd, POLLIN}};
    poll(fds, COUNT_OF(fds), TICK_MS);
    for (struct signalfd_siginfo info; read(session->signal_fd, &info, sizeof info) > 0;)
        if (info.ssi_signo != SIGCHLD)
            on_stop_signal(session, &info);
    return fds[1].revents != 0;
}

static bool socket_answers(const struct session *session)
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
    AUTO_CLOSE their_input = input[0];
    file_close(&session->lifeline_fd);
    session->lifeline_fd = input[1];
    if (pipe2(output, O_CLOEXEC) != 0)
        return error_errno(err, "starting a collector");
    AUTO_CLOSE their_output = output[1];
    *output_fd = output[0];
    struct program_setup setup = {"farstack-collector",  &arguments,  &session->original_mask,
                                  .in_background = true, their_input, their_output};
    return program_start(&session->collector, &setup, err);
}

/* Fails with ERROR_BUSY if another collector has the directory. */
static bool start_collector(struct session *session, struct error *err)
{
    AUTO_CLOSE output_fd = -1;
    if (!spawn_collector(session, &output_fd, err))
        return false;
    while (!pause_for(session, output_fd))
        log_progress("starting a collector");
    log_progress_end();
    char line[16]; /* It says "ready", and nothing else, in one write. */
    if (read(output_fd, line, sizeof line) > 0)
        return true;

    while (program_is_running(&session->collector))
        pause_for(session, -1);
    int status = session->collector.status;
    if (WIFEXITED(status) && WEXITSTATUS(status) == COLLECTOR_EXIT_BUSY)
        return error_set(err, ERROR_BUSY, "another collector has the directory");
    return program_check_exit(&session->collector, err) &&
           error_set(err, ERROR_SYSTEM, "farstack-collector ended before it was ready");
}

static bool find_or_start_collector(struct session *session, struct error *err)
{
    const char *data_dir = session->setup->data_dir;
    int64_t deadline_ms = clock_monotonic_ms() + BUSY_PATIENCE_MS;
    while (session->stop_count == 0 && clock_monotonic_ms() < deadline_ms) {
        if (socket_answers(session)) {
            log_progress_end();
            session->collector = (struct program){0};
            return true;
        }
        /* Without access, starting a collector is what yields the right message. */
        if (!database_has_collector(data_dir) || access(data_dir, W_OK) != 0) {
            if (start_collector(session, err))
                return true;
            if (err->kind != ERROR_BUSY)
                return false;
        }
        log_progress("waiting for the collector that has %s", data_dir);
        pause_for(session, -1);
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
    struct program_setup setup = {"farstack-agent", &arguments, &session->original_mask};
    return program_start(&session->agent, &setup, err);
}

/* A borrowed collector may be another session's, and leave with it; a private one may crash. The
 * agent keeps what was not acknowledged, so nothing is lost if a new one takes over. */
static void replace_lost_collector(struct session *session)
{
    if (program_is_running(&session->collector) || database_has_collector(session->setup->data_dir))
        return;
    struct error err;
    if (!program_check_exit(&session->collector, &err))
        log_warning("%s; starting another", err.text);
    if (!start_collector(session, &err) && err.kind != ERROR_BUSY) {
        log_warning("%s", err.text);
        program_signal(&session->agent, SIGTERM);
        while (program_is_running(&session->agent))
            pause_for(session, -1);
    }
}

static bool run_agent(struct session *session, struct error *err)
{
    if (!start_agent(session, err))
        return false;
    int64_t start_ms = clock_monotonic_ms(), shown_s = 0;
    for (pause_for(session, -1); program_is_running(&session->agent); pause_for(session, -1)) {
        replace_lost_collector(session);
        int64_t elapsed_s = (clock_monotonic_ms() - start_ms) / 1000;
        if (session->setup->is_terminal_free && session->stop_count == 0 && elapsed_s > shown_s) {
            /* With the cursor at the start of the line, what the agent says replaces this. */
            log_progress("recording, %" PRId64 " s", shown_s = elapsed_s);
            fputs(isatty(STDERR_FILENO) ? "\r" : "", stderr);
        }
    }
    return program_check_exit(&session->agent, err);
}

static bool stop_private_collector(struct session *session, struct error *err)
{
    file_close(&session->lifeline_fd);
    for (pause_for(session, -1); program_is_running(&session->collector); pause_for(session, -1))
        waiting_show_pending(session->setup->data_dir);
    log_progress_end();
    return program_check_exit(&session->collector, err);
}

/* A signal ends the task with this process, and the collector keeps what it has by then. */
static bool run_task_once(struct session *session, const struct task *task, struct error *err)
{
    sigset_t catching;
    sigprocmask(SIG_SETMASK, &session->original_mask, &catching);
    bool succeeded = task->run(task->context, err);
    sigprocmask(SIG_SETMASK, &catching, NULL);
    return succeeded;
}

/* A borrowed collector may be another session's, and leave with it. */
static bool run_task(struct session *session, const struct task *task, struct error *err)
{
    for (int attempt = 1; !run_task_once(session, task, err); attempt++)
        if (session->collector.pid || err->kind != ERROR_SYSTEM || attempt == MAX_TASK_ATTEMPTS ||
            !find_or_start_collector(session, err))
            return false;
    return true;
}

static bool run_with_signals_caught(const struct session_setup *setup, const struct task *task,
                                    bool *has_finished, struct error *err)
{
    SCOPED(session)
    session = {
        .setup = setup,
        .address = string_format("unix:%s/agent.sock", setup->data_dir),
        .signal_fd = -1,
        .lifeline_fd = -1,
    };
    if (!catch_signals(&session, err) || !find_or_start_collector(&session, err))
        return false;
    bool succeeded = task ? run_task(&session, task, err) : run_agent(&session, err);
    *has_finished = session.collector.pid != 0;
    struct error ignored;
    return (!*has_finished || stop_private_collector(&session, succeeded ? err : &ignored)) &&
           succeeded;
}

/* Runs the agent if there is no task. */
static bool run_and_settle(const struct session_setup *setup, const struct task *task,
                           struct error *err)
{
    /* Somebody else's collector carries on if a signal ends the wait for it. */
    bool has_finished = false;
    return run_with_signals_caught(setup, task, &has_finished, err) &&
           (has_finished ||
            waiting_for_source(&(struct source_address){setup->data_dir}, WAITING_FOREVER, err));
}

bool session_run_task(const char *data_dir, session_task *task, void *context, struct error *err)
{
    struct session_setup setup = {data_dir, &(struct arguments){.list = {0}}};
    return run_and_settle(&setup, &(struct task){task, context}, err);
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

/* Naming with a debug file can show that it has companions of its own, hence the loop. */
bool session_run(const struct session_setup *setup, struct error *err)
{
    SCOPED(nearby) nearby = {.root = setup->binaries_root};
    struct task add = {add_found_files, &(struct found_files){setup->data_dir, &nearby.paths}};
    for (const struct task *task = NULL; !task || nearby.paths.list.count > 0; task = &add)
        if (!run_and_settle(setup, task, err) || !nearby_search(&nearby, setup->data_dir, err))
            return false;
    return true;
}

const struct option_spec session_collector_options[] = {
    {"debug-dir", "DIR", "also look for debug files here", .repeats = true},
    {"debuginfod", "URL", "ask this server for them, as well as $DEBUGINFOD_URLS", .repeats = true},
    {0},
};

static void append_shell_word(struct buffer *out, const char *word)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:,@%=";
    if (word[strspn(word, plain)] == '\0') {
        buffer_append_string(out, word);
        return;
    }
    buffer_append_byte(out, '\'');
    for (; *word; word++)
        buffer_append_string(out, *word == '\'' ? "'\\''" : (char[]){*word, '\0'});
    buffer_append_byte(out, '\'');
}

void session_suggest_next_step(const struct options *options)
{
    SCOPED_BUFFER command = {0};
    buffer_append_string(&command, "farstack top");
    const char *data_dir = options_text(options, "data", NULL);
    if (data_dir) {
        buffer_append_string(&command, " --data ");
        append_shell_word(&command, data_dir);
    }
    log_info("to see the hot functions, run: %s", buffer_string(&command));
}
