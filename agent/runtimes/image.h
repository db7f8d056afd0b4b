/* Reads the exported symbols and the initial data of an untrusted ELF file, to find out whether it
 * holds a runtime. A lookup takes a few small reads, however large the file is. */
#pragma once
#include "shared/wire/elf_headers.h"

struct image {
    struct file_part file; /* Borrowed. */
    struct elf_headers headers;
    ARRAY(Elf64_Dyn) dynamic;

    /* Private. */
    uint64_t symbols_addr, names_addr, buckets_addr, chains_addr;
    uint32_t bucket_count;
    bool has_gnu_hash;
};

/* Fills a struct of zeroes. Fails unless the file is 64-bit ELF. Call image_deinit in either case.
 */
bool image_read_headers(struct image *image, struct file_part file);
void image_deinit(struct image *image);

/* Returns the value of the dynamic section's entry with this tag, or 0. */
uint64_t image_dynamic_value(const struct image *image, int64_t tag);

/* Reads the bytes that the file has for an address, which are not relocated. */
bool image_read(const struct image *image, uint64_t elf_addr, void *out, size_t size);

/* Looks up a symbol that the file defines and exports. */
bool image_symbol(const struct image *image, const char *name, Elf64_Sym *out);
/* Returns such a symbol's address, or 0. */
uint64_t image_address(const struct image *image, const char *name);
