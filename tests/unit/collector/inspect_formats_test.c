#include "tests/unit/collector/inspect_fixture.h"

struct shelf {
    const char *file; /* NULL while the companion is missing. */
    struct companion asked;
};

static bool find_on_shelf(void *context, const struct binary_record *needer,
                          const struct companion *companion, char sha256[65])
{
    (void)needer;
    struct shelf *shelf = context;
    shelf->asked = *companion;
    return shelf->file && snprintf(sha256, 65, "%s", shelf->file) > 0;
}

static struct examination examine(struct workshop *w, const char *name)
{
    struct examination found;
    struct error err;
    if (!inspector_examine(w->inspector, name, &found, &err))
        fail_msg("%s", err.text);
    return found;
}

/* Children remember files by name, and these tests reuse names. */
static void start_afresh(struct workshop *w, struct shelf *shelf)
{
    inspector_destroy(w->inspector);
    w->inspector = inspector_create(w->dir, PATIENT_TIMEOUT_MS);
    inspector_set_finder(w->inspector, shelf ? find_on_shelf : NULL, shelf);
}

static void assert_inlining(struct workshop *w, uint64_t offset)
{
    assert_string_equal(names_at(w, offset, false), "outer;middle;leaf");
    for (size_t i = 0; i < 3; i++) {
        assert_string_equal(strrchr(w->naming.frames.items[i].file, '/'), "/a.c");
        assert_int_equal(w->naming.frames.items[i].line, 2 + i);
    }
}

static void debug_sections_may_be_compressed_in_any_way(void **state)
{
    struct workshop *w = *state;
    static const char *const methods[] = {"zlib", "zlib-gnu", "zstd"};
    write_text("a.c", inlining_source);
    shell("gcc -O2 -g -fno-asynchronous-unwind-tables a.c -o full && strip full -o code");
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        shell("objcopy --only-keep-debug --compress-debug-sections=%s full %s", methods[i],
              methods[i]);
        use_files(w, "code", methods[i]);
        assert_inlining(w, offset_of("full", "mark"));
        use_files(w, "", methods[i]); /* Without instructions, a rule must be from .debug_frame. */
        assert_int_equal(site_at(w, offset_of("full", "mark"), false).rule, 0);
    }
}

static void split_dwarf_comes_by_id_and_never_by_path(void **state)
{
    struct workshop *w = *state;
    static const char *const compilers[] = {"gcc -gdwarf-4", "gcc -gdwarf-5", "clang -gdwarf-4",
                                            "clang -gdwarf-5", "gcc -g -fdebug-prefix-map=$PWD=."};
    write_text("a.c", inlining_source);
    for (size_t i = 0; i < COUNT_OF(compilers); i++) {
        shell("%s -O2 -gsplit-dwarf -c a.c && gcc a.o -o program", compilers[i]);
        struct shelf shelf = {0};
        start_afresh(w, &shelf);
        use_files(w, "program", "program");
        assert_string_equal(names_at(w, offset_of("program", "mark"), false), "outer");
        assert_int_equal(w->naming.frames.items[0].line, 2);
        assert_int_equal(shelf.asked.kind, COMPANION_DWO);
        assert_string_equal(shelf.asked.name, "a.dwo");

        shell("mv a.dwo stored");
        struct examination found = examine(w, "stored");
        assert_true(binary_id_equal(&found.companion_id, &shelf.asked.id));
        shelf.file = "stored";
        assert_string_equal(names_at(w, offset_of("program", "mark"), false), "outer;middle;leaf");
        assert_int_equal(w->naming.frames.items[2].line, 4);
    }
}

