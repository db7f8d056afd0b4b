#include "collector/http/query_child.h"

#include <errno.h>
#include <event2/http.h>
#include <locale.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "collector/query/questions/question.h"
#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

#define CHILD_ARGUMENT "--answer"

enum {
    MAX_SORT_FILE_MIB = 1024,
    CHILD_ARGUMENT_COUNT = 8,
    NICENESS = 10, /* Ingest comes first. */
};

struct asking {
    const struct question *question;
    struct options options;
    uint64_t terminal_width;
};

/* The C library would take a path for a file of rules. */
static bool set_zone(const char *zone, struct error *err)
{
    if (*zone == '/' || *zone == ':' || strstr(zone, ".."))
        return error_set(err, ERROR_USAGE, "tz: give a name such as Europe/Oslo, or a POSIX rule");
    setenv("TZ", zone, 1);
    tzset();
    return true;
}

static bool add_parameter(struct asking *asking, const char *name, const char *value,
                          struct error *err)
{
    if (strcmp(name, "tz") == 0)
        return set_zone(value, err);
    if (strcmp(name, "width") == 0)
        return units_parse_count(value, 0, UINT16_MAX, &asking->terminal_width, err) ||
               error_wrap(err, "width");
    const struct option_spec *spec = question_find_option(asking->question, name);
    if (!spec)
        return error_set(err, ERROR_USAGE, "%s takes no parameter '%s'", asking->question->name,
                         name);
    AUTO_FREE char *origin = string_format("--%s", name);
    return options_add(&asking->options, spec, spec->argument || *value ? value : "1", origin, err);
}

static bool read_parameters(struct asking *asking, char *rest, struct error *err)
{
    if (asking->question->remote_format)
        add_parameter(asking, "format", asking->question->remote_format, err);
    for (char *pair; (pair = strsep(&rest, "&"));) {
        AUTO_FREE char *name = evhttp_uridecode(strsep(&pair, "="), true, NULL);
        AUTO_FREE char *value = evhttp_uridecode(pair ?: "", true, NULL);
        if (*name && !add_parameter(asking, name, value, err))
            return false;
    }
    return true;
}

static bool answer(struct asking *asking, struct source_address address, struct error *err)
{
    SCOPED_BUFFER body = {0};
    if (!file_read("/proc/self/fd/0", SIZE_MAX / 2, &body, err))
        return false;
    if (strlen(buffer_string(&body)) != body.size)
        return error_set(err, ERROR_INPUT, "the query holds a NUL byte; send it as UTF-8 text");
    SCOPED(inquiry)
    inquiry = {&asking->options,     address, stdout, asking->terminal_width,
               buffer_string(&body), true};
    if (!question_answer(asking->question, &inquiry, err))
        return false;
    if (fflush(stdout) != 0)
        return error_errno(err, "writing the result");
    json_auto_t *outcome =
        json_pack("{ss sO}", "type", inquiry.content_type, "summary", inquiry.summary);
    json_dumpf(outcome, stderr, 0);
    return true;
}

static void accept_limits(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setpriority(PRIO_PROCESS, 0, NICENESS);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MAX_SORT_FILE_MIB * MIB, MAX_SORT_FILE_MIB * MIB});
#ifndef __SANITIZE_ADDRESS__
    rlim_t half = (rlim_t)sysconf(_SC_PHYS_PAGES) * (rlim_t)sysconf(_SC_PAGESIZE) / 2;
    setrlimit(RLIMIT_DATA, &(struct rlimit){half, half});
#endif
    AUTO_FCLOSE score = fopen("/proc/self/oom_score_adj", "we");
    if (score)
        fputs("1000", score);
}

static const char *unless_empty(const char *text)
{
    return *text ? text : NULL;
}

void query_child_main(int argc, char **argv)
{
    if (argc != CHILD_ARGUMENT_COUNT || strcmp(argv[1], CHILD_ARGUMENT) != 0)
        return;
    accept_limits();
    setlocale(LC_CTYPE, "C.UTF-8");
    struct asking asking = {question_find(argv[2])};
    struct source_address address = {
        argv[4], {unless_empty(argv[5]), unless_empty(argv[6]), unless_empty(argv[7])}};
    struct error err = {ERROR_USAGE};
    if (asking.question && read_parameters(&asking, argv[3], &err) &&
        answer(&asking, address, &err))
        _exit(0);
    fputs(err.text, stderr);
    _exit(err.kind);
}

bool query_child_start(const struct query_child_setup *setup, pid_t *pid, struct error *err)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, setup->body_fd, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, setup->result_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, setup->outcome_fd, STDERR_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
    const struct clickhouse_address *fleet = &setup->address.clickhouse;
    const char *argv[CHILD_ARGUMENT_COUNT + 1] = {
        program_invocation_name,
        CHILD_ARGUMENT,
        setup->question,
        setup->parameters,
        setup->address.data_dir,
        fleet->url ?: "",
        fleet->credentials_path ?: "",
        fleet->ca_path ?: "",
    };
    errno = posix_spawn(pid, "/proc/self/exe", &actions, NULL, (char **)argv, environ);
    bool started = errno == 0 || error_errno(err, "starting a process for the query");
    posix_spawn_file_actions_destroy(&actions);
    return started;
}
