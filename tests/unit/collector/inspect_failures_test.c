#include <dlfcn.h>
#include <elfutils/libdw.h>
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "collector/inspector/protocol.h"
#include "shared/base/clock.h"
#include "shared/base/thread.h"
#include "tests/unit/collector/inspect_fixture.h"

/* The faults that a test injects into the child. A confined child cannot look at files, so both
 * processes map this struct from the file "faults" before the child is confined. */
struct faults {
    _Atomic bool exits_at_start;
    _Atomic bool crashes_on_dwarf;
    _Atomic bool crashes_on_any_file;
    _Atomic int hangs_left; /* How many more times the child hangs when it opens DWARF. */
};

static struct faults *faults;

static void map_faults(void)
{
    AUTO_CLOSE fd = open("faults", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (ftruncate(fd, sizeof *faults) != 0)
        abort();
    faults = mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

/* These two replace functions of libdw and libelf in order to inject the faults. */
Dwarf *dwarf_begin_elf(Elf *elf, Dwarf_Cmd cmd, Elf_Scn *scngrp)
{
    if (faults->crashes_on_dwarf)
        raise(SIGKILL);
    if (faults->hangs_left > 0) {
        faults->hangs_left--;
        for (;;)
            sleep(1);
    }
    __typeof__(dwarf_begin_elf) *real = dlsym(RTLD_NEXT, "dwarf_begin_elf");
    return real(elf, cmd, scngrp);
}

char *elf_rawfile(Elf *elf, size_t *nbytes)
{
    if (faults->crashes_on_any_file)
        raise(SIGKILL);
    __typeof__(elf_rawfile) *real = dlsym(RTLD_NEXT, "elf_rawfile");
    return real(elf, nbytes);
}

static uint64_t build_program(struct fixture *f, const char *flags)
{
    map_faults();
    write_text("a.c", inlining_source);
    shell("gcc -O2 -g %s a.c -o program", flags);
    use_files(f, "program", "program");
    return offset_of("program", "mark");
}

static unsigned features_of(struct fixture *f, const char *name)
{
    struct examination found;
    struct error err;
    if (!inspector_examine(f->inspector, name, &found, &err))
        fail_msg("%s", err.text);
    return found.features;
}

static void examining_reports_the_features_of_a_file(void **state)
{
    struct fixture *f = *state;
    build_program(f, "");
    shell("objcopy --only-keep-debug program debug && strip program -o stripped && "
          "objcopy -R .eh_frame -R .eh_frame_hdr stripped bare");
    write_text("list", WIRE_SYMBOLS_MAGIC "0 T _stext\n");
    assert_int_equal(features_of(f, "program"),
                     FILE_HAS_CODE | FILE_HAS_SYMBOLS | FILE_HAS_DWARF | FILE_HAS_CFI);
    assert_int_equal(features_of(f, "debug"), FILE_HAS_SYMBOLS | FILE_HAS_DWARF);
    assert_int_equal(features_of(f, "stripped"), FILE_HAS_CODE | FILE_HAS_CFI);
    assert_int_equal(features_of(f, "bare"), FILE_HAS_CODE);
    assert_int_equal(features_of(f, "list"), FILE_HAS_SYMBOLS);

    struct examination found;
    struct error err;
    assert_false(inspector_examine(f->inspector, "a.c", &found, &err));
    assert_int_equal(err.kind, ERROR_INPUT);
    assert_non_null(strstr(err.text, "neither an ELF file nor a symbol list"));
}

static void a_missing_file_costs_names_and_is_reported(void **state)
{
    struct fixture *f = *state;
    uint64_t mark = build_program(f, "");
    use_files(f, "gone", "");
    assert_string_equal(names_at(f, mark, false), "?");
    assert_int_equal(f->naming.frames.items[0].start, mark);
    assert_non_null(strstr(f->naming.error, "gone"));
    use_files(f, "program", "gone");
    assert_string_equal(names_at(f, mark, false), "outer;middle;leaf");
    assert_non_null(strstr(f->naming.error, "gone"));
}

static void dwarf_that_crashes_is_skipped_by_later_requests(void **state)
{
    struct fixture *f = *state;
    uint64_t mark = build_program(f, "-fno-asynchronous-unwind-tables");
    shell("objcopy --only-keep-debug program debug");
    faults->crashes_on_dwarf = true;
    assert_string_equal(names_at(f, mark, false), "outer");
    assert_non_null(strstr(f->naming.error, "DWARF"));
    use_files(f, "debug", "debug"); /* Without code, rules can come only from .debug_frame. */
    struct code_site site = site_at(f, mark, false);
    use_files(f, "program", "program");
    assert_int_equal(site.rule, -1);
    assert_int_equal(site.function_start, offset_of("program", "outer"));

    faults->crashes_on_dwarf = false;
    shell("cp program other");
    assert_string_equal(names_at(f, mark, false), "outer");
    use_files(f, "other", "other");
    assert_string_equal(names_at(f, mark, false), "outer;middle;leaf");
    assert_string_equal(f->naming.error, "");
    assert_int_equal(site_at(f, mark, false).rule, 0);
}

static void use_short_timeout(struct fixture *f)
{
    inspector_destroy(f->inspector);
    f->inspector = inspector_create(f->dir, 1000);
}

static void one_timeout_costs_no_names(void **state)
{
    struct fixture *f = *state;
    uint64_t mark = build_program(f, "");
    use_short_timeout(f);
    faults->hangs_left = 1;
    assert_string_equal(names_at(f, mark, false), "outer;middle;leaf");
}

static void dwarf_that_keeps_hanging_is_skipped_and_later_tried_again(void **state)
{
    struct fixture *f = *state;
    uint64_t mark = build_program(f, "");
    use_short_timeout(f);
    faults->hangs_left = INT_MAX;
    assert_string_equal(names_at(f, mark, false), "outer");
    faults->hangs_left = 0;
    int64_t deadline_ms = clock_monotonic_ms() + 30000;
    while (strcmp(names_at(f, mark, false), "outer") == 0 && clock_monotonic_ms() < deadline_ms)
        usleep(20000);
    assert_string_equal(names_at(f, mark, false), "outer;middle;leaf");
}

/* Returns the kind of error with which a request for one site fails, or ERROR_NONE. */
static enum error_kind site_error(struct fixture *f, uint64_t offset)
{
    struct error err;
    f->query.sites.count = 0;
    ARRAY_PUSH(f->query.sites, (struct code_site){.offset = offset});
    bool described = inspector_describe_sites(f->inspector, &f->binary, &f->query, &err);
    return described ? ERROR_NONE : err.kind;
}

static void a_child_that_cannot_start_is_not_blamed_on_the_file(void **state)
{
    struct fixture *f = *state;
    uint64_t mark = build_program(f, "");
    faults->exits_at_start = true;
    assert_int_equal(site_error(f, mark), ERROR_SYSTEM);
    faults->exits_at_start = false;
    assert_int_equal(site_at(f, mark, false).rule, 0);
}

static void running_out_of_descriptors_is_not_blamed_on_the_file(void **state)
{
    struct fixture *f = *state;
    uint64_t mark = build_program(f, "");
    features_of(f, "program"); /* This starts the child. */
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = 3, .rlim_max = limit.rlim_max});
    enum error_kind kind = site_error(f, mark);
    setrlimit(RLIMIT_NOFILE, &limit);
    assert_int_equal(kind, ERROR_SYSTEM);
    assert_int_equal(site_at(f, mark, false).rule, 0);
}

