#include "collector/binaries/checksums.h"

#include <libdeflate.h>
#include <openssl/evp.h>
#include <unistd.h>

#include "shared/base/memory.h"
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
