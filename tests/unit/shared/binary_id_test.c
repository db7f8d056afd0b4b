#include <elf.h>
#include <sys/mman.h>
#include <xxhash.h>

#include "shared/base/files.h"
#include "shared/wire/binary_id.h"
#include "tests/unit/shared/check.h"

/* The first note has another owner and fields that need padding. The build-id follows it. */
static const struct notes {
    Elf64_Nhdr other;
    char other_name[4], other_description[8];
    Elf64_Nhdr gnu;
    char gnu_name[4];
    uint8_t id[4];
} notes = {{3, 5, NT_GNU_BUILD_ID}, "Go", "other", {4, 4, NT_GNU_BUILD_ID}, "GNU", {1, 2, 3, 0xab}};

static bool identify(struct binary_id *id, const void *bytes, size_t size)
{
    AUTO_CLOSE fd = memfd_create("elf", 0);
    assert_true(file_write_all(fd, bytes, size));
    return binary_id_of_elf(id, fd);
}

/* Checks that a file cut anywhere after its header has no build-id, and is identified by its
 * hash. */
static void assert_only_whole_file_has_id(const void *bytes, size_t whole_size)
{
    struct binary_id id;
    assert_true(identify(&id, bytes, whole_size));
    assert_string_equal(BINARY_ID_HEX(&id), "010203ab");
    for (size_t size = 0; size < whole_size; size++) {
        assert_int_equal(identify(&id, bytes, size), size >= SELFMAG);
        XXH128_canonical_t hash;
        XXH128_canonicalFromHash(&hash, XXH3_128bits(bytes, size));
        assert_int_equal(id.size, size >= SELFMAG ? sizeof hash : 0);
        assert_memory_equal(id.bytes, &hash, id.size);
    }
}

TEST(a_64_bit_program_header_leads_to_the_id)
{
    struct file {
        Elf64_Ehdr header;
        Elf64_Phdr segment;
        struct notes notes;
    } file = {
        {{0x7f, 'E', 'L', 'F', ELFCLASS64},
         .e_phoff = offsetof(struct file, segment),
         .e_phnum = 1},
        {PT_NOTE, .p_offset = offsetof(struct file, notes), .p_filesz = sizeof notes, .p_align = 4},
        notes,
    };
    assert_only_whole_file_has_id(&file, offsetof(struct file, notes) + sizeof notes);
}

TEST(a_32_bit_section_header_leads_to_the_id)
{
    struct file {
        Elf32_Ehdr header;
        Elf32_Shdr section;
        struct notes notes;
    } file = {
        {{0x7f, 'E', 'L', 'F', ELFCLASS32},
         .e_shoff = offsetof(struct file, section),
         .e_shnum = 1},
        {.sh_type = SHT_NOTE, .sh_offset = offsetof(struct file, notes), .sh_size = sizeof notes},
        notes,
    };
    assert_only_whole_file_has_id(&file, sizeof file);
}

TEST(a_note_with_a_huge_size_gives_no_id)
{
    struct binary_id id;
    struct notes damaged = notes;
    damaged.gnu.n_descsz = UINT32_MAX;
    assert_false(binary_id_from_notes(&id, cursor_over(&damaged, sizeof damaged), 4));
    assert_int_equal(id.size, 0);
}

TEST(ids_of_different_length_differ)
{
    struct binary_id a, b;
    assert_true(binary_id_parse(&a, "AB00") && binary_id_parse(&b, "ab"));
    assert_false(binary_id_equal(&a, &b));
    assert_int_not_equal(binary_id_key(&a).low, binary_id_key(&b).low);
    assert_true(binary_id_set(&a, "\xab", 1) && binary_id_equal(&a, &b));
}

TEST(an_empty_or_overlong_id_is_refused)
{
    const uint8_t bytes[BINARY_ID_MAX_BYTES + 1] = {0};
    struct binary_id id;
    assert_true(binary_id_set(&id, bytes, BINARY_ID_MAX_BYTES));
    assert_false(binary_id_set(&id, bytes, sizeof bytes));
    assert_false(binary_id_parse(&id, ""));
    assert_int_equal(id.size, 0);
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(a_64_bit_program_header_leads_to_the_id),
                     cmocka_unit_test(a_32_bit_section_header_leads_to_the_id),
                     cmocka_unit_test(a_note_with_a_huge_size_gives_no_id),
                     cmocka_unit_test(ids_of_different_length_differ),
                     cmocka_unit_test(an_empty_or_overlong_id_is_refused));
}