static void a_dwz_file_is_used_once_it_arrives(void **state)
{
    struct workshop *w = *state;
    static const char *const options[] = {"", "--dwarf-5"};
    write_text("a.c", inlining_source);
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        shell("gcc -O2 -g a.c -o program && cp program twin && dwz %s -m $PWD/common program twin",
              options[i]);
        struct shelf shelf = {0};
        start_afresh(w, &shelf);
        use_files(w, "program", "program");
        assert_string_equal(names_at(w, offset_of("program", "mark"), false), "outer");
        assert_int_equal(shelf.asked.kind, COMPANION_DWZ);
        shell("mv common stored");
        shelf.file = "stored";
        assert_inlining(w, offset_of("program", "mark"));
    }
}

static void declarations_in_a_dwz_file_keep_their_scopes(void **state)
{
    struct workshop *w = *state;
    static const char *const options[] = {"", "--dwarf-5"};
    write_text("a.cpp", "#include <string>\n"
                        "namespace mill { struct Stone { std::string name;\n"
                        "__attribute__((always_inline)) void grind() { asm(\"mark: nop\"); } }; }\n"
                        "int main() { mill::Stone().grind(); }\n");
    shell("g++ -O2 -g a.cpp -o original");
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        shell("cp original program && cp original twin && dwz %s -m common program twin && "
              "readelf -S common | grep -q debug_info",
              options[i]);
        struct shelf shelf = {.file = "common"};
        start_afresh(w, &shelf);
        use_files(w, "program", "program");
        assert_string_equal(names_at(w, offset_of("program", "mark"), false),
                            "main;mill::Stone::grind");
    }
}

static void mini_debuginfo_gives_symbols_and_a_debuglink_is_reported(void **state)
{
    struct workshop *w = *state;
    write_text("a.c", inlining_source);
    shell("gcc -O2 a.c -o full && objcopy --only-keep-debug full mini && xz -k mini && "
          "objcopy -S --add-section .gnu_debugdata=mini.xz --add-gnu-debuglink=mini full code && "
          "objcopy -S --add-section .gnu_debugdata=a.c full damaged");
    struct examination found = examine(w, "code");
    assert_true(found.features & FILE_HAS_SYMBOLS);
    assert_string_equal(found.debuglink.name, "mini");
    use_files(w, "code", "");
    assert_string_equal(names_at(w, offset_of("full", "mark"), false), "outer");
    use_files(w, "damaged", "");
    assert_string_equal(names_at(w, offset_of("full", "mark"), false), "?");
    assert_non_null(strstr(w->naming.error, ".gnu_debugdata is damaged"));
}

static void dynamic_symbols_need_no_section_headers(void **state)
{
    struct workshop *w = *state;
    static const char *const styles[] = {"gnu", "sysv"};
    write_text("a.c", inlining_source);
    for (size_t i = 0; i < COUNT_OF(styles); i++) {
        /* Zeroes e_shoff, and then e_shnum and e_shstrndx. */
        shell("gcc -O2 -shared -fPIC -Wl,--hash-style=%s a.c -o full && cp full bare && "
              "dd if=/dev/zero of=bare bs=1 seek=40 count=8 conv=notrunc status=none && "
              "dd if=/dev/zero of=bare bs=1 seek=60 count=4 conv=notrunc status=none",
              styles[i]);
        start_afresh(w, NULL);
        use_files(w, "bare", "");
        assert_string_equal(names_at(w, offset_of("full", "mark"), false), "outer");
        assert_string_equal(names_at(w, offset_of("full", "main"), false), "main");
    }
}

static void discarded_code_lends_no_lines(void **state)
{
    struct workshop *w = *state;
    write_text("a.c", "void unused(volatile int *p) {\n");
    shell("yes '*p += 1;' | head -3000 >>a.c && echo '} int main(void) {' >>a.c && "
          "echo '__asm__(\"mark: .rept 64; nop; .endr\"); }' >>a.c && "
          "gcc -g -ffunction-sections -Wl,--gc-sections a.c -o program");
    use_files(w, "program", "program");
    for (uint64_t i = 0; i < 64; i++) {
        assert_string_equal(names_at(w, offset_of("program", "mark") + i, false), "main");
        assert_int_equal(w->naming.frames.items[0].line, 3003);
    }
}

