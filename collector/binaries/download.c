#include "collector/binaries/download.h"

#include <dlfcn.h>
#include <elfutils/debuginfod.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/binaries/peer_offer.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

#define CHILD_ARGUMENT "--internal-download"

enum {
    POLL_MS = 100,
    STATUS_OF_OUTCOME = 64, /* Added to an outcome, to tell it from other exit statuses. */
};

/* The child prints its reason and exits with its outcome. */
static _Noreturn void conclude(enum download_outcome outcome, const char *reason)
{
    file_write_all(STDOUT_FILENO, reason, strlen(reason));
    _exit(STATUS_OF_OUTCOME + (int)outcome);
}

/* The library reports every HTTP error as ENOENT, and only its trace has the status. */
static int http_status_in_trace(int trace_fd)
{
    static const char marker[] = "returned error: ";
    char tail[4096] = {0};
    off_t start = MAX(lseek(trace_fd, 0, SEEK_END) - (off_t)sizeof tail + 1, 0);
    const char *found =
        pread(trace_fd, tail, sizeof tail - 1, start) > 0 ? strstr(tail, marker) : NULL;
    return found ? (int)strtol(found + strlen(marker), NULL, 10) : 0;
}

static _Noreturn void conclude_failure(int cause, int status)
{
    if (status != 0 && status != 404)
        conclude(DOWNLOAD_FAILED, string_format("it answered with HTTP %d", status));
    switch (cause) {
    case ENOENT:
        conclude(DOWNLOAD_NOT_FOUND, "not found");
    case ETIME:
    case ETIMEDOUT:
        conclude(DOWNLOAD_UNREACHABLE, "it timed out");
    case ECONNREFUSED:
    case EHOSTUNREACH:
        conclude(DOWNLOAD_UNREACHABLE, "cannot connect");
    case EFBIG:
        conclude(DOWNLOAD_FAILED, "the file is larger than --debuginfod-max-size");
    case EIO: /* A short write, as at the limit on file size. */
        conclude(DOWNLOAD_FAILED,
                 "the file is larger than --debuginfod-max-size or the free space");
    default:
        conclude(DOWNLOAD_FAILED, strerror(cause));
    }
}

static void *load(void *library, const char *name)
{
    void *function = library ? dlsym(library, name) : NULL;
    if (!function)
        conclude(DOWNLOAD_UNREACHABLE, "cannot load " DEBUGINFOD_SONAME "; install it");
    return function;
}

#define LOAD(library, name) ((__typeof__(&(name)))load(library, #name))

/* Before elfutils 0.188 the library does not tell the headers. */
static bool is_relayed(void *library, debuginfod_client *client)
{
    const char *(*get_headers)(debuginfod_client *) = dlsym(library, "debuginfod_get_headers");
    const char *headers = get_headers ? get_headers(client) : NULL;
    const char *header = strcasestr(headers ?: "", OFFER_SOURCE_HEADER ":");
    return header && strtoull(strchr(header, ':') + 1, NULL, 10) == FILE_SOURCE_AGENT;
}

/* The library is loaded here and not linked, because it brings some thirty others, which every
 * start of the collector and of its inspectors would pay for. */
void download_main(int argc, char **argv)
{
    if (argc != 5 || strcmp(argv[1], CHILD_ARGUMENT) != 0)
        return;
    const char *type = argv[2], *hex = argv[3], *target_path = argv[4];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* The library's limit holds only for a server that states the size. */
    rlim_t max_bytes = strtoull(getenv(DEBUGINFOD_MAXSIZE_ENV_VAR) ?: "0", NULL, 10);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){max_bytes, max_bytes});
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});

    void *library = dlopen(DEBUGINFOD_SONAME, RTLD_LAZY);
    debuginfod_client *client = LOAD(library, debuginfod_begin)();
    if (!client)
        conclude(DOWNLOAD_FAILED, "libdebuginfod did not start");
    int trace_fd = memfd_create("trace", MFD_CLOEXEC);
    LOAD(library, debuginfod_set_verbose_fd)(client, trace_fd);
    __auto_type find = strcmp(type, "executable") == 0 ? LOAD(library, debuginfod_find_executable)
                                                       : LOAD(library, debuginfod_find_debuginfo);
    char *path = NULL;
    int result = find(client, (const unsigned char *)hex, 0, &path);
    if (result < 0)
        conclude_failure(-result, http_status_in_trace(trace_fd));
    if (rename(path, target_path) != 0)
        conclude(DOWNLOAD_FAILED, strerror(errno));
    conclude(is_relayed(library, client) ? DOWNLOAD_RELAYED : DOWNLOAD_DONE, "");
}

