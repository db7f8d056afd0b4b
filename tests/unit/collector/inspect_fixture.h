/* An inspector over a temporary working directory, in which tests compile real programs. A file's
 * name stands in for its SHA-256. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <fcntl.h>
#include <gelf.h>
#include <unistd.h>

#include "collector/inspector/inspector.h"
#include "shared/base/files.h"
#include "shared/wire/wire.h"

enum {
    PATIENT_TIMEOUT_MS = 60000
};

struct workshop {
    char dir[64];
    struct inspector *inspector;
    struct binary_record binary;
    struct naming naming;
    struct site_query query;
    struct buffer text;
};

#define INSPECT_TEST(test) cmocka_unit_test_setup_teardown(test, workshop_setup, workshop_teardown)

static inline PRINTF_LIKE(1) void shell(const char *format, ...)
{
    char command[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    if (system(command) != 0)
        fail_msg("failed: %s", command);
}

static inline int workshop_setup(void **state)
{
    struct workshop *w = *state = NEW(struct workshop);
    snprintf(w->dir, sizeof w->dir, "/tmp/farstack-inspect-XXXXXX");
    assert_non_null(mkdtemp(w->dir));
    w->inspector = inspector_create(w->dir, PATIENT_TIMEOUT_MS);
    return chdir(w->dir);
}

static inline int workshop_teardown(void **state)
{
    struct workshop *w = *state;
    inspector_destroy(w->inspector);
    int status = chdir("/");
    shell("rm -r %s", w->dir);
    ARRAY_FREE(w->naming.locations);
    ARRAY_FREE(w->naming.frames);
    ARRAY_FREE(w->query.sites);
    ARRAY_FREE(w->query.rules);
    buffer_deinit(&w->text);
    free(w);
    return status;
}

static inline void write_bytes(const char *name, const void *bytes, size_t size)
{
    AUTO_CLOSE fd = open(name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    assert_true(fd >= 0 && file_write_all(fd, bytes, size));
}

static inline void write_text(const char *name, const char *text)
{
    write_bytes(name, text, strlen(text));
}

static inline void use_files(struct workshop *w, const char *code, const char *names)
{
    struct binary_file *files = w->binary.files;
    snprintf(files[FILE_ROLE_CODE].sha256, sizeof files->sha256, "%s", code);
    snprintf(files[FILE_ROLE_NAMES].sha256, sizeof files->sha256, "%s", names);
}

/* By way of the symbol's section, where the product goes by segments. */
static inline uint64_t offset_of(const char *file, const char *symbol)
{
    AUTO_CLOSE fd = open(file, O_RDONLY | O_CLOEXEC);
    elf_version(EV_CURRENT);
    Elf *elf = elf_begin(fd, ELF_C_READ, NULL);
    uint64_t offset = 0;
    for (Elf_Scn *section = NULL; (section = elf_nextscn(elf, section));) {
        GElf_Shdr table, home;
        GElf_Sym entry;
        if (gelf_getshdr(section, &table)->sh_type != SHT_SYMTAB)
            continue;
        for (int i = 0; gelf_getsym(elf_getdata(section, NULL), i, &entry); i++)
            if (strcmp(elf_strptr(elf, table.sh_link, entry.st_name), symbol) == 0 &&
                gelf_getshdr(elf_getscn(elf, entry.st_shndx), &home))
                offset = entry.st_value - home.sh_addr + home.sh_offset;
    }
    elf_end(elf);
    if (offset == 0)
        fail_msg("%s has no symbol %s", file, symbol);
    return offset;
}

/* The location's functions, outermost first, with "?" for a nameless one. Leaves w->naming set. */
static inline const char *names_at(struct workshop *w, uint64_t offset, bool is_return)
{
    struct error err;
    w->naming.binary = w->binary;
    w->naming.locations.count = 0;
    ARRAY_PUSH(w->naming.locations,
               (struct named_location){.offset = offset, .is_return = is_return});
    if (!inspector_name(w->inspector, &w->naming, &err))
        fail_msg("%s", err.text);
    w->text.size = 0;
    for (size_t i = w->naming.frames.count; i > 0; i--) {
        const char *function = w->naming.frames.items[i - 1].function;
        buffer_printf(&w->text, "%s%s", function ? function : "?", i > 1 ? ";" : "");
    }
    return buffer_string(&w->text);
}

static inline struct code_site site_at(struct workshop *w, uint64_t offset, bool is_return)
{
    struct error err;
    w->query.sites.count = 0;
    ARRAY_PUSH(w->query.sites, (struct code_site){.offset = offset, .is_return = is_return});
    if (!inspector_describe_sites(w->inspector, &w->binary, &w->query, &err))
        fail_msg("%s", err.text);
    return w->query.sites.items[0];
}

/* The label `mark` is two inlined calls deep in `outer`. */
static const char inlining_source[] =
    "#define INLINE static inline __attribute__((always_inline))\n"
    "INLINE void leaf(void) { __asm__ volatile(\"mark: nop\"); }\n"
    "INLINE void middle(void) { leaf(); }\n"
    "__attribute__((noinline)) void outer(void) { middle(); }\n"
    "int main(void) { outer(); return 0; }\n";
