#include "tests/unit/collector/inspect_fixture.h"

struct finder {
    const char *file; /* NULL while the companion is missing. */
    struct companion requested;
};

static bool find_companion(void *context, const struct binary_record *referrer,
                           const struct companion *companion, char sha256[65])
{
    (void)referrer;
    struct finder *finder = context;
    finder->requested = *companion;
    return finder->file && snprintf(sha256, 65, "%s", finder->file) > 0;
}

static struct examination examine(struct fixture *f, const char *name)
{
    struct examination found;
    struct error err;
    if (!inspector_examine(f->inspector, name, &found, &err))
        fail_msg("%s", err.text);
    return found;
}

/* Replaces the inspector, because its child caches files by name and these tests reuse names. */
static void restart_inspector(struct fixture *f, struct finder *finder)
{
    inspector_destroy(f->inspector);
    f->inspector = inspector_create(f->dir, LONG_TIMEOUT_MS);
    inspector_set_finder(f->inspector, finder ? find_companion : NULL, finder);
}

static void assert_inlining(struct fixture *f, uint64_t offset)
{
    assert_string_equal(names_at(f, offset, false), "outer;middle;leaf");
    for (size_t i = 0; i < 3; i++) {
        assert_string_equal(strrchr(f->naming.frames.items[i].file, '/'), "/a.c");
        assert_int_equal(f->naming.frames.items[i].line, 2 + i);
    }
}

static void debug_sections_may_be_compressed_in_any_way(void **state)
{
    struct fixture *f = *state;
    static const char *const methods[] = {"zlib", "zlib-gnu", "zstd"};
    write_text("a.c", inlining_source);
    shell("gcc -O2 -g -fno-asynchronous-unwind-tables a.c -o full && strip full -o code");
    for (size_t i = 0; i < COUNT_OF(methods); i++) {
        shell("objcopy --only-keep-debug --compress-debug-sections=%s full %s", methods[i],
              methods[i]);
        use_files(f, "code", methods[i]);
        assert_inlining(f, offset_of("full", "mark"));
        /* Without the code file, a rule can come only from .debug_frame. */
        use_files(f, "", methods[i]);
        assert_int_equal(site_at(f, offset_of("full", "mark"), false).rule, 0);
    }
}

static void a_compressed_section_that_claims_gigabytes_costs_no_crash(void **state)
{
    struct fixture *f = *state;
    write_text("a.c", inlining_source);
    shell("gcc -O2 -g a.c -o full && objcopy --compress-debug-sections=zlib-gnu full program");
    SCOPED_BUFFER bytes = {0};
    struct error err;
    assert_true(file_read("program", MIB, &bytes, &err));
    uint8_t *end = bytes.data + bytes.size;
    for (uint8_t *at = bytes.data; (at = memmem(at, (size_t)(end - at), "ZLIB", 4)); at += 4)
        memset(at + 8, 0xff, 4); /* The low half of the big-endian size. */
    write_bytes("damaged", bytes.data, bytes.size);

    use_files(f, "damaged", "damaged");
    assert_string_equal(names_at(f, offset_of("full", "mark"), false), "outer");
    assert_non_null(strstr(f->naming.error, ".zdebug_info is damaged"));
}

static void split_dwarf_comes_by_id_and_never_by_path(void **state)
{
    struct fixture *f = *state;
    static const char *const compilers[] = {"gcc -gdwarf-4", "gcc -gdwarf-5", "clang -gdwarf-4",
                                            "clang -gdwarf-5", "gcc -g -fdebug-prefix-map=$PWD=."};
    write_text("a.c", inlining_source);
    for (size_t i = 0; i < COUNT_OF(compilers); i++) {
        shell("%s -O2 -gsplit-dwarf -c a.c && gcc a.o -o program", compilers[i]);
        struct finder finder = {0};
        restart_inspector(f, &finder);
        use_files(f, "program", "program");
        assert_string_equal(names_at(f, offset_of("program", "mark"), false), "outer");
        assert_int_equal(f->naming.frames.items[0].line, 2);
        assert_int_equal(finder.requested.kind, COMPANION_DWO);
        assert_string_equal(finder.requested.name, "a.dwo");

        shell("mv a.dwo stored");
        struct examination found = examine(f, "stored");
        assert_true(binary_id_equal(&found.companion_id, &finder.requested.id));
        finder.file = "stored";
        assert_string_equal(names_at(f, offset_of("program", "mark"), false), "outer;middle;leaf");
        assert_int_equal(f->naming.frames.items[2].line, 4);
    }
}

