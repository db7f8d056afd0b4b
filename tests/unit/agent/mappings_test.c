#include "tests/unit/agent/testing.h"

#include "agent/process/mappings.h"

TEST(random_overlaps_agree_with_a_table_of_every_address)
{
    enum {
        SPACE = 200
    };
    struct binary binaries[3] = {0};
    struct {
        struct binary *binary;
        uint64_t file_offset;
    } model[SPACE] = {0};
    struct mappings *mappings = NULL;
    uint64_t seed = 1;
    for (int step = 0; step < 500; step++) {
        uint64_t start = next_random(&seed) % (SPACE - 20);
        struct mapping added = {start, start + next_random(&seed) % 20, next_random(&seed) % 1000,
                                &binaries[step % 3]};
        mappings_add(&mappings, &added);
        for (uint64_t at = added.start; at < added.end; at++) {
            model[at].binary = added.binary;
            model[at].file_offset = added.file_offset + at - start;
        }
        for (uint64_t at = 0; at < SPACE; at++) {
            const struct mapping *found = mappings_find(mappings, at);
            assert_ptr_equal(found ? found->binary : NULL, model[at].binary);
            assert_int_equal(found ? found->file_offset + at - found->start : 0,
                             model[at].file_offset);
        }
    }
    mappings_release(mappings);
    for (size_t i = 0; i < COUNT_OF(binaries); i++)
        assert_int_equal(binaries[i].references, 0);
}

TEST(a_shared_list_is_copied_when_one_side_changes_it)
{
    struct mappings *parent = NULL;
    mappings_add(&parent, &(struct mapping){0x1000, 0x2000});
    struct mappings *child = mappings_share(parent);
    mappings_add(&child, &(struct mapping){0x1000, 0x1800});
    assert_ptr_equal(child, parent);
    mappings_add(&child, &(struct mapping){0x5000, 0x6000});
    assert_null(mappings_find(parent, 0x5000));
    assert_non_null(mappings_find(child, 0x5000));
    assert_non_null(mappings_find(child, 0x1fff));
    mappings_release(parent);
    mappings_release(child);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_overlaps_agree_with_a_table_of_every_address),
        cmocka_unit_test(a_shared_list_is_copied_when_one_side_changes_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
