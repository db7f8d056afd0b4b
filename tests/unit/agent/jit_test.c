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
    struct jit_code code;
    return jit_file_find(file, runtime_addr, false, UINT64_MAX, &code) ? code.name : "";
}

TEST(a_block_whose_last_jump_is_overwritten_keeps_its_name)
{
    SCOPED(jit_file) file = {0};
    jit_file_init(&file, JIT_PERF_MAP, memfd_create("map", 0));
    append_text(&file, "1022 12 first\n102f 30 second\n105a 2a third\n1060 40 replacement\n");
    assert_string_equal(name_at(&file, 0x102e), "first");
    assert_string_equal(name_at(&file, 0x102f), "second");
    assert_string_equal(name_at(&file, 0x105a), "");
    assert_string_equal(name_at(&file, 0x1060), "replacement");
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

TEST(a_name_loses_the_source_in_its_data_url)
{
    SCOPED(jit_file) file = {0};
    jit_file_init(&file, JIT_PERF_MAP, memfd_create("map", 0));
    append_text(&file, "1000 10 JS:*f data:text/javascript,let key = a?1:2:3:45\n"
                       "2000 10 JS:~ DATA:text/javascript,cut short 7\n"
                       "3000 10 int data::size()\n");
    assert_string_equal(name_at(&file, 0x1000), "JS:*f data::3:45");
    assert_string_equal(name_at(&file, 0x2000), "JS:~ DATA:");
    assert_string_equal(name_at(&file, 0x3000), "int data::size()");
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

TEST(a_function_does_not_name_samples_from_before_it_was_loaded)
{
    SCOPED(jit_file) file = {0};
    jit_file_init(&file, JIT_DUMP, memfd_create("dump", 0));
    append(&file, dump, sizeof dump, UINT64_MAX);
    struct jit_code code;
    assert_false(jit_file_find(&file, 0x1004, false, 29, &code));
    assert_true(jit_file_find(&file, 0x1004, false, 30, &code));
    assert_false(jit_file_find(&file, 0x2004, false, 19, &code));
}

static void append_record(struct buffer *out, uint32_t id, const void *body, size_t size)
{
    uint32_t prefix[4] = {id, (uint32_t)(sizeof prefix + size), 1};
    buffer_append(out, prefix, sizeof prefix);
    buffer_append(out, body, size);
}

/* Writes a function of 0x100 bytes at 0x1000, with lines from the offsets `first` and 0x20 on. */
static void write_described(struct buffer *out, uint32_t padding, uint64_t bias, uint64_t first,
                            bool is_header_first)
{
    const uint32_t header[10] = {0x4a695444, 1, sizeof header, 62, padding};
    buffer_append(out, header, sizeof header);
    SCOPED_BUFFER lines = {0};
    buffer_append(&lines, (uint64_t[]){0x1000, 2, 0x1000 + bias + first, 7}, 32);
    buffer_append(&lines, "a.js", 5);
    buffer_append(&lines, (uint64_t[]){0x1020 + bias, 9}, 16);
    buffer_append(&lines, "\xff", 2);
    append_record(out, JITDUMP_DEBUG_INFO, lines.data, lines.size);
    const uint64_t table = 4, table_header = 0x1234567801;
    append_record(out, JITDUMP_UNWINDING_INFO,
                  (uint64_t[]){16, 8, 0, is_header_first ? table_header : table,
                               is_header_first ? table : table_header},
                  40);
    append_record(out, JITDUMP_CODE_LOAD, (uint64_t[]){0, 0x1000, 0x1000, 0x100, 1, 'f'}, 48);
    append_record(out, JITDUMP_CODE_LOAD, (uint64_t[]){0, 0x2000, 0x2000, 0x100, 2, 'g'}, 48);
}

static uint32_t line_at(struct jit_file *file, uint64_t runtime_addr, bool is_return)
{
    struct jit_code code;
    assert_true(jit_file_find(file, runtime_addr, is_return, UINT64_MAX, &code));
    assert_string_equal(code.file, code.line ? "a.js" : "");
    return code.line;
}

TEST(lines_and_unwind_tables_are_read_as_each_runtime_writes_them)
{
    static const struct {
        uint32_t padding;
        uint64_t bias, first;
        bool is_header_first;
    } writers[] = {{0, 0, 4, true}, {0xdeadbeef, 0x40, 4, false}, {0, 0x40, 0, false}};
    for (size_t i = 0; i < COUNT_OF(writers); i++) {
        SCOPED_BUFFER bytes = {0};
        write_described(&bytes, writers[i].padding, writers[i].bias, writers[i].first,
                        writers[i].is_header_first);
        SCOPED(jit_file) file = {0};
        jit_file_init(&file, JIT_DUMP, memfd_create("dump", 0));
        append(&file, bytes.data, bytes.size, UINT64_MAX);
        assert_int_equal(line_at(&file, 0x1000, false), writers[i].first ? 0 : 7);
        assert_int_equal(line_at(&file, 0x1020, true), 7);
        assert_int_equal(line_at(&file, 0x1020, false), 9);
        assert_int_equal(line_at(&file, 0x2020, false), 0);
        struct jit_code code;
        assert_true(jit_file_find(&file, 0x1000, false, UINT64_MAX, &code));
        assert_int_equal(code.eh_frame.left, 8);
        assert_int_equal(cursor_u64(&code.eh_frame), 4);
        assert_true(jit_file_find(&file, 0x2000, false, UINT64_MAX, &code));
        assert_int_equal(code.eh_frame.left, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_index_agrees_with_a_table_of_every_address),
        cmocka_unit_test(map_is_followed_as_it_grows_and_is_rewritten),
        cmocka_unit_test(a_block_whose_last_jump_is_overwritten_keeps_its_name),
        cmocka_unit_test(a_name_loses_the_source_in_its_data_url),
        cmocka_unit_test(dump_is_read_up_to_the_time_of_the_sample),
        cmocka_unit_test(a_dump_that_is_cut_anywhere_is_resumed_when_it_grows),
        cmocka_unit_test(a_function_does_not_name_samples_from_before_it_was_loaded),
        cmocka_unit_test(lines_and_unwind_tables_are_read_as_each_runtime_writes_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
