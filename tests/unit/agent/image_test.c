#include "tests/unit/agent/testing.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "agent/runtimes/image.h"

#define SYMBOLS 40
#define NAME_FORMAT "a_name_long_enough_to_fold_%u"

static const char *const hash_styles[] = {"gnu", "sysv", "both"};
static int libraries[COUNT_OF(hash_styles)];

/* Links a library in which each symbol's value is its number. */
static int link_library(const char *hash_style)
{
    char path[] = "/tmp/farstack-image-XXXXXX";
    close(mkstemp(path));
    AUTO_FREE char *command = string_format(
        "gcc -shared -nostdlib -s -Wl,--hash-style=%s,-z,noseparate-code,-z,norelro -o %s -xc -",
        hash_style, path);
    FILE *source = popen(command, "w"); // NOLINT(cert-env33-c)
    fputs("extern int imported; int *user = &imported, zeroed; static int hidden;\n", source);
    for (unsigned i = 0; i < SYMBOLS; i++)
        fprintf(source, "unsigned " NAME_FORMAT " = %u;\n", i, 1000 + i);
    assert_int_equal(pclose(source), 0);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    unlink(path);
    return fd;
}

static int set_up(__attribute__((unused)) void **state)
{
    for (size_t i = 0; i < COUNT_OF(libraries); i++)
        libraries[i] = link_library(hash_styles[i]);
    return 0;
}

/* Returns the value that the file has for a symbol, or 0. */
static uint32_t value_of(const struct image *image, unsigned number)
{
    char name[64];
    snprintf(name, sizeof name, NAME_FORMAT, number);
    uint64_t elf_addr = image_address(image, name);
    uint32_t value;
    return elf_addr && image_read(image, elf_addr, &value, sizeof value) ? value : 0;
}

TEST(each_hash_table_finds_exactly_what_the_file_defines)
{
    for (size_t i = 0; i < COUNT_OF(libraries); i++) {
        SCOPED(image) image = {0};
        assert_true(image_read_headers(&image, file_part_whole(libraries[i])));
        for (unsigned number = 0; number < 10 * SYMBOLS; number++)
            assert_int_equal(value_of(&image, number), number < SYMBOLS ? 1000 + number : 0);
        const char *const absent[] = {"imported", "hidden", "use", "users", ""};
        for (size_t j = 0; j < COUNT_OF(absent); j++)
            assert_int_equal(image_address(&image, absent[j]), 0);

        Elf64_Sym zeroed;
        assert_true(image_symbol(&image, "zeroed", &zeroed));
        assert_int_equal(zeroed.st_size, sizeof(int));
        assert_false(image_read(&image, zeroed.st_value, &(int){0}, sizeof(int)));
    }
}

TEST(a_truncated_file_gives_the_right_value_or_none)
{
    for (size_t i = 0; i < COUNT_OF(libraries); i++) {
        for (struct file_part file = file_part_whole(libraries[i]); file.size-- > 0;) {
            SCOPED(image) image = {0};
            unsigned number = file.size % SYMBOLS;
            uint32_t value = image_read_headers(&image, file) ? value_of(&image, number) : 0;
            assert_true(value == 0 || value == 1000 + number);
        }
    }
}

TEST(a_chain_without_an_end_does_not_hang)
{
    int fd = link_library("sysv");
    SCOPED(image) image = {0};
    assert_true(image_read_headers(&image, file_part_whole(fd)));
    /* The first segment's addresses are its offsets. Each bucket and link now leads to symbol 1. */
    for (uint64_t at = image.buckets_addr; at < image.chains_addr + 2 * sizeof(uint32_t);
         at += sizeof(uint32_t))
        assert_int_equal(pwrite(fd, &(uint32_t){1}, sizeof(uint32_t), (off_t)at), sizeof(uint32_t));
    assert_int_equal(value_of(&image, SYMBOLS), 0);
    close(fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_hash_table_finds_exactly_what_the_file_defines),
        cmocka_unit_test(a_truncated_file_gives_the_right_value_or_none),
        cmocka_unit_test(a_chain_without_an_end_does_not_hang),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
