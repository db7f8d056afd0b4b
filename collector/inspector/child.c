#include "collector/inspector/child.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/inspector/protocol.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/thread.h"

struct child {
    pid_t pid; /* 0 while there is no process. */
    int64_t deadline_ms;

    pthread_mutex_t mutex; /* Keeps child_cancel from a socket that is being replaced. */
    int socket;
    _Atomic bool cancelled;
};

struct child *child_create(void)
{
    struct child *child = NEW(struct child);
    child->socket = -1;
    pthread_mutex_init(&child->mutex, NULL);
    return child;
}

void child_destroy(struct child *child)
{
    if (!child)
        return;
    child_stop(child);
    pthread_mutex_destroy(&child->mutex);
    free(child);
}

void child_cancel(struct child *child)
{
    HOLD_LOCK(&child->mutex);
    child->cancelled = true;
    if (child->socket >= 0)
        shutdown(child->socket, SHUT_RDWR); /* Wakes the thread that waits on it. */
}

bool child_is_running(const struct child *child)
{
    return child->pid != 0;
}

/* Returns the wait status. */
static int kill_and_reap(struct child *child)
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

void child_stop(struct child *child)
{
    kill_and_reap(child);
}

/* The child fills tens of megabytes at once, and faulting them in page by page would take a third
 * of its time. An operator's own setting comes later, and so wins. Borrows the strings. */
static char **with_huge_pages(char **inherited)
{
    size_t count = 0;
    while (inherited && inherited[count])
        count++;
    char **environment = NEW_ARRAY(char *, count + 2);
    environment[0] = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1";
    for (size_t i = 0; i < count; i++)
        environment[i + 1] = inherited[i];
    return environment;
}

/* Returns an errno value. In a process group of its own, the child outlives a Ctrl-C and serves the
 * collector while that finishes its work. */
static int spawn(pid_t *pid, int socket)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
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
    AUTO_FREE char **environment = with_huge_pages(environ);
    int failure = posix_spawn(pid, "/proc/self/exe", &actions, &attributes, argv, environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static bool start(struct child *child, struct error *err)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return error_errno(err, "creating a socket for the process that reads binaries");
    AUTO_CLOSE ours = ends[0];
    AUTO_CLOSE theirs = ends[1];
    pid_t pid;
    errno = spawn(&pid, theirs);
    if (errno != 0)
        return error_errno(err, "starting /proc/self/exe to read binaries");
    HOLD_LOCK(&child->mutex);
    child->pid = pid;
    child->socket = file_take(&ours);
    return true;
}

/* Sends for POLLOUT and receives for POLLIN. */
static enum child_outcome transfer(struct child *child, short direction, void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        if (child->cancelled)
            return CHILD_UNAVAILABLE;
        char *at = (char *)bytes + done;
        ssize_t count = direction == POLLOUT
                            ? send(child->socket, at, size - done, MSG_DONTWAIT | MSG_NOSIGNAL)
                            : recv(child->socket, at, size - done, MSG_DONTWAIT);
        if (count > 0) {
            done += (size_t)count;
            continue;
        }
        if (count == 0 || errno != EAGAIN)
            return CHILD_DIED;
        int64_t left_ms = child->deadline_ms - clock_monotonic_ms();
        if (left_ms <= 0)
            return CHILD_TIMED_OUT;
        poll(&(struct pollfd){.fd = child->socket, .events = direction}, 1,
             (int)MIN(left_ms, INT_MAX));
    }
    return CHILD_ANSWERED;
}

static enum child_outcome converse(struct child *child, const struct buffer *request,
                                   struct buffer *reply)
{
    uint32_t size = (uint32_t)request->size;
    SCOPED_BUFFER message = {0}; /* In one piece, it wakes the child once. */
    buffer_append(&message, &size, sizeof size);
    buffer_append(&message, request->data, request->size);
    enum child_outcome outcome = transfer(child, POLLOUT, message.data, message.size);
    if (outcome == CHILD_ANSWERED)
        outcome = transfer(child, POLLIN, &size, sizeof size);
    if (outcome != CHILD_ANSWERED)
        return outcome;
    if (size > PROTOCOL_MAX_MESSAGE_BYTES)
        return CHILD_DIED;
    reply->size = 0;
    uint8_t *bytes = buffer_reserve(reply, size);
    reply->size = size;
    return transfer(child, POLLIN, bytes, size);
}

enum child_outcome child_exchange(struct child *child, const struct buffer *request,
                                  int64_t timeout_ms, struct buffer *reply, struct error *err)
{
    if (!child->cancelled && !child_is_running(child) && !start(child, err))
        return CHILD_UNAVAILABLE;
    child->deadline_ms = clock_monotonic_ms() + timeout_ms;
    enum child_outcome outcome = converse(child, request, reply);
    if (outcome == CHILD_ANSWERED)
        return outcome;

    int status = kill_and_reap(child);
    if (child->cancelled) {
        error_set(err, ERROR_BUSY, "the collector is stopping");
        return CHILD_UNAVAILABLE;
    }
    if (outcome == CHILD_TIMED_OUT)
        error_set(err, ERROR_TIMEOUT, "the reader took more than %g s", (double)timeout_ms / 1000);
    else if (WIFSIGNALED(status))
        error_set(err, ERROR_INPUT, "the reader died of signal %d", WTERMSIG(status));
    else
        error_set(err, ERROR_INPUT, "the reader exited with status %d", WEXITSTATUS(status));
    return outcome;
}
