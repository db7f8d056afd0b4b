/* A fingerprint tells apart the ELF files that claim one build-id. It is a number in four parts:
 *
 *   contents   A hash of the instructions, combined with a hash of the function symbols.
 *   level      Whether the file has no symbols, symbols, or DWARF.
 *   placement  Where the code lies in the file, which patchelf changes.
 *   shape      A hash of the addresses and sizes of the code sections, or 0 without sections.
 *
 * A stripped file, its original and its separate debug file have the same shape, so a collector
 * finds them by it and compares them. The fingerprint 0 means that it is unknown, or that the file
 * describes no code. Agents and collectors must compute the same numbers; see schema/wire.md. */
#pragma once
#include "shared/base/files.h"

#define FINGERPRINT_SHAPE UINT64_C(0xfffff)
#define FINGERPRINT_PLACEMENT (UINT64_C(0x3ff) << 20)
#define FINGERPRINT_LAYOUT (FINGERPRINT_SHAPE | FINGERPRINT_PLACEMENT)

enum names_level {
    NAMES_NONE,
    NAMES_SYMBOLS,
    NAMES_DWARF,
};

/* What a fingerprint is made from. */
struct elf_digest {
    uint32_t layout; /* The shape and the placement. */
    enum names_level level;
    uint32_t code;    /* 0 for a separate debug file. */
    uint32_t symbols; /* 0 for a stripped file. Removing only the DWARF does not change it. */
};

static inline uint64_t fingerprint_of(struct elf_digest digest)
{
    uint64_t contents = digest.code ^ digest.symbols;
    return digest.layout || digest.code
               ? contents << 32 | (uint64_t)digest.level << 30 | digest.layout
               : 0;
}

static inline enum names_level fingerprint_level(uint64_t fingerprint)
{
    return fingerprint >> 30 & 3;
}

/* Returns false if the shapes show that two files come from different programs. */
static inline bool fingerprints_may_be_related(uint64_t a, uint64_t b)
{
    return !(a & FINGERPRINT_SHAPE) || !(b & FINGERPRINT_SHAPE) || !((a ^ b) & FINGERPRINT_SHAPE);
}

/* Returns whether two files that are stripped alike differ in their code or their symbols. */
static inline bool fingerprints_conflict(uint64_t a, uint64_t b)
{
    return a && b && fingerprint_level(a) == fingerprint_level(b) && (a ^ b) >> 32;
}

/* Reads all of a file's code and symbols. Returns false, with errno set, if that fails. A file that
 * is not ELF gets zeroes. */
bool fingerprint_read_digest(struct file_part file, struct elf_digest *digest);
bool fingerprint_read(struct file_part file, uint64_t *fingerprint);
/* Returns the shape and the placement, for which it reads only the file's headers. */
uint32_t fingerprint_read_layout(struct file_part file);
