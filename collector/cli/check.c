/* `farstack check`, which verifies a data directory and can repair it. */
#include <errno.h>
#include <inttypes.h>
#include <unistd.h>

#include "collector/binaries/identity.h"
#include "collector/cli/commands.h"
#include "collector/ingest/parking.h"
#include "collector/store/repair.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

struct check {
    const char *data_dir;
    bool repairs;
    size_t file_count, damaged_count; /* The damaged files include the database. */
    struct error *err;
};

static const struct option_spec check_options[] = {
    {"repair", NULL, "save all that can be read; no collector may be running"},
    {0},
};

/* Prints a line that may quote damaged data. */
static void print_fault(const char *file, const char *fault)
{
    AUTO_FREE char *text = string_format("%s is damaged: %s", file, fault);
    SCOPED_BUFFER line = {0};
    text_append_printable(&line, text);
    puts(buffer_string(&line));
}

static bool report_damaged_file(struct check *check, const char *path, const char *fault,
                                const char *effect)
{
    check->damaged_count++;
    print_fault(path, fault);
    if (!check->repairs)
        return true;
    if (unlink(path) != 0)
        return error_errno(check->err, "deleting %s", path);
    printf("  deleted it; %s\n", effect);
    return true;
}

/* A file in debuginfo/ is named by its SHA-256. Others are uploads that have not finished. */
static bool check_binary(void *context, const char *path)
{
    struct check *check = context;
    const char *name = text_basename(path);
    if (strlen(name) != SHA256_HEX_LENGTH || name[strspn(name, "0123456789abcdef")])
        return true;
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0) /* A collector may have just deleted it. */
        return errno == ENOENT || error_errno(check->err, "reading %s", path);
    log_progress("checking files: %zu so far", ++check->file_count);
    struct checksums sums;
    struct error fault = {.text = "its contents do not have the SHA-256 that is its name"};
    return (checksums_of_file(fd, &sums, &fault) && strcmp(sums.sha256, name) == 0) ||
           report_damaged_file(check, path, fault.text,
                               "the collector fetches it again, unless it came from `farstack "
                               "debuginfo add`");
}

static bool decode_parked(const char *dir, const struct batch_id *id, struct error *err)
{
    struct raw_batch raw = {0};
    SCOPED(decoded_batch) batch = {0};
    ZSTD_DCtx *zstd = ZSTD_createDCtx();
    bool ok =
        parked_file_read(dir, id, &raw, err) &&
        decoded_batch_decompress(&batch, zstd, cursor_over(raw.body.data, raw.body.size), err);
    ZSTD_freeDCtx(zstd);
    buffer_deinit(&raw.body);
    return ok;
}

static bool check_parked(void *context, const char *path)
{
    struct check *check = context;
    struct batch_id id;
    if (!parked_file_id(text_basename(path), &id))
        return true;
    log_progress("checking files: %zu so far", ++check->file_count);
    AUTO_FREE char *dir = string_format("%s/parked", check->data_dir);
    struct error fault;
    if (decode_parked(dir, &id, &fault) || fault.errno_value == ENOENT)
        return true;
    if (fault.kind != ERROR_INPUT && fault.errno_value != EIO) {
        *check->err = fault;
        return false;
    }
    const char *cause = strstr(fault.text, "is damaged: ");
    return report_damaged_file(check, path, cause ? cause + strlen("is damaged: ") : fault.text,
                               "the collector counts its samples as lost");
}

static bool check_directory(struct check *check, const char *name,
                            bool (*check_file)(void *, const char *))
{
    AUTO_FREE char *path = string_format("%s/%s", check->data_dir, name);
    if (access(path, R_OK | X_OK) != 0)
        return errno == ENOENT ||
               error_errno(check->err, "run this as the collector's user: reading %s", path);
    bool ok = file_walk(path, check_file, check);
    log_progress_end();
    return ok;
}

/* A missing file is no damage: a restored backup may have none, and the collector copes. */
static void note_missing_files(const char *data_dir, const struct store_check *database)
{
    ARRAY_EACH (name, database->files) {
        AUTO_FREE char *path = string_format("%s/debuginfo/%s", data_dir, *name);
        if (access(path, F_OK) != 0 && errno == ENOENT)
            log_info("%s is missing; the collector fetches it again if it can", path);
    }
}

static bool repair_database(const char *data_dir, struct error *err)
{
    SCOPED(repair_report) report = {0};
    if (!store_repair(data_dir, &report, err))
        return false;
    ARRAY_EACH (table, report.tables)
        printf("  table %s: saved %" PRId64 " rows; could not read %" PRId64 " pages and %" PRId64
               " other rows\n",
               table->name, table->saved_rows, table->bad_pages, table->bad_rows);
    printf("  saved %" PRId64 " samples, and lost %" PRId64 ", which `losses` now counts\n",
           report.samples, report.lost_samples);
    if (report.has_uncounted_losses)
        puts("  more may be lost, because the record of how many were taken is damaged too");
    if (report.samples_without_stack > 0)
        printf("  %" PRId64 " of the saved samples have lost all or part of their stack\n",
               report.samples_without_stack);
    if (report.locations_without_name > 0)
        printf("  %" PRId64 " code addresses have lost their names; the collector names those "
               "again whose binaries it has\n",
               report.locations_without_name);
    printf("  the damaged database is kept as %s; delete it when you are satisfied\n",
           report.damaged_path);
    return true;
}

static bool run_check(const struct options *options, struct error *err)
{
    struct check check = {.repairs = options_flag(options, "repair"), .err = err};
    if (!cli_data_dir(options, &check.data_dir, err))
        return false;
    AUTO_CLOSE lock = check.repairs ? store_lock_for_repair(check.data_dir, err) : -1;
    if (check.repairs && lock < 0)
        return false;

    SCOPED(store_check) database = {0};
    log_progress("checking the database");
    if (!store_check(check.data_dir, &database, err))
        return false;
    log_progress_end();
    ARRAY_EACH (fault, database.faults)
        print_fault("the database", *fault);
    check.damaged_count = database.faults.count > 0;
    if (check.damaged_count && check.repairs && !repair_database(check.data_dir, err))
        return false;
    note_missing_files(check.data_dir, &database);
    if (!check_directory(&check, "debuginfo", check_binary) ||
        !check_directory(&check, "parked", check_parked))
        return false;

    if (check.damaged_count && !check.repairs)
        return cli_flush(stdout, "standard output", err) &&
               error_set(err, ERROR_INPUT,
                         "%s is damaged; stop its collector, and run `farstack check --repair` or "
                         "restore a backup",
                         check.data_dir);
    printf("%s %s: checked the database and %zu files\n", check.data_dir,
           check.damaged_count ? "is repaired" : "is ok", check.file_count);
    return true;
}

const struct subcommand check_command = {
    .brief = "verify a data directory, and repair it",
    .syntax.program = "farstack check",
    .syntax.usage = "[--repair] [OPTIONS]",
    .syntax.summary =
        "Verifies the database, the files in DIR/debuginfo and the parked batches, and exits with\n"
        "1 if any is damaged. A repair keeps the damaged database aside, and deletes other\n"
        "damaged files.",
    .syntax.groups = {check_options, cli_source_options},
    .run = run_check,
};
