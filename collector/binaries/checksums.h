/* The two sums by which whole files are known. */
#pragma once
#include <stdint.h>

#include "shared/base/error.h"

enum {
    SHA256_HEX_LENGTH = 64
};

struct checksums {
    char sha256[SHA256_HEX_LENGTH + 1]; /* Hex; names the file in the store. */
    uint32_t crc;                       /* As in .gnu_debuglink. */
    uint64_t size;
};

bool checksums_of_file(int fd, struct checksums *sums, struct error *err);