static void a_dwz_file_is_used_once_it_arrives(void **state)
{
    struct fixture *f = *state;
    static const char *const options[] = {"", "--dwarf-5"};
    write_text("a.c", inlining_source);
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        shell("gcc -O2 -g a.c -o program && cp program twin && dwz %s -m $PWD/common program twin",
              options[i]);
        struct finder finder = {0};
        restart_inspector(f, &finder);
        use_files(f, "program", "program");
        assert_string_equal(names_at(f, offset_of("program", "mark"), false), "outer");
        assert_int_equal(finder.requested.kind, COMPANION_DWZ);
        shell("mv common stored");
        finder.file = "stored";
        assert_inlining(f, offset_of("program", "mark"));
    }
}

static void declarations_in_a_dwz_file_keep_their_scopes(void **state)
{
    struct fixture *f = *state;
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
        struct finder finder = {.file = "common"};
        restart_inspector(f, &finder);
        use_files(f, "program", "program");
        assert_string_equal(names_at(f, offset_of("program", "mark"), false),
                            "main;mill::Stone::grind");
    }
}

static void mini_debuginfo_gives_symbols_and_a_debuglink_is_reported(void **state)
{
    struct fixture *f = *state;
    write_text("a.c", inlining_source);
    shell("gcc -O2 a.c -o full && objcopy --only-keep-debug full mini && xz -k mini && "
          "objcopy -S --add-section .gnu_debugdata=mini.xz --add-gnu-debuglink=mini full code && "
          "objcopy -S --add-section .gnu_debugdata=a.c full damaged");
    struct examination found = examine(f, "code");
    assert_true(found.features & FILE_HAS_SYMBOLS);
    assert_string_equal(found.debuglink.name, "mini");
    use_files(f, "code", "");
    assert_string_equal(names_at(f, offset_of("full", "mark"), false), "outer");
    use_files(f, "damaged", "");
    assert_string_equal(names_at(f, offset_of("full", "mark"), false), "?");
    assert_non_null(strstr(f->naming.error, ".gnu_debugdata is damaged"));
}

static void dynamic_symbols_need_no_section_headers(void **state)
{
    struct fixture *f = *state;
    static const char *const styles[] = {"gnu", "sysv"};
    write_text("a.c", inlining_source);
    for (size_t i = 0; i < COUNT_OF(styles); i++) {
        /* The dd commands zero e_shoff, e_shnum and e_shstrndx. */
        shell("gcc -O2 -shared -fPIC -Wl,--hash-style=%s a.c -o full && cp full bare && "
              "dd if=/dev/zero of=bare bs=1 seek=40 count=8 conv=notrunc status=none && "
              "dd if=/dev/zero of=bare bs=1 seek=60 count=4 conv=notrunc status=none",
              styles[i]);
        restart_inspector(f, NULL);
        use_files(f, "bare", "");
        assert_string_equal(names_at(f, offset_of("full", "mark"), false), "outer");
        assert_string_equal(names_at(f, offset_of("full", "main"), false), "main");
    }
}

static void lines_of_discarded_code_are_ignored(void **state)
{
    struct fixture *f = *state;
    write_text("a.c", "void unused(volatile int *p) {\n");
    shell("yes '*p += 1;' | head -3000 >>a.c && echo '} int main(void) {' >>a.c && "
          "echo '__asm__(\"mark: .rept 64; nop; .endr\"); }' >>a.c && "
          "gcc -g -ffunction-sections -Wl,--gc-sections a.c -o program");
    use_files(f, "program", "program");
    for (uint64_t i = 0; i < 64; i++) {
        assert_string_equal(names_at(f, offset_of("program", "mark") + i, false), "main");
        assert_int_equal(f->naming.frames.items[0].line, 3003);
    }
}

static void vmlinux_counts_from_stext_and_is_preferred_to_a_list(void **state)
{
    struct fixture *f = *state;
    write_text("a.c", inlining_source);
    write_text("head.s", ".text; .fill 64; .globl _stext; _stext: .fill 32\n");
    write_text("list", WIRE_SYMBOLS_MAGIC "0 T listed\n");
    shell("gcc -O2 -g -fno-pie -mcmodel=kernel -c a.c head.s && "
          "ld -z noexecstack -e main -Ttext=0xffffffff81000000 head.o a.o -o vmlinux && "
          "strip vmlinux -o stripped");
    uint64_t mark = offset_of("vmlinux", "mark") - offset_of("vmlinux", "_stext");
    f->binary.kind = CODE_KERNEL;
    use_files(f, "list", "vmlinux");
    assert_inlining(f, mark);
    use_files(f, "vmlinux", "list");
    assert_inlining(f, mark);
    use_files(f, "stripped", "list");
    assert_string_equal(names_at(f, mark, false), "listed");
}

