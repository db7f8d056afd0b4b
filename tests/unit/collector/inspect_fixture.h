/* A fixture with an inspector and a temporary working directory, in which tests compile real
 * programs. Tests use a file's name where the collector would use its SHA-256. */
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
    LONG_TIMEOUT_MS = 60000
};

struct fixture {
    char dir[64];
    struct inspector *inspector;
    struct binary_record binary;
    struct naming naming;
    struct site_query query;
    struct buffer text;
};

#define INSPECT_TEST(test) cmocka_unit_test_setup_teardown(test, fixture_setup, fixture_teardown)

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

static inline int fixture_setup(void **state)
{
    struct fixture *f = *state = NEW(struct fixture);
    snprintf(f->dir, sizeof f->dir, "/tmp/farstack-inspect-XXXXXX");
    assert_non_null(mkdtemp(f->dir));
    f->inspector = inspector_create(f->dir, LONG_TIMEOUT_MS);
    return chdir(f->dir);
}

static inline int fixture_teardown(void **state)
{
    struct fixture *f = *state;
    inspector_destroy(f->inspector);
    int status = chdir("/");
    shell("rm -r %s", f->dir);
    ARRAY_FREE(f->naming.locations);
    ARRAY_FREE(f->naming.frames);
    ARRAY_FREE(f->query.sites);
    ARRAY_FREE(f->query.rules);
    buffer_deinit(&f->text);
    free(f);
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

static inline void use_files(struct fixture *f, const char *code, const char *names)
{
    struct binary_file *files = f->binary.files;
    snprintf(files[FILE_ROLE_CODE].sha256, sizeof files->sha256, "%s", code);
    snprintf(files[FILE_ROLE_NAMES].sha256, sizeof files->sha256, "%s", names);
}

/* Returns the file offset of a symbol. It is computed from the symbol's section, so that it is
 * independent of the inspector, which uses segments. */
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

/* Names one location, and returns its functions from the outermost to the innermost, with "?" for
 * one without a name. The frames stay in f->naming. */
static inline const char *names_at(struct fixture *f, uint64_t offset, bool is_return)
{
    struct error err;
    f->naming.binary = f->binary;
    f->naming.locations.count = 0;
    ARRAY_PUSH(f->naming.locations,
               (struct named_location){.offset = offset, .is_return = is_return});
    if (!inspector_name(f->inspector, &f->naming, &err))
        fail_msg("%s", err.text);
    f->text.size = 0;
    for (size_t i = f->naming.frames.count; i > 0; i--) {
        const char *function = f->naming.frames.items[i - 1].function;
        buffer_printf(&f->text, "%s%s", function ? function : "?", i > 1 ? ";" : "");
    }
    return buffer_string(&f->text);
}

static inline struct code_site site_at(struct fixture *f, uint64_t offset, bool is_return)
{
    struct error err;
    f->query.sites.count = 0;
    ARRAY_PUSH(f->query.sites, (struct code_site){.offset = offset, .is_return = is_return});
    if (!inspector_describe_sites(f->inspector, &f->binary, &f->query, &err))
        fail_msg("%s", err.text);
    return f->query.sites.items[0];
}

/* The label `mark` is two inlined calls deep in `outer`. */
static const char inlining_source[] =
    "#define INLINE static inline __attribute__((always_inline))\n"
    "INLINE void leaf(void) { __asm__ volatile(\"mark: nop\"); }\n"
    "INLINE void middle(void) { leaf(); }\n"
    "__attribute__((noinline)) void outer(void) { middle(); }\n"
    "int main(void) { outer(); return 0; }\n";
