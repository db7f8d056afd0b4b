#include "collector/binaries/intake.h"

#include <fcntl.h>
#include <unistd.h>

#include "collector/binaries/relatives.h"
#include "collector/binaries/source_pack.h"
#include "shared/base/files.h"

#define EXAMINE_TIMEOUT_MS 30000

struct intake {
    struct catalog *catalog;
    const char *files_dir;
    struct inspector *inspector;
    struct work_queue *queue;
};

static bool identify(struct inspector *inspector, const struct incoming_file *incoming,
                     struct identity *identity, struct error *err)
{
    bool takes_symbol_list = code_kind_has(incoming->kind, CODE_TAKES_SYMBOL_LIST);
    char magic[sizeof WIRE_SYMBOLS_MAGIC - 1];
    if (takes_symbol_list && file_read_at(incoming->fd, magic, sizeof magic, 0) &&
        memcmp(magic, WIRE_SYMBOLS_MAGIC, sizeof magic) == 0) {
        /* A symbol list contains no binary id, so the id that the caller expects is trusted. */
        *identity = (struct identity){.id = incoming->id, .features = FILE_HAS_SYMBOLS};
        return true;
    }
    if (takes_symbol_list && !binary_id_is_elf(incoming->fd))
        return error_set(err, ERROR_INPUT, "it is neither an ELF file nor a symbol list");
    if (!identity_read(inspector, incoming->fd, incoming->path, identity, err))
        return false;
    struct binary_id claimed = binary_id_without_fingerprint(&incoming->id);
    if (claimed.size > 0 && !identity_has_id(identity, &claimed))
        return error_set(err, ERROR_INPUT, "its build-id is %s", BINARY_ID_HEX(&identity->id));
    /* What an agent uploads without a fingerprint is by definition the binary without one. */
    if (!(identity->features & FILE_HAS_BUILD_ID) ||
        (incoming->has_run && !incoming->id.fingerprint))
        return true;
    if (!fingerprint_read(file_part_whole(incoming->fd), &identity->id.fingerprint))
        return error_errno(err, "reading it");
    return !incoming->has_run || identity->id.fingerprint == incoming->id.fingerprint ||
           error_set(err, ERROR_INPUT, "it has the right build-id, but is not the file that ran");
}

static bool check_and_store(const struct intake *intake, struct inspector *inspector,
                            struct incoming_file *incoming, struct error *err)
{
    struct checksums sums;
    struct identity identity = {0};
    if (!checksums_of_file(incoming->fd, &sums, err))
        return false;
    if (incoming->sha256 && strcmp(incoming->sha256, sums.sha256) != 0)
        return error_set(err, ERROR_INPUT, "its SHA-256 is %s; did it change on the way?",
                         sums.sha256);
    if (incoming->file.source == FILE_SOURCE_OPERATOR && source_pack_is_in(incoming->fd))
        return catalog_add_sources(intake->catalog, incoming->path, &incoming->id,
                                   &incoming->reserved_bytes, &incoming->result, err);
    if (!identify(inspector, incoming, &identity, err))
        return false;
    if (fsync(incoming->fd) != 0)
        return error_errno(err, "writing %s", incoming->path);

    struct binary_file *file = &incoming->file;
    memcpy(file->sha256, sums.sha256, sizeof file->sha256);
    file->size = sums.size;
    file->crc = sums.crc;
    file->features = identity.features;
    incoming->id = identity.id;
    if (!catalog_add_file(intake->catalog, &identity, incoming->path, file,
                          &incoming->reserved_bytes, &incoming->result, err))
        return false;
    if (incoming->result == CATALOG_ADDED && (identity.features & FILE_HAS_BUILD_ID))
        incoming->result =
            relatives_share_new_file(intake->catalog, inspector, &identity.id, file->sha256);
    return catalog_await_saves(intake->catalog, &identity.id, err);
}

bool intake_run(const struct intake *intake, struct inspector *inspector,
                struct incoming_file *incoming, struct error *err)
{
    bool accepted = check_and_store(intake, inspector, incoming, err);
    intake_abandon(incoming);
    return accepted;
}

static void take_in(void *context, struct work_item *item)
{
    struct intake *intake = context;
    struct incoming_file *incoming = CONTAINER_OF(item, struct incoming_file, item);
    struct error err;
    bool accepted = intake_run(intake, intake->inspector, incoming, &err);
    incoming->done(incoming, accepted ? NULL : &err);
}

struct inspector *intake_create_inspector(const struct intake *intake)
{
    return inspector_create(intake->files_dir, EXAMINE_TIMEOUT_MS);
}

struct intake *intake_create(struct catalog *catalog, const char *files_dir)
{
    struct intake *intake = NEW(struct intake);
    *intake = (struct intake){catalog, files_dir};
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
    free(intake);
}

bool intake_begin(const struct intake *intake, struct incoming_file *incoming, struct error *err)
{
    AUTO_FREE char *path = catalog_incoming_template(intake->catalog);
    incoming->fd = mkostemp(path, O_CLOEXEC);
    if (incoming->fd < 0)
        return error_errno(err, "creating a file in %s", intake->files_dir);
    incoming->path = TAKE(path);
    incoming->catalog = intake->catalog;
    return true;
}

bool intake_reserve(struct incoming_file *incoming, uint64_t bytes, struct error *err)
{
    return catalog_reserve(incoming->catalog, bytes, &incoming->reserved_bytes, err);
}

void intake_set_origin(struct incoming_file *incoming, enum file_source source, const char *place)
{
    static const char *const prefixes[] = {
        [FILE_SOURCE_AGENT] = "agent",
        [FILE_SOURCE_DEBUGINFOD] = "debuginfod",
        [FILE_SOURCE_DEBUG_DIR] = "debug-dir",
        [FILE_SOURCE_OPERATOR] = "added",
    };
    AUTO_FREE char *origin = string_format("%s %s", prefixes[source], place);
    incoming->file.source = source;
    binary_record_copy_text(incoming->file.origin, sizeof incoming->file.origin, origin);
}

void intake_submit(struct intake *intake, struct incoming_file *incoming)
{
    work_queue_push(intake->queue, &incoming->item);
}

void intake_abandon(struct incoming_file *incoming)
{
    if (!incoming->path)
        return;
    file_close(&incoming->fd);
    unlink(incoming->path);
    free(TAKE(incoming->path));
    catalog_unreserve(incoming->catalog, &incoming->reserved_bytes);
}