static void vmlinux_counts_from_stext_and_outranks_a_list(void **state)
{
    struct workshop *w = *state;
    write_text("a.c", inlining_source);
    write_text("head.s", ".text; .fill 64; .globl _stext; _stext: .fill 32\n");
    write_text("list", WIRE_SYMBOLS_MAGIC "0 T listed\n");
    shell("gcc -O2 -g -fno-pie -mcmodel=kernel -c a.c head.s && "
          "ld -z noexecstack -e main -Ttext=0xffffffff81000000 head.o a.o -o vmlinux && "
          "strip vmlinux -o stripped");
    uint64_t mark = offset_of("vmlinux", "mark") - offset_of("vmlinux", "_stext");
    w->binary.kind = CODE_KERNEL;
    use_files(w, "list", "vmlinux");
    assert_inlining(w, mark);
    use_files(w, "vmlinux", "list");
    assert_inlining(w, mark);
    use_files(w, "stripped", "list");
    assert_string_equal(names_at(w, mark, false), "listed");
}

static void a_module_is_relocated_and_counts_from_its_text(void **state)
{
    struct workshop *w = *state;
    write_text("a.c", inlining_source);
    write_text("b.c", "int first(int x) { return x + 1; }\n"
                      "__attribute__((section(\".init.text\"))) int setup(void) { return 7; }\n");
    shell("gcc -O2 -g -c a.c b.c && ld -r b.o a.o -o module && "
          "objcopy --only-keep-debug --compress-debug-sections module debug");
    w->binary.kind = CODE_MODULE;
    static const char *const files[] = {"module", "debug"};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        use_files(w, "", files[i]);
        assert_inlining(w, offset_of("module", "mark") - offset_of("module", "first"));
        assert_string_equal(names_at(w, 0, false), "first");
        assert_int_equal(w->naming.frames.items[0].line, 1);
    }
}

static void jit_names_keep_their_size_and_spelling(void **state)
{
    struct workshop *w = *state;
    write_text("list", WIRE_SYMBOLS_MAGIC "7f0000001000+20 J JS:*run a.cold\n");
    w->binary.kind = CODE_ANONYMOUS;
    use_files(w, "", "list");
    assert_string_equal(names_at(w, 0x7f000000101f, false), "JS:*run a.cold");
    assert_string_equal(names_at(w, 0x7f0000001020, false), "?");
}

/* A deleted file still gives names for as long as it is open. */
static void the_least_recently_used_file_is_closed_over_the_budget(void **state)
{
    struct workshop *w = *state;
    write_text("a.c", inlining_source);
    shell("gcc -O2 a.c -o a && cp a b && cp a c && truncate -s 400M a b c");
    uint64_t mark = offset_of("a", "mark");
    static const char *const order[] = {"a", "b", "a", "c"};
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        use_files(w, order[i], "");
        assert_string_equal(names_at(w, mark, false), "outer");
    }
    shell("rm a b");
    use_files(w, "a", "");
    assert_string_equal(names_at(w, mark, false), "outer");
    use_files(w, "b", "");
    assert_string_equal(names_at(w, mark, false), "?");
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(debug_sections_may_be_compressed_in_any_way),
        INSPECT_TEST(split_dwarf_comes_by_id_and_never_by_path),
        INSPECT_TEST(a_dwz_file_is_used_once_it_arrives),
        INSPECT_TEST(declarations_in_a_dwz_file_keep_their_scopes),
        INSPECT_TEST(mini_debuginfo_gives_symbols_and_a_debuglink_is_reported),
        INSPECT_TEST(dynamic_symbols_need_no_section_headers),
        INSPECT_TEST(discarded_code_lends_no_lines),
        INSPECT_TEST(vmlinux_counts_from_stext_and_outranks_a_list),
        INSPECT_TEST(a_module_is_relocated_and_counts_from_its_text),
        INSPECT_TEST(jit_names_keep_their_size_and_spelling),
        INSPECT_TEST(the_least_recently_used_file_is_closed_over_the_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
