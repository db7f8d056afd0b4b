/* Split DWARF must give every address the frames that the same code gets from ordinary DWARF. */
#include "collector/inspector/dwarf/split_file.h"
#include "tests/unit/collector/inspect_fixture.h"

/* Inlined calls with several ranges, a cold part, a type for a unit of its own, and dead code. */
static const char first_source[] =
    "namespace mill { struct Stone { unsigned weight;\n"
    "  __attribute__((always_inline)) unsigned grind(unsigned n) {\n"
    "    while (n--) { if (weight == 77) __builtin_abort(); weight = weight * weight + n; }\n"
    "    return weight; } }; }\n"
    "unsigned turn(unsigned);\n"
    "unsigned unused(unsigned n) { return mill::Stone{n}.grind(3 * n); }\n"
    "int main(int n, char **) {\n"
    "  auto twice = [](unsigned m) { return mill::Stone{m}.grind(turn(m)) + turn(m); };\n"
    "  return twice(n) > 9 ? mill::Stone{5}.grind(n) : 0; }\n";
static const char second_source[] =
    "static inline unsigned mix(unsigned n) { unsigned x = n; while (n--) x += x / n; return x; }\n"
    "static inline unsigned stir(unsigned n) { return n & 1 ? mix(n) : mix(n / 2) + 3; }\n"
    "unsigned turn(unsigned n) { return stir(n) ^ STEP; }\n";

struct finder {
    const char *file; /* NULL stands for each unit's own .dwo file. */
    size_t rejections;
};

static bool find_package(void *context, const struct binary_record *referrer,
                         const struct companion *companion, char sha256[65])
{
    (void)referrer;
    struct finder *finder = context;
    finder->rejections += companion->rejects_stored_file;
    return !companion->rejects_stored_file &&
           snprintf(sha256, 65, "%s", finder->file ?: companion->name) > 0;
}

static void build(const char *compiler, const char *flags, const char *program)
{
    write_text("a.cpp", first_source);
    write_text("b.cpp", second_source);
    shell("%s -O2 -DSTEP=1 %s -c a.cpp b.cpp && gcc -Wl,--gc-sections a.o b.o -o %s", compiler,
          flags, program);
}

/* Returns the functions and lines of all addresses of the program's code, in a new inspector. */
static char *describe_code(struct fixture *f, const char *program, struct finder *finder)
{
    inspector_destroy(f->inspector);
    f->inspector = inspector_create(f->dir, LONG_TIMEOUT_MS);
    inspector_set_finder(f->inspector, finder ? find_package : NULL, finder);
    use_files(f, program, program);
    f->naming.binary = f->binary;
    f->naming.locations.count = 0;
    uint64_t end = offset_of(program, "_fini");
    for (uint64_t offset = offset_of(program, "_init"); offset < end; offset++)
        ARRAY_PUSH(f->naming.locations, (struct named_location){.offset = offset});
    struct error err;
    assert_true(inspector_name(f->inspector, &f->naming, &err));
    struct buffer text = {0};
    ARRAY_EACH (frame, f->naming.frames)
        buffer_printf(&text, "%s:%u ", frame->function ?: "?", frame->line);
    return buffer_take_string(&text);
}

static void assert_same_frames(struct fixture *f, const char *compiler, const char *packer)
{
    build(compiler, "", "whole");
    AUTO_FREE char *expected = describe_code(f, "whole", NULL);
    assert_true(strstr(expected, "mill::Stone::grind:3") && strstr(expected, "mix:1 stir:2"));
    build(compiler, "-gsplit-dwarf", "split");
    if (packer)
        shell("%s -o package a.dwo b.dwo && rm a.dwo b.dwo", packer);
    struct finder finder = {packer ? "package" : NULL};
    AUTO_FREE char *found = describe_code(f, "split", &finder);
    if (strcmp(found, expected) != 0 || finder.rejections > 0)
        fail_msg("%s:\n%s\n%s", compiler, found, expected);

    struct examination examination;
    struct error err;
    assert_true(inspector_examine(f->inspector, finder.file ?: "a.dwo", &examination, &err));
    assert_int_equal(examination.unit_count, packer ? 2 : 1);
}

