#include "tests/unit/agent/testing.h"

#include <sys/mman.h>

#include "agent/process/held_files.h"

TEST(deleted_binaries_do_not_push_out_the_vdso)
{
    enum {
        COUNT = 600
    };
    struct held_files files = {.has_warned = true};
    AUTO_FREE struct held_file *all = NEW_ARRAY(struct held_file, COUNT);
    for (size_t i = 0; i < COUNT; i++) {
        int fd = memfd_create("binary", 0);
        held_files_add(&files, &all[i], file_part_whole(fd), held_file_version(fd));
        held_file_set_mapping(&all[i], 0, &(struct record_mapping){.path = i ? "/gone" : "[vdso]"});
        all[i].is_wanted = true;
    }
    assert_true(held_file_is_intact(&all[0]));
    assert_false(held_file_is_known(&all[1]));
    assert_true(held_file_is_intact(&all[COUNT - 1]));
    for (size_t i = 0; i < COUNT; i++)
        held_files_remove(&files, &all[i]);
    ARRAY_FREE(files.open);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(deleted_binaries_do_not_push_out_the_vdso),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
