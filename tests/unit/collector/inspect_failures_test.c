#include <dlfcn.h>
#include <elfutils/libdw.h>
#include <errno.h>
#include <signal.h>
#include <sys/inotify.h>
#include <sys/wait.h>

#include "shared/base/thread.h"
#include "tests/unit/collector/inspect_fixture.h"

static bool exists(const char *name)
{
    return access(name, F_OK) == 0;
}

/* Stands in for libdw's, in the child, and fails as the files "crash" and "hang" ask. */
Dwarf *dwarf_begin_elf(Elf *elf, Dwarf_Cmd cmd, Elf_Scn *scngrp)
{
    if (exists("crash"))
        raise(SIGKILL);
    if (unlink("hang") == 0)
        pause();
    __typeof__(dwarf_begin_elf) *real = dlsym(RTLD_NEXT, "dwarf_begin_elf");
    return real(elf, cmd, scngrp);
}

static uint64_t build_program(struct workshop *w, const char *flags)
{
    write_text("a.c", inlining_source);
    shell("gcc -O2 -g %s a.c -o program", flags);
    use_files(w, "program", "program");
    return offset_of("program", "mark");
}

static unsigned features_of(struct workshop *w, const char *name)
{
    struct examination found;
    struct error err;
    if (!inspector_examine(w->inspector, name, &found, &err))
        fail_msg("%s", err.text);
    return found.features;
}

static void examining_tells_what_a_file_holds(void **state)
{
    struct workshop *w = *state;
    build_program(w, "");
    shell("objcopy --only-keep-debug program debug && strip program -o stripped && "
          "objcopy -R .eh_frame -R .eh_frame_hdr stripped bare");
    write_text("list", WIRE_SYMBOLS_MAGIC "0 T _stext\n");
    assert_int_equal(features_of(w, "program"),
                     FILE_HAS_CODE | FILE_HAS_SYMBOLS | FILE_HAS_DWARF | FILE_HAS_CFI);
    assert_int_equal(features_of(w, "debug"), FILE_HAS_SYMBOLS | FILE_HAS_DWARF);
    assert_int_equal(features_of(w, "stripped"), FILE_HAS_CODE | FILE_HAS_CFI);
    assert_int_equal(features_of(w, "bare"), FILE_HAS_CODE);
    assert_int_equal(features_of(w, "list"), FILE_HAS_SYMBOLS);

    struct examination found;
    struct error err;
    assert_false(inspector_examine(w->inspector, "a.c", &found, &err));
    assert_int_equal(err.kind, ERROR_INPUT);
    assert_non_null(strstr(err.text, "neither an ELF file nor a symbol list"));
}

static void a_missing_file_leaves_poorer_names_and_an_error(void **state)
{
    struct workshop *w = *state;
    uint64_t mark = build_program(w, "");
    use_files(w, "gone", "");
    assert_string_equal(names_at(w, mark, false), "?");
    assert_int_equal(w->naming.frames.items[0].start, mark);
    assert_non_null(strstr(w->naming.error, "gone"));
    use_files(w, "program", "gone");
    assert_string_equal(names_at(w, mark, false), "outer;middle;leaf");
    assert_non_null(strstr(w->naming.error, "gone"));
}

static void dwarf_that_crashes_is_not_tried_again(void **state)
{
    struct workshop *w = *state;
    uint64_t mark = build_program(w, "-fno-asynchronous-unwind-tables");
    shell("objcopy --only-keep-debug program debug");
    write_text("crash", "");
    assert_string_equal(names_at(w, mark, false), "outer");
    assert_non_null(strstr(w->naming.error, "DWARF"));
    use_files(w, "debug", "debug"); /* Without code, rules can come only from .debug_frame. */
    struct code_site site = site_at(w, mark, false);
    use_files(w, "program", "program");
    assert_int_equal(site.rule, -1);
    assert_int_equal(site.function_start, offset_of("program", "outer"));

    shell("rm crash && cp program other");
    assert_string_equal(names_at(w, mark, false), "outer");
    use_files(w, "other", "other");
    assert_string_equal(names_at(w, mark, false), "outer;middle;leaf");
    assert_string_equal(w->naming.error, "");
    assert_int_equal(site_at(w, mark, false).rule, 0);
}

static void dwarf_that_hangs_is_given_up(void **state)
{
    struct workshop *w = *state;
    uint64_t mark = build_program(w, "");
    inspector_destroy(w->inspector);
    w->inspector = inspector_create(w->dir, 2000);
    write_text("hang", "");
    assert_string_equal(names_at(w, mark, false), "outer");
}

static void *cancel_once_hanging(void *inspector)
{
    while (exists("hang"))
        usleep(1000);
    inspector_cancel(inspector);
    return NULL;
}

