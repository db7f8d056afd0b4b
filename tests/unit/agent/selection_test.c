#include "agent/process/selection.h"
#include "tests/unit/shared/check.h"

static void add_label(struct boost *boost, const char *key, const char *value)
{
    ARRAY_PUSH(boost->labels, (struct boost_label){string_copy(key), string_copy(value)});
}

TEST(any_value_of_a_key_will_do_and_every_key_must_match)
{
    struct process process = {.workload = {.service = "web", .pod = "web-1", .namespace = "shop"}};
    SCOPED(labels) agent_labels = {0};
    labels_set(&agent_labels, "region", "eu");
    SCOPED(boost) boost = {0};
    assert_true(boost_selects(&boost, &agent_labels, &process));
    ARRAY_PUSH(boost.services, string_copy("db"));
    assert_false(boost_selects(&boost, &agent_labels, &process));
    ARRAY_PUSH(boost.services, string_copy("web"));
    add_label(&boost, "namespace", "shop");
    add_label(&boost, "absent", "");
    assert_true(boost_selects(&boost, &agent_labels, &process));
    add_label(&boost, "region", "us");
    assert_false(boost_selects(&boost, &agent_labels, &process));
    add_label(&boost, "region", "eu");
    assert_true(boost_selects(&boost, &agent_labels, &process));
    assert_false(boost_selects(&boost, &agent_labels, &(struct process){0}));
}

TEST(the_label_of_a_process_overrides_that_of_its_agent)
{
    SCOPED(labels) agent_labels = {0};
    SCOPED(labels) own = {0};
    labels_set(&agent_labels, "version", "1");
    labels_set(&own, "version", "2");
    SCOPED(boost) boost = {0};
    add_label(&boost, "version", "1");
    assert_true(boost_selects(&boost, &agent_labels, &(struct process){0}));
    assert_false(boost_selects(&boost, &agent_labels, &(struct process){.labels = own}));
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(any_value_of_a_key_will_do_and_every_key_must_match),
                     cmocka_unit_test(the_label_of_a_process_overrides_that_of_its_agent));
}
