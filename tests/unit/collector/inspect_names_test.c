#include "collector/inspector/child/names.h"
#include "tests/unit/collector/inspect_fixture.h"

static void assert_inlining(struct fixture *f, uint64_t offset)
{
    assert_string_equal(names_at(f, offset, false), "outer;middle;leaf");
    AUTO_FREE char *source = string_format("%s/a.c", f->dir);
    for (size_t i = 0; i < 3; i++) {
        assert_string_equal(f->naming.frames.items[i].file, source);
        assert_int_equal(f->naming.frames.items[i].line, 2 + i);
    }
    assert_string_equal(f->naming.error, "");
}

static void inlined_calls_have_files_and_lines_with_every_toolchain(void **state)
{
    struct fixture *f = *state;
    static const char *const compilers[] = {
        "gcc -gdwarf-4",
        "gcc -gdwarf-5 -gz -no-pie",
        "gcc -g -flto",
        "clang -gdwarf-4",
        "clang -gdwarf-5 -fuse-ld=lld -ffunction-sections -Wl,--gc-sections",
        "clang -g --target=aarch64-linux-gnu -fuse-ld=lld -nostdlib -shared -fPIC",
        "clang -g --target=i386-linux-gnu -fuse-ld=lld -nostdlib -shared -fPIC",
    };
    write_text("a.c", inlining_source);
    for (size_t i = 0; i < COUNT_OF(compilers); i++) {
        AUTO_FREE char *name = string_format("program%zu", i);
        shell("%s -O2 a.c -o %s", compilers[i], name);
        use_files(f, name, name);
        assert_inlining(f, offset_of(name, "mark"));
    }
}

static void a_debug_file_names_with_or_without_the_code(void **state)
{
    struct fixture *f = *state;
    static const char *const layouts[] = {"", "-no-pie", "-fuse-ld=lld", "-Wl,-z,noseparate-code"};
    write_text("a.c", inlining_source);
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        AUTO_FREE char *code = string_format("code%zu", i);
        AUTO_FREE char *debug = string_format("debug%zu", i);
        shell("gcc -O2 -g %s a.c -o full && objcopy --only-keep-debug full %s && strip full -o %s",
              layouts[i], debug, code);
        uint64_t mark = offset_of("full", "mark");
        use_files(f, code, debug);
        assert_inlining(f, mark);
        use_files(f, "", debug);
        assert_inlining(f, mark);

        use_files(f, code, "");
        assert_string_equal(names_at(f, mark + 1, false), "?");
        assert_int_equal(f->naming.frames.items[0].start, offset_of("full", "outer"));
    }
}

static void inlined_cpp_functions_are_qualified(void **state)
{
    struct fixture *f = *state;
    write_text("a.cpp", "#define INLINE inline __attribute__((always_inline))\n"
                        "namespace mill { namespace { struct Stone { static void grind(int); };\n"
                        "INLINE void Stone::grind(int) { asm volatile(\"mark: nop\"); } }\n"
                        "template <int N> struct Wheel { INLINE void turn() { Stone::grind(N); } };"
                        "__attribute__((noinline)) void run(long) { Wheel<3>().turn(); } }\n"
                        "int main() { mill::run(1); }\n");
    static const char *const compilers[] = {"g++", "clang++"};
    for (size_t i = 0; i < COUNT_OF(compilers); i++) {
        shell("%s -O2 -g a.cpp -o %s", compilers[i], compilers[i]);
        use_files(f, compilers[i], compilers[i]);
        assert_string_equal(
            names_at(f, offset_of(compilers[i], "mark"), false),
            "mill::run;mill::Wheel<3>::turn;mill::(anonymous namespace)::Stone::grind");
        assert_string_equal(f->naming.frames.items[2].symbol, "_ZN4mill3runEl");
    }
}

static void symbols_end_at_their_sizes_and_exported_names_win(void **state)
{
    struct fixture *f = *state;
    write_text("a.s",
               ".macro function name; .type \\name, @function; \\name:; .size \\name, 4; .endm\n"
               ".globl __take, take, take_more; .weak get\n"
               "function t; function __take; function take; function take_more; function get\n"
               "nop; inner: nop; nop; nop\n"
               ".skip 4\n"
               "label: .skip 8\n"
               "function work.part.0.cold; .skip 4\n"
               "last: .skip 4\n");
    shell("clang --target=x86_64-linux-gnu -fuse-ld=lld -nostdlib -shared a.s -o full && "
          "cp full code && strip code");
    uint64_t start = offset_of("full", "take");
    use_files(f, "code", "");
    assert_string_equal(names_at(f, start, false), "take");

    use_files(f, "code", "full");
    assert_string_equal(names_at(f, start + 2, false), "take");
    assert_string_equal(names_at(f, start + 4, true), "take");
    assert_string_equal(names_at(f, start + 4, false), "?");
    assert_int_equal(f->naming.frames.items[0].start, start + 4);
    assert_string_equal(names_at(f, start + 15, false), "label");
    assert_string_equal(names_at(f, start + 16, false), "work");
    assert_string_equal(f->naming.frames.items[0].symbol, "work.part.0.cold");
    assert_string_equal(names_at(f, start + 23, false), "last");
    assert_string_equal(names_at(f, start + 24, false), "?");
    assert_string_equal(names_at(f, UINT64_MAX, false), "?");
}

