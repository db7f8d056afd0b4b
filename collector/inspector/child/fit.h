/* Decides whether two ELF files that claim one build-id come from the same program. Only addresses
 * are compared, and never file offsets, which strip, objcopy and patchelf change. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/binary.h"

/* Either file may be a separate debug file. other_crc is the CRC-32 of the whole of `other`. */
enum file_fit fit_compare(struct elf_file *file, struct elf_file *other, uint32_t other_crc);
