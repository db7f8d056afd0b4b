#include <elf.h>
#include <sys/mman.h>
#include <xxhash.h>

#include "shared/wire/fingerprint.h"
#include "tests/unit/shared/check.h"

enum {
    TEXT = 1,
    SYMTAB,
    STRTAB,
    SECTION_COUNT
};

struct program {
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    Elf64_Shdr sections[SECTION_COUNT];
    uint8_t text[8];
    Elf64_Sym symbols[3];
    char strings[16];
};

#define AT(member) offsetof(struct program, member)
#define EXTENT(member) .sh_offset = AT(member), .sh_size = sizeof original.member

static const struct program original = {
    .header = {{0x7f, 'E', 'L', 'F', ELFCLASS64},
               .e_phoff = AT(segment),
               .e_phnum = 1,
               .e_shoff = AT(sections),
               .e_shnum = SECTION_COUNT},
    .segment = {PT_LOAD, PF_X, .p_vaddr = 0x3000, .p_filesz = AT(symbols), .p_memsz = AT(symbols),
                .p_align = 0x1000},
    .sections = {[TEXT] = {0, SHT_PROGBITS, SHF_ALLOC | SHF_EXECINSTR, 0x10, EXTENT(text)},
                 [SYMTAB] = {0, SHT_SYMTAB, EXTENT(symbols), .sh_link = STRTAB},
                 [STRTAB] = {0, SHT_STRTAB, EXTENT(strings)}},
    .text = {1, 2, 3, 4, 5, 6, 7, 8},
    .symbols = {{1, STT_FUNC, 0, TEXT, 0x10},
                {5, STT_FUNC, 0, TEXT, 0x14},
                {9, STT_FILE, 0, SHN_ABS}},
    .strings = "\0one\0two\0a.c",
};

static struct elf_digest digest_of_bytes(const void *bytes, size_t size)
{
    AUTO_CLOSE fd = memfd_create("elf", 0);
    struct elf_digest digest;
    assert_true(file_write_all(fd, bytes, size));
    assert_true(fingerprint_read_digest(file_part_whole(fd), &digest));
    return digest;
}

static uint64_t fingerprint(const struct program *program)
{
    return fingerprint_of(digest_of_bytes(program, sizeof *program));
}

TEST(the_number_is_the_one_that_the_wire_format_specifies)
{
    uint64_t shape = 1 + XXH3_64bits((uint8_t[]){0x10, 8}, 2) % 0xfffff, placement = 1024 - 3;
    uint64_t symbols = XXH3_64bits_withSeed("one", 3, 0x10) + XXH3_64bits_withSeed("two", 3, 0x14);
    uint64_t contents = XXH3_64bits(original.text, 8) ^ symbols;
    assert_int_equal(fingerprint(&original), contents << 32 | 1 << 30 | placement << 20 | shape);
}

TEST(each_byte_of_code_and_each_function_name_counts)
{
    for (size_t i = 0; i < sizeof original.text; i++) {
        struct program twin = original;
        twin.text[i]++;
        assert_true(fingerprints_conflict(fingerprint(&twin), fingerprint(&original)));
    }
    struct program renamed = original;
    renamed.strings[1] = 'x';
    assert_true(fingerprints_conflict(fingerprint(&renamed), fingerprint(&original)));
}

TEST(the_order_of_symbols_and_those_of_source_files_do_not_count)
{
    struct program copy = original;
    copy.symbols[2] = original.symbols[0];
    copy.symbols[0] = (Elf64_Sym){0};
    assert_int_equal(fingerprint(&copy), fingerprint(&original));
}

TEST(moving_the_code_changes_only_the_placement)
{
    struct program moved = original;
    moved.segment.p_offset += 0x1000;
    uint64_t difference = fingerprint(&moved) ^ fingerprint(&original);
    assert_true(difference != 0 && (difference & ~FINGERPRINT_PLACEMENT) == 0);
}

TEST(a_stripped_file_and_a_debug_file_each_keep_their_part)
{
    struct program stripped = original, debug = original;
    stripped.header.e_shnum = SYMTAB;
    debug.sections[TEXT].sh_type = SHT_NOBITS;
    debug.segment.p_offset = 0x7000;
    struct elf_digest code = digest_of_bytes(&stripped, sizeof stripped);
    struct elf_digest names = digest_of_bytes(&debug, sizeof debug);
    assert_int_equal(code.layout, names.layout);
    assert_int_equal(code.symbols | names.code | code.level, 0);
    names.code = code.code;
    assert_int_equal(fingerprint_of(names), fingerprint(&original));
}

TEST(a_file_that_is_cut_or_has_wild_headers_can_still_be_read)
{
    for (size_t size = 0; size < AT(strings) + strlen("_one_two"); size++)
        assert_int_not_equal(fingerprint_of(digest_of_bytes(&original, size)),
                             fingerprint(&original));
    for (size_t i = 0; i < sizeof original; i++) {
        struct program damaged = original;
        ((uint8_t *)&damaged)[i] = 0xff;
        fingerprint(&damaged);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_number_is_the_one_that_the_wire_format_specifies),
        cmocka_unit_test(each_byte_of_code_and_each_function_name_counts),
        cmocka_unit_test(the_order_of_symbols_and_those_of_source_files_do_not_count),
        cmocka_unit_test(moving_the_code_changes_only_the_placement),
        cmocka_unit_test(a_stripped_file_and_a_debug_file_each_keep_their_part),
        cmocka_unit_test(a_file_that_is_cut_or_has_wild_headers_can_still_be_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
