#include "collector/http/query_child.h"

#include <errno.h>
#include <event2/http.h>
#include <inttypes.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "collector/query/report_options.h"
#include "collector/store/directory.h"
#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

#define CHILD_FLAG "--query"

enum {
    MAX_SORT_FILE_MIB = 1024,
    NICENESS = 10, /* Storing samples matters more than serving queries. */
};

/* The positions in the child's argv. */
enum {
    ARG_PROGRAM,
    ARG_FLAG,
    ARG_REPORT,
    ARG_PARAMETERS,
    ARG_MAX_BYTES,
    ARG_DATA_DIR,
    ARG_CLICKHOUSE_URL,
    ARG_CLICKHOUSE_CREDENTIALS,
    ARG_CLICKHOUSE_CA,
    ARG_COUNT,
};

/* Sets the client's time zone. It refuses paths, because libc would open any file named in TZ. */
static bool set_zone(const char *zone, struct error *err)
{
    if (*zone == '/' || *zone == ':' || strstr(zone, ".."))
        return error_set(err, ERROR_USAGE, "tz: give a name such as Europe/Oslo, or a POSIX rule");
    setenv("TZ", zone, 1);
    tzset();
    return true;
}

static bool add_parameter(struct options *options, uint64_t *width, const struct report *report,
                          const char *name, const char *value, struct error *err)
{
    if (strcmp(name, "tz") == 0)
        return set_zone(value, err);
    if (strcmp(name, "width") == 0)
        return units_parse_count(value, 0, UINT16_MAX, width, err) || error_wrap(err, "width");
    const struct option_spec *spec = report_find_option(report, name);
    if (!spec)
        return error_set(err, ERROR_USAGE, "%s takes no parameter '%s'", report->name, name);
    bool is_bare_switch = !spec->argument && !*value;
    AUTO_FREE char *origin = string_format("--%s", name);
    return options_add(options, spec, is_bare_switch ? "1" : value, origin, err);
}

/* Parses a URL's query string. evhttp_parse_query_str would refuse a bare name such as "invert". */
static bool decode_parameters(struct options *options, uint64_t *width, const struct report *report,
                              char *encoded, struct error *err)
{
    while (encoded) {
        char *pair = strsep(&encoded, "&");
        AUTO_FREE char *name = evhttp_uridecode(strsep(&pair, "="), true, NULL);
        AUTO_FREE char *value = evhttp_uridecode(pair ?: "", true, NULL);
        if (*name && !add_parameter(options, width, report, name, value, err))
            return false;
    }
    return true;
}

static bool run_query(const struct report *report, char *encoded_parameters,
                      const struct source_address *address, struct error *err)
{
    SCOPED(options) options = {0};
    uint64_t width = 0; /* The width of the terminal that the result must fit. */
    SCOPED_BUFFER body = {0};
    if (!decode_parameters(&options, &width, report, encoded_parameters, err) ||
        !file_read("/proc/self/fd/0", SIZE_MAX / 2, &body, err))
        return false;
    const char *sql = buffer_string(&body);
    if (strlen(sql) != body.size)
        return error_set(err, ERROR_INPUT, "the query holds a NUL byte; send it as UTF-8 text");

    SCOPED(report_request) request = {report, .sql = sql, .restricts_sql = true};
    request.format = RENDER_JSON;
    SCOPED(report_output) output = {.out = stdout, .terminal_width = width};
    memory_prefer_huge_pages();
    if (!report_request_parse(&request, &options, err) ||
        !report_run(&request, address, &output, err))
        return false;
    if (fflush(stdout) != 0)
        return error_errno(err, "writing the result");
    snapshot_summarize(request.filter.snapshot, output.summary);
    snapshot_summarize(request.base.snapshot, output.summary);
    json_auto_t *outcome =
        json_pack("{ss sO}", "type", output.content_type, "summary", output.summary);
    json_dumpf(outcome, stderr, 0);
    return true;
}

/* Opening ClickHouse already queries it. */
static bool run_probe(const struct source_address *address)
{
    struct warning_list warnings = {0};
    if (!address->clickhouse.url) {
        store_read_warnings(address->data_dir, &warnings);
        if (!store_has_collector(address->data_dir) && store_finds_damage(address->data_dir))
            warning_list_set(&warnings, WARNING_DAMAGE, NULL);
    }
    struct error err;
    OWNED(source) source = source_create(address, &err);
    if (!source)
        warning_list_set(&warnings, WARNING_UNREADABLE, err.text);
    return file_write_all(STDOUT_FILENO, &warnings, sizeof warnings);
}