static void cancelling_ends_a_call_and_reaps_the_child(void **state)
{
    struct workshop *w = *state;
    ARRAY_PUSH(w->naming.locations, (struct named_location){.offset = build_program(w, "")});
    w->naming.binary = w->binary;
    write_text("hang", "");
    pthread_t thread = thread_start("cancel", cancel_once_hanging, w->inspector);
    for (int call = 0; call < 2; call++) {
        struct error err;
        assert_false(inspector_name(w->inspector, &w->naming, &err));
        assert_int_equal(err.kind, ERROR_BUSY);
    }
    pthread_join(thread, NULL);
    assert_true(waitpid(-1, NULL, WNOHANG) == -1 && errno == ECHILD);
}

static void a_path_inside_a_file_is_never_opened(void **state)
{
    struct workshop *w = *state;
    /* A name whose string is in the companion that .gnu_debugaltlink points to. */
    AUTO_FREE char *source =
        string_format("f: nop; nop\n"
                      ".section .gnu_debugaltlink; .asciz \"%s/companion\"; .skip 20, 1\n"
                      ".section .debug_abbrev; .byte 1, 0x11, 0, 0x11, 1, 0x12, 0x0b, 0x1b\n"
                      ".uleb128 0x1f21; .byte 0, 0, 0\n"
                      ".section .debug_info; .long 21; .short 4; .long 0; .byte 8\n"
                      ".byte 1; .quad f; .byte 2; .long 0\n",
                      w->dir);
    write_text("a.s", source);
    shell("clang --target=x86_64-linux-gnu -fuse-ld=lld -nostdlib -shared a.s -o library && "
          "cp library companion");
    AUTO_CLOSE events = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    assert_true(inotify_add_watch(events, "companion", IN_OPEN) >= 0);
    use_files(w, "library", "library");
    assert_string_equal(names_at(w, offset_of("library", "f"), false), "f");
    struct inotify_event event;
    assert_int_equal(read(events, &event, sizeof event), -1);
}

static void inspect_everywhere(struct workshop *w, const char *name, uint64_t middle)
{
    use_files(w, name, name);
    w->naming.binary = w->binary;
    w->naming.locations.count = w->query.sites.count = 0;
    for (uint64_t offset = middle - 400; offset < middle + 100; offset += 5) {
        bool is_return = offset % 2;
        ARRAY_PUSH(w->naming.locations,
                   (struct named_location){.offset = offset, .is_return = is_return});
        ARRAY_PUSH(w->query.sites, (struct code_site){.offset = offset, .is_return = is_return});
    }
    struct examination found;
    struct error err;
    assert_true(inspector_examine(w->inspector, name, &found, &err) || err.kind == ERROR_INPUT);
    assert_true(inspector_describe_sites(w->inspector, &w->binary, &w->query, &err) ||
                err.kind == ERROR_INPUT);
    assert_true(inspector_name(w->inspector, &w->naming, &err));
    ARRAY_EACH (location, w->naming.locations)
        assert_true(location->frame_count > 0);
    assert_int_equal(unlink(name), 0);
}

static void truncated_and_corrupt_files_cost_only_names(void **state)
{
    struct workshop *w = *state;
    uint64_t mark = build_program(w, "-Wl,-z,noseparate-code,-z,norelro");
    SCOPED_BUFFER whole = {0};
    struct error err;
    assert_true(file_read("program", MIB, &whole, &err));
    for (size_t size = 0; size < whole.size; size += 61) {
        AUTO_FREE char *name = string_format("cut%zu", size);
        write_bytes(name, whole.data, size);
        inspect_everywhere(w, name, mark);
    }
    unsigned seed = 1;
    for (int round = 0; round < 600; round++) {
        AUTO_FREE char *name = string_format("corrupt%d", round);
        AUTO_FREE uint8_t *bytes = memory_copy(whole.data, whole.size);
        for (int i = 0; i <= round % 60; i++)
            bytes[(uint64_t)rand_r(&seed) * whole.size / (RAND_MAX + UINT64_C(1))] =
                (uint8_t)rand_r(&seed);
        write_bytes(name, bytes, whole.size);
        inspect_everywhere(w, name, mark);
    }
    use_files(w, "program", "program");
    assert_string_equal(names_at(w, mark, false), "outer;middle;leaf");
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(examining_tells_what_a_file_holds),
        INSPECT_TEST(a_missing_file_leaves_poorer_names_and_an_error),
        INSPECT_TEST(dwarf_that_crashes_is_not_tried_again),
        INSPECT_TEST(dwarf_that_hangs_is_given_up),
        INSPECT_TEST(cancelling_ends_a_call_and_reaps_the_child),
        INSPECT_TEST(a_path_inside_a_file_is_never_opened),
        INSPECT_TEST(truncated_and_corrupt_files_cost_only_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
