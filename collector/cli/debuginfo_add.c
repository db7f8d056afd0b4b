/* The command `farstack debuginfo add`, which uploads the ELF files among its operands. */
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/binaries/identity.h"
#include "collector/binaries/source_search.h"
#include "collector/cli/commands.h"
#include "collector/cli/session.h"
#include "collector/cli/source_upload.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

static const struct option_spec add_options[] = {
    {"sources", NULL, "also store the source files that the debuginfo names, read from here"},
    {"source-dir", "DIR", "read those files only under this directory", .repeats = true},
    {0},
};

struct addition {
    bool adds_sources, has_source_dirs;
    size_t source_count;
    struct strings paths;
    size_t next_path; /* The next file to upload. A second call of send_all resumes there. */
    /* How many files the collector stored, had already, had a better file for, or did not get. */
    size_t added, held, surpassed, failed;
};

static void addition_deinit(struct addition *addition)
{
    strings_deinit(&addition->paths);
}

static bool gather_file(void *context, const char *path)
{
    struct addition *addition = context;
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0) {
        log_error("%s: %s", path, strerror(errno));
        addition->failed++;
    } else if (binary_id_is_elf(fd) && !identity_is_plain_object(fd, path)) {
        STRINGS_ADD(&addition->paths, "%s", path);
    }
    return true;
}

static bool gather(struct addition *addition, const char *path, struct error *err)
{
    struct stat status;
    if (stat(path, &status) != 0 || access(path, R_OK) != 0)
        return error_errno(err, "%s", path);
    if (S_ISDIR(status.st_mode))
        return file_walk(path, gather_file, addition);
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0 || !binary_id_is_elf(fd))
        return error_set(err, ERROR_INPUT,
                         "%s is not an ELF file; give binaries, debug files, or directories of "
                         "them, and unpack archives first",
                         path);
    STRINGS_ADD(&addition->paths, "%s", path);
    return true;
}

static void print_result(const struct http_client *client, const char *what)
{
    AUTO_FREE char *line = string_format("%-9s %s %s", http_client_text(client, "state"),
                                         http_client_text(client, "id"), what);
    SCOPED_BUFFER printable = {0};
    text_append_printable(&printable, line);
    puts(buffer_string(&printable));
    fflush(stdout);
}

static bool send_sources(struct addition *addition, struct http_client *client, const char *path,
                         struct error *err)
{
    AUTO_FREE char *id = string_copy(http_client_text(client, "id"));
    size_t count = 0;
    if (!source_upload_run(client, path, id, addition->has_source_dirs, &count, err))
        return false;
    addition->source_count += count;
    AUTO_FREE char *what = string_format("%zu source file%s", count, count == 1 ? "" : "s");
    if (count > 0)
        print_result(client, what);
    return true;
}

static bool send_file(struct addition *addition, struct http_client *client, const char *path,
                      struct error *err)
{
    if (!http_client_upload(client, path, err))
        return false;
    const char *state = http_client_text(client, "state");
    addition->added += strcmp(state, "added") == 0;
    addition->held += strcmp(state, "held") == 0;
    addition->surpassed += strcmp(state, "surpassed") == 0;
    print_result(client, path);
    return !addition->adds_sources || send_sources(addition, client, path, err);
}

/* Uploads the remaining files. A refused file is reported, and the others are still sent. */
static bool send_all(void *context, struct http_client *client, struct error *err)
{
    struct addition *addition = context;
    for (; addition->next_path < addition->paths.list.count; addition->next_path++) {
        const char *path = addition->paths.list.items[addition->next_path];
        if (send_file(addition, client, path, err))
            continue;
        if (err->kind != ERROR_INPUT)
            return error_wrap(err, "adding %s", path);
        log_error("%s: %s", path, err->text);
        addition->failed++;
    }
    return true;
}

static bool upload(struct addition *addition, const struct options *options, struct error *err)
{
    struct session_setup setup = {.task = send_all, .context = addition};
    if (!options_text(options, "server", NULL))
        return cli_data_dir(options, &setup.data_dir, err) && session_run(&setup, err);
    SCOPED(http_client) client = {0};
    return http_client_init(&client, options, err) && send_all(addition, &client, err);
}

static bool run_add(const struct options *options, struct error *err)
{
    if (options->operand_count == 0)
        return error_set(err, ERROR_USAGE,
                         "name the files or directories to add; see 'farstack debuginfo add "
                         "--help'");
    if (!http_client_check_options(options, err) || !source_search_use_dirs(options, err))
        return false;
    SCOPED(addition)
    addition = {options_flag(options, "sources"),
                options_text(options, "source-dir", NULL) != NULL};
    if (addition.has_source_dirs && !addition.adds_sources)
        return error_set(err, ERROR_USAGE, "--source-dir only goes with --sources");
    for (size_t i = 0; i < options->operand_count; i++) {
        if (gather(&addition, options->operands[i], err))
            continue;
        if (options->operand_count == 1)
            return false;
        log_error("%s", err->text);
        addition.failed++;
    }
    if (addition.paths.list.count == 0)
        log_warning("found no ELF file to add");
    else if (upload(&addition, options, err))
        log_info("%zu added, %zu already held, %zu surpassed by better files", addition.added,
                 addition.held, addition.surpassed);
    else
        return false;
    if (addition.adds_sources && addition.source_count == 0 && addition.failed == 0)
        log_warning("stored no source file; --sources needs binaries that were built with -g, or "
                    "their debug files, and the source on this machine");
    return addition.failed == 0 ||
           error_set(err, ERROR_INPUT, "%zu %s could not be added; the reasons are above",
                     addition.failed, addition.failed == 1 ? "file" : "files");
}

const struct subcommand debuginfo_add_command = {
    .brief = "give the collector binaries and debug files",
    .syntax.program = "farstack debuginfo add",
    .syntax.usage = "[--data DIR | --server URL] [--sources] PATH...",
    .syntax.summary =
        "Stores binaries, debug files, and .dwo, .dwp and dwz files, and has the samples that\n"
        "need them named again. Directories are searched for ELF files. Adding a file twice does\n"
        "no harm.",
    .syntax.groups = {add_options, cli_source_options, http_client_options},
    .takes_operands = true,
    .run = run_add,
};
