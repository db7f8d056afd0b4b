#include "collector/http/sql_child.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "collector/query/sqlite/user_sql.h"
#include "collector/store/database.h"
#include "shared/files.h"

#define CHILD_ARGUMENT "--answer-sql"

enum {
    MAX_ROWS = 100000,
    MAX_HEAP_MIB = 256,
    MAX_VALUE_MIB = 16,
    MAX_SORT_FILE_MIB = 1024,
    NICENESS = 10, /* Ingest comes first. */
};

static _Noreturn void conclude(const struct error *err)
{
    fputs(err->text, stderr);
    _exit(err->kind);
}

static int count_row(unsigned event, void *context, void *statement, void *unused)
{
    (void)event, (void)statement, (void)unused;
    size_t *count = context;
    if (++*count <= MAX_ROWS)
        return 0;
    struct error err;
    error_set(&err, ERROR_INPUT, "the result has more than %d rows; add a LIMIT", MAX_ROWS);
    conclude(&err);
}

static bool answer(const char *data_dir, size_t row_limit, struct renderer *renderer,
                   struct error *err)
{
    SCOPED_BUFFER query = {0};
    if (!file_read("/proc/self/fd/0", SIZE_MAX / 2, &query, err))
        return false;
    if (strlen(buffer_string(&query)) != query.size)
        return error_set(err, ERROR_INPUT, "the query holds a NUL byte; send it as UTF-8 text");
    sqlite3 *db = database_open_reader(data_dir, err);
    if (!db)
        return false;
    size_t row_count = 0;
    sqlite3_hard_heap_limit64((int64_t)(MAX_HEAP_MIB * MIB));
    sqlite3_limit(db, SQLITE_LIMIT_LENGTH, MAX_VALUE_MIB * MIB);
    sqlite3_limit(db, SQLITE_LIMIT_ATTACHED, 0);
    sqlite3_trace_v2(db, SQLITE_TRACE_ROW, count_row, &row_count);
    if (user_sql_run(db, buffer_string(&query), row_limit, renderer, err))
        return fflush(stdout) == 0 || error_errno(err, "writing the result");
    if (sqlite3_errcode(db) == SQLITE_NOMEM || sqlite3_errcode(db) == SQLITE_TOOBIG)
        error_set(err, ERROR_INPUT,
                  "the query needs more than %d MiB of memory, or %d MiB for one value; narrow it",
                  MAX_HEAP_MIB, MAX_VALUE_MIB);
    return false;
}

void sql_child_main(int argc, char **argv)
{
    if (argc != 6 || strcmp(argv[1], CHILD_ARGUMENT) != 0)
        return;
    const char *data_dir = argv[2], *format = argv[3], *row_limit = argv[4], *width = argv[5];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setpriority(PRIO_PROCESS, 0, NICENESS);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){MAX_SORT_FILE_MIB * MIB, MAX_SORT_FILE_MIB * MIB});
    struct renderer renderer = {.out = stdout, .terminal_width = strtoull(width, NULL, 10)};
    struct error err;
    if (!render_parse_format(format, &renderer.format, &err) ||
        !answer(data_dir, strtoull(row_limit, NULL, 10), &renderer, &err))
        conclude(&err);
    _exit(0);
}

bool sql_child_start(const struct sql_child_setup *setup, pid_t *pid, struct error *err)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, setup->query_fd, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, setup->result_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, setup->complaint_fd, STDERR_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
    AUTO_FREE char *row_limit = string_format("%" PRIu64, setup->row_limit);
    AUTO_FREE char *width = string_format("%" PRIu64, setup->terminal_width);
    char *argv[] = {
        program_invocation_name,
        CHILD_ARGUMENT,
        (char *)setup->data_dir,
        (char *)setup->format,
        row_limit,
        width,
        NULL,
    };
    errno = posix_spawn(pid, "/proc/self/exe", &actions, NULL, argv, environ);
    bool started = errno == 0 || error_errno(err, "starting a process for the query");
    posix_spawn_file_actions_destroy(&actions);
    return started;
}
