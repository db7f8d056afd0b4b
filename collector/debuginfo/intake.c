#include "collector/debuginfo/intake.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <unistd.h>

#include "shared/files.h"
#include "shared/text.h"

enum {
    EXAMINE_TIMEOUT_MS = 30000
};

struct intake {
    struct catalog *catalog;
    char *files_dir;
    struct inspector *inspector;
    struct work_queue *queue;
};

static bool check_claim(const struct arrival *arrival, struct error *err)
{
    char start[sizeof WIRE_SYMBOLS_MAGIC - 1];
    if (arrival->kind != WIRE_BINARY_ELF && file_read_at(arrival->fd, start, sizeof start, 0) &&
        memcmp(start, WIRE_SYMBOLS_MAGIC, sizeof start) == 0)
        return true;
    struct binary_id actual;
    if (!binary_id_of_elf(&actual, arrival->fd))
        return error_set(err, ERROR_INPUT, "it is not %s",
                         arrival->kind == WIRE_BINARY_ELF ? "an ELF file" : "a symbol list");
    return binary_id_equal(&actual, &arrival->id) ||
           error_set(err, ERROR_INPUT, "its build-id is %s", BINARY_ID_HEX(&actual));
}

static bool hash_contents(int fd, struct binary_file *file, struct error *err)
{
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool ok = context && EVP_DigestInit_ex(context, EVP_sha256(), NULL);
    AUTO_FREE uint8_t *block = memory_zeroed(128, KIB);
    ssize_t got = 0;
    for (file->size = 0; ok && (got = pread(fd, block, 128 * KIB, (off_t)file->size)) > 0;
         file->size += (size_t)got)
        ok = EVP_DigestUpdate(context, block, (size_t)got);
    uint8_t digest[EVP_MAX_MD_SIZE];
    ok = ok && got == 0 && EVP_DigestFinal_ex(context, digest, NULL);
    EVP_MD_CTX_free(context);
    if (!ok)
        return error_errno(err, "hashing it");
    text_to_hex(digest, (sizeof file->sha256 - 1) / 2, file->sha256);
    return true;
}

static void take_in(void *context, struct work_item *item)
{
    struct intake *intake = context;
    struct arrival *arrival = CONTAINER_OF(item, struct arrival, item);
    struct error err;
    struct examination found = {0};
    bool accepted = check_claim(arrival, &err) &&
                    hash_contents(arrival->fd, &arrival->file, &err) &&
                    inspector_examine(intake->inspector, arrival->path, &found, &err);
    arrival->file.features = found.features;
    accepted = accepted &&
               (fsync(arrival->fd) == 0 || error_errno(&err, "writing %s", arrival->path)) &&
               catalog_add_file(intake->catalog, &arrival->id, arrival->path, &arrival->file, &err);
    intake_abandon(arrival);
    arrival->done(arrival, accepted ? NULL : &err);
}

struct intake *intake_create(struct catalog *catalog, const char *files_dir)
{
    struct intake *intake = NEW(struct intake);
    intake->catalog = catalog;
    intake->files_dir = string_copy(files_dir);
    intake->inspector = inspector_create(files_dir, EXAMINE_TIMEOUT_MS);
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
