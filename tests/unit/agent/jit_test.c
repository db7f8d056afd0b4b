#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <sys/mman.h>
#include <unistd.h>

#include "agent/runtimes/jit_file.h"
#include "shared/base/files.h"

static void index_agrees_with_a_model(void **state)
{
    (void)state;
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
        code_index_add(&index, &(struct code_function){start, end, id, code_name_create("f", 1)});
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

static void map_is_followed_as_it_grows_and_is_rewritten(void **state)
{
    (void)state;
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

static const uint64_t dump[] = {
    0x14a695444,
    40,
    0,
    0,
    0,
    UINT64_C(72) << 32,
    10,
    0,
    0x1000,
    0x1000,
    8,
    1,
    'a',
    0, /* Loads a. */
    UINT64_C(24) << 32 | 2,
    15,
    0, /* Debug information. */
    UINT64_C(64) << 32 | 1,
    20,
    0,
    0x2000,
    0x1000,
    0x2000,
    8,
    1, /* Moves it. */
    UINT64_C(72) << 32,
    30,
    0,
    0x1000,
    0x1000,
    8,
    2,
    'b',
    0, /* Loads b in its place. */
};

static void dump_is_read_up_to_the_time_of_the_sample(void **state)
{
    (void)state;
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

static void dump_may_end_anywhere_and_go_on(void **state)
{
    (void)state;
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
        cmocka_unit_test(index_agrees_with_a_model),
        cmocka_unit_test(map_is_followed_as_it_grows_and_is_rewritten),
        cmocka_unit_test(dump_is_read_up_to_the_time_of_the_sample),
        cmocka_unit_test(dump_may_end_anywhere_and_go_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
