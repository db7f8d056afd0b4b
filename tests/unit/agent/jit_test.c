#include "tests/unit/agent/testing.h"

#include <sys/mman.h>
#include <unistd.h>

#include "agent/runtimes/jit_file.h"
#include "shared/base/files.h"

TEST(the_index_agrees_with_a_table_of_every_address)
{
    enum {
        SPACE = 60000,
        ADDITIONS = 20000
    };
    AUTO_FREE uint32_t *owner = NEW_ARRAY(uint32_t, SPACE + 64);
    SCOPED(code_index) index = {0};
    unsigned seed = 1;
    for (uint32_t id = 1; id <= ADDITIONS; id++) {
        uint64_t start = 32 + (unsigned)rand_r(&seed) % (SPACE - 64),
                 end = start + 1 + rand_r(&seed) % 24;
        for (uint64_t at = start; at < end; at++) {
            uint32_t replaced = owner[at];
            for (uint64_t other = at - 24; replaced && other <= at + 24; other++)
                owner[other] = owner[other] == replaced ? 0 : owner[other];
        }
        for (uint64_t at = start; at < end; at++)
            owner[at] = id;
        code_index_add(&index, &(struct code_function){start, end, id, code_name_create("f", 1)},
                       SIZE_MAX);
        for (uint64_t at = 0; at < SPACE && id % 2500 == 0; at++) {
            const struct code_function *found = code_index_find(&index, at);
            assert_int_equal(found ? found->name_offset : 0, owner[at]);
        }
    }
}

static void append(struct jit_file *file, const void *bytes, size_t size, uint64_t until_ns)
{
    lseek(file->fd, 0, SEEK_END);
    assert_true(file_write_all(file->fd, bytes, size));
    jit_file_read(file, until_ns, 1000, MIB);
}

static void append_text(struct jit_file *file, const char *text)
{
    append(file, text, strlen(text), 0);
}

static const char *name_at(struct jit_file *file, uint64_t runtime_addr)
{
    const struct code_function *function = jit_file_find(file, runtime_addr);
    return function ? function->name->text : "";
}

TEST(map_is_followed_as_it_grows_and_is_rewritten)
{
    SCOPED(jit_file) file = {0};
    jit_file_init(&file, JIT_PERF_MAP, memfd_create("map", 0));
    append_text(&file,
                "1000 10 JS:*a b.js:1\nnonsense\n-1 5 x\n\n0x2000 0x8 int A.f()\r\n3000 10 ha");
    assert_string_equal(name_at(&file, 0x100f), "JS:*a b.js:1");
    assert_string_equal(name_at(&file, 0x1010), "");
    assert_string_equal(name_at(&file, 0x2000), "int A.f()");
    assert_string_equal(name_at(&file, 0x3000), "");
    append_text(&file, "lf\nffffffffffffff00 1000 wraps\n");
    assert_string_equal(name_at(&file, 0x3000), "half");

    assert_int_equal(ftruncate(file.fd, 0), 0);
    for (int i = 0; i < 20; i++)
        assert_int_equal(pwrite(file.fd, "2000 8 anew\n", 12, 12 * i), 12);
    append_text(&file, "");
    assert_string_equal(name_at(&file, 0x1000), "");
    assert_string_equal(name_at(&file, 0x2000), "anew");
}

/* Each record starts with its size and id in one word, followed by its time. */
/* clang-format off */
static const uint64_t dump[] = {
    0x14a695444, 40, 0, 0, 0,                                    /* The header. */
    UINT64_C(72) << 32, 10, 0, 0x1000, 0x1000, 8, 1, 'a', 0,     /* Loads a at 0x1000. */
    UINT64_C(24) << 32 | 2, 15, 0,                               /* Debug information. */
    UINT64_C(64) << 32 | 1, 20, 0, 0x2000, 0x1000, 0x2000, 8, 1, /* Moves a to 0x2000. */
    UINT64_C(72) << 32, 30, 0, 0x1000, 0x1000, 8, 2, 'b', 0,     /* Loads b at 0x1000. */
};
/* clang-format on */

TEST(dump_is_read_up_to_the_time_of_the_sample)
{
    SCOPED(jit_file) file = {0};
    jit_file_init(&file, JIT_DUMP, memfd_create("dump", 0));
    append(&file, dump, sizeof dump, 12);
    assert_string_equal(name_at(&file, 0x1004), "a");
    assert_string_equal(name_at(&file, 0x2004), "");
    assert_int_equal(file.next_ns, 15);
    append(&file, "", 0, 30);
    assert_string_equal(name_at(&file, 0x1004), "b");
    assert_string_equal(name_at(&file, 0x2004), "a");
}

TEST(a_dump_that_is_cut_anywhere_is_resumed_when_it_grows)
{
    for (size_t cut = 0; cut < sizeof dump; cut++) {
        SCOPED(jit_file) file = {0};
        jit_file_init(&file, JIT_DUMP, memfd_create("dump", 0));
        append(&file, dump, cut, 99);
        assert_string_equal(name_at(&file, 0x1000), cut >= 40 + 72 ? "a" : "");
        append(&file, (const char *)dump + cut, sizeof dump - cut, 99);
        assert_string_equal(name_at(&file, 0x1000), "b");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_index_agrees_with_a_table_of_every_address),
        cmocka_unit_test(map_is_followed_as_it_grows_and_is_rewritten),
        cmocka_unit_test(dump_is_read_up_to_the_time_of_the_sample),
        cmocka_unit_test(a_dump_that_is_cut_anywhere_is_resumed_when_it_grows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