struct environment {
    ARRAY(char *) entries;
};

static void environment_deinit(struct environment *environment)
{
    ARRAY_EACH (entry, environment->entries)
        free(*entry);
    ARRAY_FREE(environment->entries);
}

/* Keeps proxies, certificates and the file of headers; the library's other settings are ours. */
static void environment_init(struct environment *environment, const struct download *download)
{
    for (char **entry = environ; *entry; entry++)
        if (!text_starts_with(*entry, "DEBUGINFOD_") ||
            text_starts_with(*entry, DEBUGINFOD_HEADERS_FILE_ENV_VAR "="))
            ARRAY_PUSH(environment->entries, string_copy(*entry));
    char *settings[] = {
        string_format(DEBUGINFOD_URLS_ENV_VAR "=%s", download->url),
        string_format(DEBUGINFOD_CACHE_PATH_ENV_VAR "=%s", download->scratch_dir),
        string_format(DEBUGINFOD_TIMEOUT_ENV_VAR "=%" PRId64, (download->stall_ms + 999) / 1000),
        string_format(DEBUGINFOD_MAXSIZE_ENV_VAR "=%" PRIu64, download->max_bytes),
        string_copy(DEBUGINFOD_RETRY_LIMIT_ENV_VAR "=0"),
        NULL,
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        ARRAY_PUSH(environment->entries, settings[i]);
}

static bool spawn(const struct download *download, int output_fd, pid_t *pid, struct error *err)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output_fd, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);

    sigset_t none, size_limit;
    sigemptyset(&none);
    sigemptyset(&size_limit);
    sigaddset(&size_limit, SIGXFSZ);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &size_limit);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
                                              POSIX_SPAWN_SETSIGDEF);

    SCOPED(environment) environment = {0};
    environment_init(&environment, download);
    struct binary_id_text hex = binary_id_format(download->id);
    char *argv[] = {
        program_invocation_name,
        CHILD_ARGUMENT,
        download->executable ? "executable" : "debuginfo",
        hex.text,
        (char *)download->target_path,
        NULL,
    };
    int failure =
        posix_spawn(pid, "/proc/self/exe", &actions, &attributes, argv, environment.entries.items);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    errno = failure;
    return failure == 0 || error_errno(err, "starting a download");
}

static int reap(pid_t pid)
{
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    return status;
}

static enum download_outcome read_outcome(pid_t pid, int input_fd, struct error *err)
{
    char reason[200] = {0};
    bool has_reason = read(input_fd, reason, sizeof reason - 1) > 0;
    int status = reap(pid);
    int outcome = WIFEXITED(status) ? WEXITSTATUS(status) - STATUS_OF_OUTCOME : -1;
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ)
        error_set(err, ERROR_INPUT, "the file is larger than --debuginfod-max-size");
    else
        error_set(err, ERROR_SYSTEM, "%s", has_reason ? reason : "the download crashed");
    return outcome >= 0 && outcome < DOWNLOAD_UNWANTED ? outcome : DOWNLOAD_FAILED;
}

static enum download_outcome supervise(const struct download *download, struct error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        error_errno(err, "starting a download");
        return DOWNLOAD_FAILED;
    }
    AUTO_CLOSE ours = ends[0];
    AUTO_CLOSE theirs = ends[1];
    pid_t pid;
    if (!spawn(download, theirs, &pid, err))
        return DOWNLOAD_FAILED;
    file_close(&theirs);

    int64_t deadline_ms = clock_monotonic_ms() + download->total_ms;
    bool wanted = true;
    while (wanted && clock_monotonic_ms() < deadline_ms) {
        if (poll(&(struct pollfd){ours, POLLIN}, 1, POLL_MS) > 0)
            return read_outcome(pid, ours, err);
        wanted = download->is_wanted(download->context);
    }
    kill(pid, SIGKILL);
    reap(pid);
    error_set(err, ERROR_TIMEOUT, "it timed out");
    return wanted ? DOWNLOAD_UNREACHABLE : DOWNLOAD_UNWANTED;
}

enum download_outcome download_run(const struct download *download, struct error *err)
{
    if (!file_make_dirs(download->scratch_dir, 0700, err))
        return DOWNLOAD_FAILED;
    enum download_outcome outcome = supervise(download, err);
    download_remove_scratch(download->scratch_dir);
    return outcome;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    remove(path);
    return 0;
}

void download_remove_scratch(const char *dir)
{
    nftw(dir, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