static void exit_for_lack_of_memory(void)
{
    _exit(QUERY_EXIT_OUT_OF_MEMORY);
}

/* jansson would otherwise leave out of the result whatever it cannot allocate. */
static void *allocate_json(size_t size)
{
    return memory_resize(NULL, size, 1);
}

/* A thread's whole stack counts toward RLIMIT_DATA, and by default it is as large as `ulimit -s`.
 * A query's threads only watch for its end and look up host names. */
static void shrink_thread_stacks(void)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, MIB);
    pthread_setattr_default_np(&attributes);
    pthread_attr_destroy(&attributes);
}

/* Makes sure that a costly query harms only itself. The child ends with the server, runs at low
 * priority, has limited memory and temporary files, and is the OOM killer's first choice. */
static void limit_resources(rlim_t max_bytes)
{
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    setpriority(PRIO_PROCESS, 0, NICENESS);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MAX_SORT_FILE_MIB * MIB, MAX_SORT_FILE_MIB * MIB});
    if (max_bytes && !IS_SANITIZED) {
        setrlimit(RLIMIT_DATA, &(struct rlimit){max_bytes, max_bytes});
        shrink_thread_stacks();
    }
    memory_on_exhaustion(exit_for_lack_of_memory);
    json_set_alloc_funcs(allocate_json, free);
    AUTO_FCLOSE score = fopen("/proc/self/oom_score_adj", "we");
    if (score)
        fputs("1000", score);
}

static const char *null_if_empty(const char *text)
{
    return *text ? text : NULL;
}

void query_child_main(int argc, char **argv)
{
    if (argc != ARG_COUNT || strcmp(argv[ARG_FLAG], CHILD_FLAG) != 0)
        return;
    limit_resources(strtoull(argv[ARG_MAX_BYTES], NULL, 10));
    setlocale(LC_CTYPE, "C.UTF-8");
    const struct report *report = report_find(argv[ARG_REPORT]);
    struct source_address address = {
        .data_dir = argv[ARG_DATA_DIR],
        .clickhouse.url = null_if_empty(argv[ARG_CLICKHOUSE_URL]),
        .clickhouse.credentials_path = null_if_empty(argv[ARG_CLICKHOUSE_CREDENTIALS]),
        .clickhouse.ca_path = null_if_empty(argv[ARG_CLICKHOUSE_CA]),
    };
    if (strcmp(argv[ARG_REPORT], QUERY_CHILD_PROBE) == 0)
        _exit(!run_probe(&address));
    struct error err = {ERROR_USAGE};
    if (report && run_query(report, argv[ARG_PARAMETERS], &address, &err))
        _exit(0);
    fputs(err.text, stderr);
    if (err.errno_value == ENOMEM)
        exit_for_lack_of_memory();
    if (err.errno_value == ESTALE)
        _exit(QUERY_EXIT_SNAPSHOT_CHANGED);
    _exit(err.errno_value == EUCLEAN ? QUERY_EXIT_DAMAGE : (int)err.kind);
}

bool query_child_start(const struct query_job *job, const int fds[3], pid_t *pid, struct error *err)
{
    const struct source_address *address = job->address;
    AUTO_FREE char *max_bytes = string_format("%" PRIu64, job->max_bytes);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        posix_spawn_file_actions_adddup2(&actions, fds[fd], fd);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
    const char *argv[ARG_COUNT + 1] = {
        [ARG_PROGRAM] = program_invocation_name,
        [ARG_FLAG] = CHILD_FLAG,
        [ARG_REPORT] = job->report_name,
        [ARG_PARAMETERS] = job->parameters,
        [ARG_MAX_BYTES] = max_bytes,
        [ARG_DATA_DIR] = address->data_dir,
        [ARG_CLICKHOUSE_URL] = address->clickhouse.url ?: "",
        [ARG_CLICKHOUSE_CREDENTIALS] = address->clickhouse.credentials_path ?: "",
        [ARG_CLICKHOUSE_CA] = address->clickhouse.ca_path ?: "",
    };
    errno = posix_spawn(pid, "/proc/self/exe", &actions, NULL, (char **)argv, environ);
    bool started = errno == 0 || error_errno(err, "starting a process for the query");
    posix_spawn_file_actions_destroy(&actions);
    return started;
}
