#include "collector/inspector/child_process.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/inspector/inspector.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

#define START_TIMEOUT_MS 30000

static _Atomic bool has_start_failed; /* Whether the latest start of any child has failed. */

void child_cancel(struct child *child)
{
    HOLD_LOCK(&child->mutex);
    child->cancelled = true;
    if (child->socket >= 0)
        shutdown(child->socket, SHUT_RDWR); /* This wakes the thread that is waiting on it. */
}

int child_stop(struct child *child)
{
    int status = 0;
    if (child->pid != 0) {
        kill(child->pid, SIGKILL);
        while (waitpid(child->pid, &status, 0) < 0 && errno == EINTR)
            continue;
        child->pid = 0;
    }
    HOLD_LOCK(&child->mutex);
    file_close(&child->socket);
    return status;
}

/* Returns the child's environment, whose strings are borrowed. The collector's environment may hold
 * secrets, so the child inherits only the settings of the dynamic loader, malloc and sanitizers. */
static char **child_environment(void)
{
    ARRAY(char *) kept = {0};
    /* The child fills tens of megabytes at once, and faulting them in as small pages would take a
     * third of its time. If the operator sets this variable too, that later entry wins. */
    ARRAY_PUSH(kept, "GLIBC_TUNABLES=glibc.malloc.hugetlb=1");
    for (char **entry = environ; entry && *entry; entry++)
        if (text_starts_with(*entry, "LD_") || text_starts_with(*entry, "GLIBC_") ||
            text_starts_with(*entry, "MALLOC_") || strstr(*entry, "SAN_OPTIONS="))
            ARRAY_PUSH(kept, *entry);
    ARRAY_PUSH(kept, NULL);
    return kept.items;
}

/* The child gets its own process group, so that Ctrl-C does not kill it while the collector is
 * still finishing its work. */
static bool spawn(struct child *child, struct error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return error_errno(err, "creating a socket for the process that reads binaries");
    AUTO_CLOSE ours = ends[0];
    AUTO_CLOSE theirs = ends[1];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs, STDIN_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);

    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);

    char *argv[] = {program_invocation_name, PROTOCOL_CHILD_ARGUMENT, NULL};
    AUTO_FREE char **environment = child_environment();
    int failure =
        posix_spawn(&child->pid, "/proc/self/exe", &actions, &attributes, argv, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    errno = failure;
    if (failure != 0)
        return error_errno(err, "starting /proc/self/exe to read binaries");
    HOLD_LOCK(&child->mutex);
    child->socket = file_take(&ours);
    return true;
}

/* Sends all the bytes if the direction is POLLOUT, and receives them if it is POLLIN. */
static enum child_outcome transfer(struct child *child, short direction, void *bytes, size_t size,
                                   const struct descriptors *attached)
{
    for (size_t done = 0; done < size;) {
        if (child->cancelled)
            return CHILD_UNAVAILABLE;
        char *at = (char *)bytes + done;
        ssize_t count = direction == POLLOUT
                            ? protocol_send(child->socket, at, size - done, attached)
                            : recv(child->socket, at, size - done, MSG_DONTWAIT);
        if (count > 0) {
            done += (size_t)count;
            attached = NULL;
            continue;
        }
        if (count == 0 || errno == EPIPE || errno == ECONNRESET)
            return CHILD_DIED;
        if (errno != EAGAIN)
            return CHILD_UNAVAILABLE;
        int64_t left_ms = child->deadline_ms - clock_monotonic_ms();
        if (left_ms <= 0)
            return CHILD_TIMED_OUT;
        poll(&(struct pollfd){.fd = child->socket, .events = direction}, 1,
             (int)MIN(left_ms, INT_MAX));
    }
    return CHILD_OK;
}