static void a_module_is_relocated_and_counts_from_its_text(void **state)
{
    struct fixture *f = *state;
    write_text("a.c", inlining_source);
    write_text("b.c", "int first(int x) { return x + 1; }\n"
                      "__attribute__((section(\".init.text\"))) int setup(void) { return 7; }\n");
    shell("gcc -O2 -g -c a.c b.c && ld -r b.o a.o -o module && "
          "objcopy --only-keep-debug --compress-debug-sections module debug");
    f->binary.kind = CODE_MODULE;
    static const char *const files[] = {"module", "debug"};
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        use_files(f, "", files[i]);
        assert_inlining(f, offset_of("module", "mark") - offset_of("module", "first"));
        assert_string_equal(names_at(f, 0, false), "first");
        assert_int_equal(f->naming.frames.items[0].line, 1);
    }
}

static void jit_names_keep_their_size_and_spelling(void **state)
{
    struct fixture *f = *state;
    write_text("list", WIRE_SYMBOLS_MAGIC "7f0000001000+20 J JS:*run a.cold\n");
    f->binary.kind = CODE_ANONYMOUS;
    use_files(f, "", "list");
    assert_string_equal(names_at(f, 0x7f000000101f, false), "JS:*run a.cold");
    assert_string_equal(names_at(f, 0x7f0000001020, false), "?");
}

/* Returns whether the child still has the binary open, in which case deleting it loses no names. */
static bool is_cached(struct fixture *f, const char *name, uint64_t offset)
{
    assert_int_equal(unlink(name), 0);
    use_files(f, name, "");
    return strcmp(names_at(f, offset, false), "?") != 0;
}

/* Names the offset in several files, in order. Each letter of names is the name of one file. */
static void name_in_turn(struct fixture *f, const char *names, uint64_t offset)
{
    for (; *names; names++) {
        use_files(f, (char[]){*names, '\0'}, "");
        assert_string_equal(names_at(f, offset, false), "outer;middle;leaf");
    }
}

static void the_least_recently_used_file_is_closed_over_the_budget(void **state)
{
    struct fixture *f = *state;
    write_text("a.c", inlining_source);
    shell("gcc -O2 -g a.c -o a && cp a b && cp a c && cp a d && truncate -s 1500M a b c d");
    uint64_t mark = offset_of("a", "mark");
    name_in_turn(f, "abacd", mark);
    assert_true(is_cached(f, "a", mark));
    assert_false(is_cached(f, "b", mark));
}

/* Copies "program" to a sparse file whose .debug_str section has the given size. */
static void write_large_debuginfo(const char *name, size_t string_bytes)
{
    SCOPED_BUFFER file = {0};
    struct error err;
    assert_true(file_read("program", MIB, &file, &err));
    Elf64_Ehdr *header = (Elf64_Ehdr *)file.data;
    Elf64_Shdr *sections = (Elf64_Shdr *)(file.data + header->e_shoff);
    const char *names = (char *)file.data + sections[header->e_shstrndx].sh_offset;
    for (size_t i = 0; i < header->e_shnum; i++)
        if (strcmp(names + sections[i].sh_name, ".debug_str") == 0)
            sections[i].sh_size = string_bytes;
    write_bytes(name, file.data, file.size);
    assert_int_equal(truncate(name, (off_t)(file.size + string_bytes)), 0);
}

static void large_debuginfo_stays_open_while_other_binaries_are_named(void **state)
{
    struct fixture *f = *state;
    write_text("a.c", inlining_source);
    shell("gcc -O2 -g a.c -o program && cp program s");
    uint64_t mark = offset_of("program", "mark");
    write_large_debuginfo("a", 400 * MIB);
    write_large_debuginfo("b", 400 * MIB);
    write_large_debuginfo("c", 1200 * MIB);
    name_in_turn(f, "abcs", mark);
    assert_true(is_cached(f, "a", mark));
    assert_true(is_cached(f, "b", mark));
    assert_true(is_cached(f, "c", mark));
    assert_true(is_cached(f, "s", mark));
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(debug_sections_may_be_compressed_in_any_way),
        INSPECT_TEST(a_compressed_section_that_claims_gigabytes_costs_no_crash),
        INSPECT_TEST(split_dwarf_comes_by_id_and_never_by_path),
        INSPECT_TEST(a_dwz_file_is_used_once_it_arrives),
        INSPECT_TEST(declarations_in_a_dwz_file_keep_their_scopes),
        INSPECT_TEST(mini_debuginfo_gives_symbols_and_a_debuglink_is_reported),
        INSPECT_TEST(dynamic_symbols_need_no_section_headers),
        INSPECT_TEST(lines_of_discarded_code_are_ignored),
        INSPECT_TEST(vmlinux_counts_from_stext_and_is_preferred_to_a_list),
        INSPECT_TEST(a_module_is_relocated_and_counts_from_its_text),
        INSPECT_TEST(jit_names_keep_their_size_and_spelling),
        INSPECT_TEST(the_least_recently_used_file_is_closed_over_the_budget),
        INSPECT_TEST(large_debuginfo_stays_open_while_other_binaries_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