/* GCC's DWARF 5 is not packed, because llvm-dwp hangs on it and GNU dwp drops its units. */
static void dwo_files_give_the_same_frames(void **state)
{
    assert_same_frames(*state, "g++ -gdwarf-5 -ffunction-sections -fdebug-types-section", NULL);
    assert_same_frames(*state, "g++ -gdwarf-5 -gdwarf64", NULL);
}

static void packages_of_gnu_dwp_give_the_same_frames(void **state)
{
    assert_same_frames(*state, "g++ -gdwarf-4", "dwp");
    assert_same_frames(*state, "g++ -gdwarf-4 -ffunction-sections -fdebug-types-section", "dwp");
    assert_same_frames(*state, "clang++ -gdwarf-4 -ffunction-sections", "dwp");
}

static void packages_of_llvm_dwp_give_the_same_frames(void **state)
{
    if (system("command -v llvm-dwp >/dev/null") != 0)
        skip();
    assert_same_frames(*state, "clang++ -gdwarf-4", "llvm-dwp");
    assert_same_frames(*state, "clang++ -gdwarf-5", "llvm-dwp");
    assert_same_frames(*state, "clang++ -gdwarf-5 -ffunction-sections -fdebug-types-section",
                       "llvm-dwp");
}

static void a_compressed_package_gives_the_same_frames(void **state)
{
    struct fixture *f = *state;
    build("g++ -gdwarf-4", "-gsplit-dwarf", "split");
    shell("dwp -e split -o package && objcopy --compress-debug-sections=zstd package small");
    AUTO_FREE char *expected = describe_code(f, "split", &(struct finder){"package"});
    AUTO_FREE char *found = describe_code(f, "split", &(struct finder){"small"});
    assert_non_null(strstr(found, "mix:1 stir:2"));
    assert_string_equal(found, expected);
}

static void a_package_without_the_units_is_rejected(void **state)
{
    struct fixture *f = *state;
    build("clang++ -gdwarf-4", "-gsplit-dwarf", "other");
    shell("dwp -e other -o package");
    build("g++ -gdwarf-4", "-gsplit-dwarf", "split");
    struct finder finder = {"package"};
    AUTO_FREE char *expected = describe_code(f, "split", NULL);
    AUTO_FREE char *found = describe_code(f, "split", &finder);
    assert_string_equal(found, expected);
    assert_int_equal(finder.rejections, 2);
}

/* This reads in the test's own process, so that a crash is seen and not contained. */
static bool lists_units(const struct buffer *bytes, size_t size)
{
    OWNED(elf_file) file = elf_file_adopt(memory_copy(bytes->data, size), size);
    AUTO_FREE dwo_id_list ids = {0};
    struct error err;
    return file && split_file_list_units(file, &ids, &err);
}

static void a_damaged_package_is_refused_or_read_within_bounds(void **state)
{
    struct fixture *f = *state;
    build("g++ -gdwarf-4", "-gsplit-dwarf", "split");
    shell("dwp -e split -o package");
    SCOPED_BUFFER bytes = {0};
    struct error err;
    assert_true(file_read("package", MIB, &bytes, &err) && lists_units(&bytes, bytes.size));
    for (size_t size = 1; size < bytes.size; size++)
        assert_false(lists_units(&bytes, size));

    size_t refused = 0;
    for (size_t i = 0; i < bytes.size; i++) {
        bytes.data[i] ^= 0xff;
        refused += !lists_units(&bytes, bytes.size);
        if (i % 197 == 0) {
            write_bytes("damaged", bytes.data, bytes.size);
            AUTO_FREE char *found = describe_code(f, "split", &(struct finder){"damaged"});
            assert_non_null(strstr(found, "turn:3"));
            assert_string_equal(f->naming.error, ""); /* A crash of the child would show here. */
        }
        bytes.data[i] ^= 0xff;
    }
    assert_true(refused > 0);
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    elf_version(EV_CURRENT);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(dwo_files_give_the_same_frames),
        INSPECT_TEST(packages_of_gnu_dwp_give_the_same_frames),
        INSPECT_TEST(packages_of_llvm_dwp_give_the_same_frames),
        INSPECT_TEST(a_compressed_package_gives_the_same_frames),
        INSPECT_TEST(a_package_without_the_units_is_rejected),
        INSPECT_TEST(a_damaged_package_is_refused_or_read_within_bounds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
