#include "collector/binaries/identity.h"

#include <elf.h>
#include <libdeflate.h>
#include <openssl/evp.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

#define BLOCK_BYTES (128 * KIB)

bool checksums_of_file(int fd, struct checksums *sums, struct error *err)
{
    *sums = (struct checksums){0};
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool ok = context && EVP_DigestInit_ex(context, EVP_sha256(), NULL);
    AUTO_FREE uint8_t *block = memory_zeroed(BLOCK_BYTES, 1);
    ssize_t got = 0;
    while (ok && (got = pread(fd, block, BLOCK_BYTES, (off_t)sums->size)) > 0) {
        ok = EVP_DigestUpdate(context, block, (size_t)got);
        sums->crc = libdeflate_crc32(sums->crc, block, (size_t)got);
        sums->size += (size_t)got;
    }
    uint8_t digest[EVP_MAX_MD_SIZE];
    ok = ok && got == 0 && EVP_DigestFinal_ex(context, digest, NULL);
    EVP_MD_CTX_free(context);
    if (!ok)
        return error_errno(err, "reading it");
    text_to_hex(digest, SHA256_HEX_LENGTH / 2, sums->sha256);
    return true;
}

bool identity_read(struct inspector *inspector, int fd, const char *path, struct identity *identity,
                   struct error *err)
{
    if (!binary_id_is_elf(fd))
        return error_set(err, ERROR_INPUT, "it is not an ELF file");
    struct examination found = {0};
    if (!inspector_examine(inspector, path, &found, err))
        return false;
    *identity = (struct identity){.features = found.features, .debuglink = found.debuglink};
    if (binary_id_from_build_id(&identity->id, fd)) {
        identity->features |= FILE_HAS_BUILD_ID;
        identity->layout = fingerprint_read_layout(file_part_whole(fd));
    } else if (found.companion_id.size > 0) {
        identity->id = found.companion_id;
    } else if (!binary_id_of_elf(&identity->id, fd)) {
        return error_errno(err, "reading it");
    }
    if (found.unit_count > 0 && !(identity->features & FILE_HAS_BUILD_ID)) {
        identity->features |= FILE_HAS_SPLIT_UNITS;
        identity->unit_ids = found.unit_ids;
        identity->unit_count = found.unit_count;
    }
    return true;
}

bool identity_has_id(const struct identity *identity, const struct binary_id *id)
{
    for (size_t i = 0; i < identity->unit_count; i++)
        if (binary_id_equal(&identity->unit_ids[i], id))
            return true;
    return binary_id_equal(&identity->id, id);
}

bool identity_is_plain_object(int fd, const char *path)
{
    Elf32_Half type; /* e_type has the same offset in 32-bit and 64-bit files. */
    struct binary_id id;
    return file_read_at(fd, &type, sizeof type, offsetof(Elf32_Ehdr, e_type)) && type == ET_REL &&
           !text_ends_with(path, ".dwo") && !text_ends_with(path, ".dwp") &&
           !text_ends_with(path, ".debug") && !text_ends_with(path, ".sup") &&
           !strstr(path, ".dwz") && !binary_id_from_build_id(&id, fd);
}
