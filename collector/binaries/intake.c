#include "collector/binaries/intake.h"

#include <fcntl.h>
#include <unistd.h>

#include "shared/base/files.h"

enum {
    EXAMINE_TIMEOUT_MS = 30000
};

struct intake {
    struct catalog *catalog;
    char *files_dir;
    struct inspector *inspector;
    struct work_queue *queue;
};

static bool is_symbol_list(int fd)
{
    char start[sizeof WIRE_SYMBOLS_MAGIC - 1];
    return file_read_at(fd, start, sizeof start, 0) &&
           memcmp(start, WIRE_SYMBOLS_MAGIC, sizeof start) == 0;
}

static bool identify(struct inspector *inspector, const struct arrival *arrival,
                     struct identity *identity, struct error *err)
{
    if (arrival->kind != CODE_ELF && is_symbol_list(arrival->fd)) {
        *identity = (struct identity){arrival->id, FILE_HAS_SYMBOLS};
        return true;
    }
    if (arrival->kind != CODE_ELF && !binary_id_is_elf(arrival->fd))
        return error_set(err, ERROR_INPUT, "it is neither an ELF file nor a symbol list");
    if (!identity_read(inspector, arrival->fd, arrival->path, identity, err))
        return false;
    return arrival->id.size == 0 || binary_id_equal(&identity->id, &arrival->id) ||
           error_set(err, ERROR_INPUT, "its build-id is %s", BINARY_ID_HEX(&identity->id));
}

static bool check_and_store(const struct intake *intake, struct inspector *inspector,
                            struct arrival *arrival, struct error *err)
{
    struct checksums sums;
    struct identity identity = {0};
    if (!checksums_of_file(arrival->fd, &sums, err))
        return false;
    if (arrival->sha256 && strcmp(arrival->sha256, sums.sha256) != 0)
        return error_set(err, ERROR_INPUT, "its SHA-256 is %s; did it change on the way?",
                         sums.sha256);
    if (!identify(inspector, arrival, &identity, err))
        return false;
    if (fsync(arrival->fd) != 0)
        return error_errno(err, "writing %s", arrival->path);

    struct binary_file *file = &arrival->file;
    memcpy(file->sha256, sums.sha256, sizeof file->sha256);
    file->size = sums.size;
    file->crc = sums.crc;
    file->features = identity.features;
    arrival->id = identity.id;
    return catalog_add_file(intake->catalog, &identity, arrival->path, file, &arrival->verdict,
                            err);
}

bool intake_run(const struct intake *intake, struct inspector *inspector, struct arrival *arrival,
                struct error *err)
{
    bool accepted = check_and_store(intake, inspector, arrival, err);
    intake_abandon(arrival);
    return accepted;
}

static void take_in(void *context, struct work_item *item)
{
    struct intake *intake = context;
    struct arrival *arrival = CONTAINER_OF(item, struct arrival, item);
    struct error err;
    bool accepted = intake_run(intake, intake->inspector, arrival, &err);
    arrival->done(arrival, accepted ? NULL : &err);
}

struct inspector *intake_create_inspector(const struct intake *intake)
{
    return inspector_create(intake->files_dir, EXAMINE_TIMEOUT_MS);
}

struct intake *intake_create(struct catalog *catalog, const char *files_dir)
{
    struct intake *intake = NEW(struct intake);
    intake->catalog = catalog;
    intake->files_dir = string_copy(files_dir);
    intake->inspector = intake_create_inspector(intake);
    intake->queue = work_queue_create("intake", take_in, intake);
    return intake;
}

void intake_destroy(struct intake *intake)
{
    if (!intake)
        return;
    work_queue_destroy(intake->queue);
    inspector_destroy(intake->inspector);
    free(intake->files_dir);
    free(intake);
}

bool intake_begin(const struct intake *intake, struct arrival *arrival, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/incoming-XXXXXX", intake->files_dir);
    arrival->fd = mkostemp(path, O_CLOEXEC);
    if (arrival->fd < 0)
        return error_errno(err, "creating a file in %s", intake->files_dir);
    arrival->path = TAKE(path);
    return true;
}

void intake_set_origin(struct arrival *arrival, enum file_source source, const char *place)
{
    static const char *const words[] = {
        [FILE_SOURCE_AGENT] = "agent",
        [FILE_SOURCE_DEBUGINFOD] = "debuginfod",
        [FILE_SOURCE_DEBUG_DIR] = "debug-dir",
        [FILE_SOURCE_OPERATOR] = "added",
    };
    intake_set_relayed_origin(arrival, source, words[source], place);
}

void intake_set_relayed_origin(struct arrival *arrival, enum file_source source, const char *way,
                               const char *place)
{
    AUTO_FREE char *origin = string_format("%s %s", way, place);
    arrival->file.source = source;
    holdings_copy_text(arrival->file.origin, sizeof arrival->file.origin, origin);
}

void intake_submit(struct intake *intake, struct arrival *arrival)
{
    work_queue_push(intake->queue, &arrival->item);
}

void intake_abandon(struct arrival *arrival)
{
    if (!arrival->path)
        return;
    file_close(&arrival->fd);
    unlink(arrival->path);
    free(TAKE(arrival->path));
}