static enum child_outcome receive_message(struct child *child, struct buffer *message)
{
    uint32_t size = 0;
    enum child_outcome outcome = transfer(child, POLLIN, &size, sizeof size, NULL);
    if (outcome != CHILD_OK)
        return outcome;
    if (size > PROTOCOL_MAX_MESSAGE_BYTES)
        return CHILD_DIED;
    message->size = 0;
    buffer_reserve(message, size);
    message->size = size;
    return transfer(child, POLLIN, message->data, size, NULL);
}

/* Stops the process after a transfer has failed, and describes the failure. Returns the outcome,
 * which a cancellation overrides. */
static enum child_outcome fail(struct child *child, enum child_outcome outcome, struct error *err)
{
    int transfer_errno = errno;
    int status = child_stop(child);
    if (child->cancelled) {
        error_set(err, ERROR_BUSY, "the collector is stopping");
        return CHILD_UNAVAILABLE;
    }
    errno = transfer_errno;
    if (outcome == CHILD_UNAVAILABLE)
        error_errno(err, "using the socket to the process that reads binaries");
    else if (outcome == CHILD_TIMED_OUT)
        error_set(err, ERROR_TIMEOUT, "the reader took more than %g s",
                  (double)child->timeout_ms / 1000);
    else if (WIFSIGNALED(status))
        error_set(err, ERROR_INPUT, "the reader died of signal %d", WTERMSIG(status));
    else
        error_set(err, ERROR_INPUT, "the reader exited with status %d", WEXITSTATUS(status));
    return outcome;
}

/* Waits for a new process to report whether it has confined itself. */
static bool await_start(struct child *child, struct error *err)
{
    static _Atomic bool has_warned;
    child->timeout_ms = START_TIMEOUT_MS;
    child->deadline_ms = clock_monotonic_ms() + START_TIMEOUT_MS;
    SCOPED_BUFFER status = {0};
    enum child_outcome outcome = receive_message(child, &status);
    if (outcome != CHILD_OK) {
        if (fail(child, outcome, err) == CHILD_UNAVAILABLE)
            return false;
        /* No file is to blame, because the process has not had one yet. */
        err->kind = ERROR_SYSTEM;
        return error_wrap(err, "starting the process that reads binaries");
    }
    struct cursor in = cursor_over(status.data, status.size);
    if (cursor_u8(&in) != ERROR_NONE && !atomic_exchange(&has_warned, true))
        log_warning("confining the process that reads binaries: %s; going on without seccomp",
                    cursor_string(&in));
    return true;
}

bool child_start(struct child *child, int64_t timeout_ms, struct error *err)
{
    if (child->cancelled)
        return error_set(err, ERROR_BUSY, "the collector is stopping");
    if (child->pid == 0) {
        bool has_started = spawn(child, err) && await_start(child, err);
        has_start_failed = !has_started && !child->cancelled;
        if (!has_started)
            return false;
    }
    child->timeout_ms = timeout_ms;
    child->deadline_ms = clock_monotonic_ms() + timeout_ms;
    return true;
}

void child_note_shortage(void)
{
    has_start_failed = true;
}

bool inspector_can_start(struct error *err)
{
    if (!has_start_failed)
        return true;
    struct child child = CHILD_INITIALIZER;
    bool has_started = child_start(&child, START_TIMEOUT_MS, err);
    child_stop(&child);
    return has_started;
}

enum child_outcome child_exchange(struct child *child, const struct buffer *message,
                                  const struct descriptors *attached, struct buffer *received,
                                  struct error *err)
{
    /* The length and the message are sent together, so that the child wakes only once. */
    uint32_t size = (uint32_t)message->size;
    SCOPED_BUFFER whole = {0};
    buffer_append(&whole, &size, sizeof size);
    buffer_append(&whole, message->data, message->size);
    enum child_outcome outcome = transfer(child, POLLOUT, whole.data, whole.size, attached);
    if (outcome == CHILD_OK)
        outcome = receive_message(child, received);
    return outcome == CHILD_OK ? CHILD_OK : fail(child, outcome, err);
}
