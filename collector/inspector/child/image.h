/* An image is one binary as the child sees it: its files, and the indexes over them, each of which
 * is built when it is first needed. An image needs neither a parent process nor the sandbox, so
 * tests and fuzz targets can use one directly. */
#pragma once
#include "collector/inspector/cfi/cfi.h"
#include "collector/inspector/dwarf/dwarf_index.h"
#include "collector/inspector/go/go_table.h"
#include "collector/inspector/symbols/symbols.h"

struct image;

struct image_parts {
    struct elf_file *files[FILE_ROLE_COUNT]; /* Each may be NULL. */
    struct error problem;                    /* Why a file could not be read, or all zeroes. */
    enum code_kind kind;
    bool use_dwarf;                            /* If false, no .debug section is read. */
    const struct companion_source *companions; /* May be NULL. It must outlive the image. */
};

struct image_size {
    size_t heap_bytes; /* An estimate, which includes libdw's memory. */
    size_t mapped_bytes;
};

/* Takes ownership of the files, even if it fails. It fails if no file suits the kind of code. */
struct image *image_create(const struct image_parts *parts, struct error *err);
void image_destroy(struct image *image); /* Accepts NULL. */

/* Returns the binary's file with the code, or its debug file or symbol list if it has no other. */
const struct elf_file *image_main_file(const struct image *image);
/* Returns the separate debug file or symbol list beside the main file, or NULL. */
const struct elf_file *image_extra_file(const struct image *image);
/* Returns a description of what could not be read, or "". */
const char *image_problem(const struct image *image);
struct image_size image_size(const struct image *image);

/* These convert between a location's offset and an ELF address. The kernel's offsets count from
 * _stext, a module's from its .text, and a symbol list's from 0. For an address outside the binary,
 * image_to_offset returns SITE_NO_OFFSET. */
bool image_to_addr(const struct image *image, uint64_t file_offset, uint64_t *elf_addr);
uint64_t image_to_offset(const struct image *image, uint64_t elf_addr);

/* Each of these returns NULL if the binary has no such table or symbol. */
struct cfi *image_cfi_at(struct image *image, uint64_t elf_addr, uint64_t *function_addr);
const struct symbol *image_symbol_at(struct image *image, uint64_t elf_addr);
struct dwarf_index *image_dwarf(struct image *image);
const struct go_table *image_go_table(struct image *image);

/* Checks whether a dwz file that was missing has arrived, so that later lookups use it. */
void image_retry_dwz(struct image *image);

/* Returns where the function at an address starts, by its CFI or else by its instructions. Returns
 * the address itself if that is unknown. */
uint64_t image_function_start(struct image *image, uint64_t elf_addr);

/* Fills a zeroed rule for an address without CFI, by analysing the instructions of its function.
 * Returns false if they do not determine a rule. */
bool image_infer_rule(struct image *image, uint64_t elf_addr, bool is_return,
                      struct unwind_rule *rule);

/* Returns whether a file has code, symbols, DWARF and CFI, and its debuglink and dwz or dwo id. */
struct examination image_examine_file(struct elf_file *file);