/* Returns the names of the PLT stubs that the function `caller` calls directly. */
static char *stubs_called(struct fixture *f, const char *file)
{
    SCOPED_BUFFER names = {0};
    use_files(f, file, file);
    for (uint64_t at = offset_of(file, "caller"); at <= offset_of(file, "mark"); at++) {
        struct code_site site = site_at(f, at, true);
        if (site.call_target == SITE_NO_OFFSET)
            continue;
        const char *name = names_at(f, site.call_target + 4, false);
        if (strstr(name, "@plt"))
            buffer_printf(&names, "%s ", name);
    }
    return buffer_take_string(&names);
}

static void plt_stubs_are_named_after_their_targets(void **state)
{
    struct fixture *f = *state;
    static const char *const compilers[] = {
        "gcc -Wl,-z,lazy",
        "gcc -fuse-ld=lld",
        "gcc -fcf-protection -Wl,-z,now",
        "clang --target=i386-linux-gnu -fuse-ld=lld",
        "clang --target=aarch64-linux-gnu -fuse-ld=lld",
        "clang --target=aarch64-linux-gnu -fuse-ld=lld -mbranch-protection=standard",
    };
    write_text("a.c", "void far(void), taken(void), fit(void);\n"
                      "void *address(void) { return taken; }\n"
                      "void caller(void) { far(); taken(); fit(); __asm__(\"mark: nop\"); }\n");
    /* The ifunc is hidden, so its relocation has no symbol. */
    write_text("b.c",
               "static void plain(void) {}\n"
               "static void (*choose(void))(void) { return plain; }\n"
               "__attribute__((ifunc(\"choose\"), visibility(\"hidden\"))) void fit(void);\n");
    for (size_t i = 0; i < COUNT_OF(compilers); i++) {
        AUTO_FREE char *name = string_format("library%zu", i);
        shell("%s -shared -fPIC -nostdlib a.c b.c -o %s", compilers[i], name);
        AUTO_FREE char *stubs = stubs_called(f, name);
        assert_string_equal(stubs, "far@plt taken@plt fit@plt ");
    }
}

static void a_symbol_list_names_kernel_code(void **state)
{
    struct fixture *f = *state;
    write_text("list", WIRE_SYMBOLS_MAGIC "2a0 t copy.isra.0\n0 T _stext\n0 T startup\nnonsense\n"
                                          "100 T vfs_read\n300 t caf\xe9");
    f->binary.kind = CODE_KERNEL;
    use_files(f, "", "list");
    assert_string_equal(names_at(f, 0, false), "startup");
    assert_string_equal(names_at(f, 0x2a0, true), "vfs_read");
    assert_string_equal(names_at(f, 0x2a0, false), "copy");
    assert_string_equal(names_at(f, 0x310, false), "caf\\xe9");
    assert_string_equal(names_at(f, 0x10000000, false), "?");

    struct code_site site = site_at(f, 0x180, true);
    assert_int_equal(site.function_start, 0x100);
    assert_int_equal(site.rule, -1);
    assert_int_equal(site.follows_call, TRISTATE_UNKNOWN);
}

static void an_image_in_memory_needs_no_child_process(void **state)
{
    (void)state;
    write_text("a.c", inlining_source);
    shell("gcc -O2 -g -gz a.c -o program");
    struct buffer bytes = {0};
    struct error err;
    assert_true(file_read("program", MIB, &bytes, &err));
    struct image_parts parts = {.files[FILE_ROLE_CODE] = elf_file_adopt(bytes.data, bytes.size),
                                .kind = CODE_ELF,
                                .use_dwarf = true};
    struct image *image = image_create(&parts, &err);
    assert_non_null(image);
    SCOPED_BUFFER result = {0};
    names_write(&result, image, &(struct location){.offset = offset_of("program", "mark")}, 1);
    image_destroy(image);
    assert_non_null(memmem(result.data, result.size, "middle", sizeof "middle"));
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(inlined_calls_have_files_and_lines_with_every_toolchain),
        INSPECT_TEST(a_debug_file_names_with_or_without_the_code),
        INSPECT_TEST(inlined_cpp_functions_are_qualified),
        INSPECT_TEST(symbols_end_at_their_sizes_and_exported_names_win),
        INSPECT_TEST(plt_stubs_are_named_after_their_targets),
        INSPECT_TEST(a_symbol_list_names_kernel_code),
        INSPECT_TEST(an_image_in_memory_needs_no_child_process),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