static void a_file_that_is_missing_or_crashes_the_child_is_an_input_error(void **state)
{
    struct fixture *f = *state;
    uint64_t mark = build_program(f, "");
    faults->crashes_on_any_file = true;
    assert_int_equal(site_error(f, mark), ERROR_INPUT);
    faults->crashes_on_any_file = false;
    use_files(f, "gone", "");
    assert_int_equal(site_error(f, mark), ERROR_INPUT);
}

static void *cancel_once_hanging(void *inspector)
{
    while (faults->hangs_left > 0)
        usleep(1000);
    inspector_cancel(inspector);
    return NULL;
}

static void cancelling_ends_a_call_and_reaps_the_child(void **state)
{
    struct fixture *f = *state;
    ARRAY_PUSH(f->naming.locations, (struct named_location){.offset = build_program(f, "")});
    f->naming.binary = f->binary;
    faults->hangs_left = 1;
    pthread_t thread = thread_start("cancel", cancel_once_hanging, f->inspector);
    for (int call = 0; call < 2; call++) {
        struct error err;
        assert_false(inspector_name(f->inspector, &f->naming, &err));
        assert_int_equal(err.kind, ERROR_BUSY);
    }
    pthread_join(thread, NULL);
    assert_true(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
}

static void a_path_inside_a_file_is_never_opened(void **state)
{
    struct fixture *f = *state;
    /* The unit's directory is a string in the file that .gnu_debugaltlink names. */
    AUTO_FREE char *source =
        string_format("f: nop; nop\n"
                      ".section .gnu_debugaltlink; .asciz \"%s/companion\"; .skip 20, 1\n"
                      ".section .debug_abbrev; .byte 1, 0x11, 0, 0x11, 1, 0x12, 0x0b, 0x1b\n"
                      ".uleb128 0x1f21; .byte 0, 0, 0\n"
                      ".section .debug_info; .long 21; .short 4; .long 0; .byte 8\n"
                      ".byte 1; .quad f; .byte 2; .long 0\n",
                      f->dir);
    write_text("a.s", source);
    shell("clang --target=x86_64-linux-gnu -fuse-ld=lld -nostdlib -shared a.s -o library && "
          "cp library companion");
    AUTO_CLOSE events = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    assert_true(inotify_add_watch(events, "companion", IN_OPEN) >= 0);
    use_files(f, "library", "library");
    assert_string_equal(names_at(f, offset_of("library", "f"), false), "f");
    struct inotify_event event;
    assert_int_equal(read(events, &event, sizeof event), -1);
}

static void inspect_everywhere(struct fixture *f, const char *name, uint64_t middle)
{
    use_files(f, name, name);
    f->naming.binary = f->binary;
    f->naming.locations.count = f->query.sites.count = 0;
    for (uint64_t offset = middle - 400; offset < middle + 100; offset += 5) {
        bool is_return = offset % 2;
        ARRAY_PUSH(f->naming.locations,
                   (struct named_location){.offset = offset, .is_return = is_return});
        ARRAY_PUSH(f->query.sites, (struct code_site){.offset = offset, .is_return = is_return});
    }
    struct examination found;
    struct error err;
    assert_true(inspector_examine(f->inspector, name, &found, &err) || err.kind == ERROR_INPUT);
    assert_true(inspector_describe_sites(f->inspector, &f->binary, &f->query, &err) ||
                err.kind == ERROR_INPUT);
    assert_true(inspector_name(f->inspector, &f->naming, &err));
    ARRAY_EACH (location, f->naming.locations)
        assert_true(location->frame_count > 0);
    assert_int_equal(unlink(name), 0);
}

static void truncated_and_corrupt_files_cost_only_names(void **state)
{
    struct fixture *f = *state;
    uint64_t mark = build_program(f, "-Wl,-z,noseparate-code,-z,norelro");
    SCOPED_BUFFER whole = {0};
    struct error err;
    assert_true(file_read("program", MIB, &whole, &err));
    for (size_t size = 0; size < whole.size; size += 61) {
        AUTO_FREE char *name = string_format("cut%zu", size);
        write_bytes(name, whole.data, size);
        inspect_everywhere(f, name, mark);
    }
    unsigned seed = 1;
    for (int round = 0; round < 600; round++) {
        AUTO_FREE char *name = string_format("corrupt%d", round);
        AUTO_FREE uint8_t *bytes = memory_copy(whole.data, whole.size);
        for (int i = 0; i <= round % 60; i++)
            bytes[(uint64_t)rand_r(&seed) * whole.size / (RAND_MAX + UINT64_C(1))] =
                (uint8_t)rand_r(&seed);
        write_bytes(name, bytes, whole.size);
        inspect_everywhere(f, name, mark);
    }
    use_files(f, "program", "program");
    assert_string_equal(names_at(f, mark, false), "outer;middle;leaf");
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], PROTOCOL_CHILD_ARGUMENT) == 0) {
        map_faults();
        if (faults->exits_at_start)
            return EXIT_FAILURE;
    }
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(examining_reports_the_features_of_a_file),
        INSPECT_TEST(a_missing_file_costs_names_and_is_reported),
        INSPECT_TEST(dwarf_that_crashes_is_skipped_by_later_requests),
        INSPECT_TEST(one_timeout_costs_no_names),
        INSPECT_TEST(dwarf_that_keeps_hanging_is_skipped_and_later_tried_again),
        INSPECT_TEST(a_child_that_cannot_start_is_not_blamed_on_the_file),
        INSPECT_TEST(running_out_of_descriptors_is_not_blamed_on_the_file),
        INSPECT_TEST(a_file_that_is_missing_or_crashes_the_child_is_an_input_error),
        INSPECT_TEST(cancelling_ends_a_call_and_reaps_the_child),
        INSPECT_TEST(a_path_inside_a_file_is_never_opened),
        INSPECT_TEST(truncated_and_corrupt_files_cost_only_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
