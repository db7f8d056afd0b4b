#include "tests/unit/agent/fake_node.h"

#define ID "3f4e8a1b9c2d7e6f5a4b3c2d1e0f9a8b7c6d5e4f3a2b1c0d9e8f7a6b5c4d3e2f"
#define OTHER_ID "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
#define UID "0c1d2e3f-4a5b-6c7d-8e9f-a0b1c2d3e4f5"
#define OTHER_UID "ffffffff-4a5b-6c7d-8e9f-a0b1c2d3e4f5"
#define LONG_NAME "a-name-that-is-as-long-as-kubernetes-lets-any-label-value-grow1"
#define MOUNT(uid, container)                                                         \
    "71 60 8:1 /var/lib/kubelet/pods/" uid "/containers/" container "/5c1e77a0 /dev/" \
    "termination-log rw,relatime - ext4 /dev/sda1 rw\n"
#define PAUSE_MOUNTS                                                                        \
    "60 50 0:40 / / ro,relatime - overlay overlay rw\n"                                     \
    "61 60 8:1 /var/lib/containerd/io.containerd.grpc.v1.cri/sandboxes/" ID "/resolv.conf " \
    "/etc/resolv.conf ro,relatime - ext4 /dev/sda1 rw\n"

enum {
    TID = 7
};

/* Makes the pod's directory, and identifies a container in it. */
static struct workload start_pod(const char *namespace, const char *pod, const char *uid)
{
    add_file("", "pods/%s_%s_%s/0.log", namespace, pod, uid);
    struct workload workload = {.container = string_copy(ID)};
    pods_identify(&node, uid, &workload);
    assert_non_null(workload.pod);
    assert_string_equal(workload.pod, pod);
    assert_string_equal(workload.namespace, namespace);
    return workload;
}

TEST(a_workload_name_is_the_pod_name_without_generated_suffixes)
{
    static const char *const names[][2] = {
        {"api-gateway-5c689d88bb-q7zvx", "api-gateway"},
        {"api-2-5c689d88-q7zvx", "api-2"},
        {"kube-proxy-8xk2m", "kube-proxy"},
        {"backup-28391040-tw5zn", "backup"},
        {"backup-30011520-tw5zn", "backup"},
        {"report-20240131-tw5zn", "report-20240131"},
        {"shard-2-x2k9p", "shard-2"},
        {"db-0", "db"},
        {"db-2-12", "db-2"},
        {"agent-007", "agent-007"},
        {"redis-cache", "redis-cache"},
        {"debug", "debug"},
        {"-0", "-0"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        AUTO_FREE char *workload = pods_workload_name(names[i][0]);
        assert_string_equal(workload, names[i][1]);
    }
}

/* The API server keeps 58 characters of the controller's prefix, and adds five. */
TEST(a_truncated_pod_name_gives_all_that_is_left_of_the_workload_name)
{
    static const struct {
        const char *suffix;
        int longest_name;
    } controllers[] = {{"-", 70}, {"-7d4b9c8f6d-", 70}, {"-7d4b9c8f-", 70}, {"-30011520-", 52}};
    static const char letters[] =
        "aeiouaeiouaeiouaeiouaeiouaeiouaeiouaeiouaeiouaeiouaeiouaeiouaeiouaeiou";
    for (size_t i = 0; i < COUNT_OF(controllers); i++) {
        for (int length = 1; length <= controllers[i].longest_name; length++) {
            AUTO_FREE char *prefix =
                string_format("%.*s%s", length, letters, controllers[i].suffix);
            AUTO_FREE char *pod = string_format("%.58sx2k9p", prefix);
            AUTO_FREE char *expected = string_format("%.*s", MIN(length, 58), letters);
            AUTO_FREE char *workload = pods_workload_name(pod);
            assert_string_equal(workload, expected);
        }
    }
}

TEST(a_static_pod_loses_only_the_name_of_its_node)
{
    static const char *const cases[][3] = {
        {"node-1", "kube-apiserver-node-1", "kube-apiserver"},
        {"Node-1", "etcd-node-1", "etcd"},
        {"ip-10-0-0-7", "kube-proxy-ip-10-0-0-7.ec2.internal", "kube-proxy"},
        {"node-1.example.org", "etcd-node-1", "etcd"},
        {"etcd", "backup-etcd-etcd", "backup-etcd"},
        {"node-1", "etcd-node-12", "etcd-node-12"},
        {NULL, "etcd-node-1", "etcd-node-1"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        node.name = cases[i][0];
        AUTO_FREE char *uid = string_format("%032zx", i);
        SCOPED(workload) workload = start_pod("kube-system", cases[i][1], uid);
        assert_string_equal(workload.service, cases[i][2]);
    }
}

TEST(only_an_indexed_job_loses_its_number)
{
    static const char *const cases[][3] = {
        {"A=1|JOB_COMPLETION_INDEX=2|", "shard-2-x2k9p", "shard"},
        {"A=1|", "shard-2-x2k9p", "shard-2"},
        {"JOB_COMPLETION_INDEX=2|", "shard-2-2-x2k9p", "shard-2"},
        {"JOB_COMPLETION_INDEX=0|", "backup-30011520-0-x2k9p", "backup"},
        {"JOB_COMPLETION_INDEX=10|",
         "a-cron-job-whose-name-has-all-the-fifty-two-letters1-3-10-x2k9p",
         "a-cron-job-whose-name-has-all-the-fifty-two-letters1"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        AUTO_FREE char *uid = string_format("%08zx%s", i, &UID[8]);
        SCOPED(workload) workload = start_pod("shop", cases[i][1], uid);
        add_file("_LIBCONTAINER_INITTYPE=standard|", "%d/environ", TID);
        assert_false(pods_complete(&node, TID, &workload));
        add_file(cases[i][0], "%d/environ", TID);
        pods_complete(&node, TID, &workload);
        assert_false(pods_complete(&node, TID, &workload));
        assert_string_equal(workload.service, cases[i][2]);
    }
}

TEST(a_thread_that_has_ended_does_not_decide_whether_a_job_is_indexed)
{
    SCOPED(workload) workload = start_pod("shop", "shard-2-x2k9p", UID);
    add_file("", "containers/shard-2-x2k9p_shop_app-" ID ".log");
    assert_true(pods_complete(&node, TID + 1, &workload));
    add_file("JOB_COMPLETION_INDEX=2|", "%d/environ", TID);
    assert_true(pods_complete(&node, TID, &workload));
    assert_string_equal(workload.service, "shard");
    assert_false(workload.is_incomplete);
}

TEST(a_container_is_named_before_its_link_exists)
{
    SCOPED(workload) workload = start_pod("shop", "db-0", UID);
    assert_false(pods_complete(&node, TID, &workload));
    add_file(PAUSE_MOUNTS MOUNT(OTHER_UID, "other") MOUNT(UID, "side-car"), "%d/mountinfo", TID);
    assert_true(pods_complete(&node, TID, &workload));
    assert_string_equal(workload.container_name, "side-car");
    add_file("", "containers/db-0_shop_side-car-" ID ".log");
    assert_false(pods_complete(&node, TID, &workload));
    assert_false(workload.is_incomplete);
}

TEST(a_process_that_has_exited_is_named_by_the_link_with_its_id)
{
    SCOPED(workload) workload = start_pod("shop", "db-0", UID);
    add_file("", "containers/db-0_shop_server-" OTHER_ID ".log");
    assert_false(pods_complete(&node, TID, &workload));
    add_file("", "containers/db-0_shop_side-car-" ID ".log");
    assert_true(pods_complete(&node, TID, &workload));
    assert_string_equal(workload.container_name, "side-car");
}

TEST(a_link_may_lack_the_end_of_the_id)
{
    SCOPED(workload) workload = start_pod(LONG_NAME, LONG_NAME, UID);
    add_file("", "containers/%.251s.log", LONG_NAME "_" LONG_NAME "_" LONG_NAME "-" ID);
    assert_true(pods_complete(&node, TID, &workload));
    assert_string_equal(workload.container_name, LONG_NAME);
}

TEST(the_pause_container_has_no_name)
{
    SCOPED(workload) workload = start_pod("shop", "db-0", UID);
    add_file(PAUSE_MOUNTS "cut short\n", "%d/mountinfo", TID);
    add_file("", "containers/db-0_shop_server-" OTHER_ID ".log");
    add_file("", "containers/db-0_shop_odd-.log");
    add_file("", "containers/db-0_shop_");
    assert_false(pods_complete(&node, TID, &workload));
    assert_null(workload.container_name);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_workload_name_is_the_pod_name_without_generated_suffixes),
        cmocka_unit_test(a_truncated_pod_name_gives_all_that_is_left_of_the_workload_name),
        FIXTURE_TEST(a_static_pod_loses_only_the_name_of_its_node),
        FIXTURE_TEST(only_an_indexed_job_loses_its_number),
        FIXTURE_TEST(a_thread_that_has_ended_does_not_decide_whether_a_job_is_indexed),
        FIXTURE_TEST(a_container_is_named_before_its_link_exists),
        FIXTURE_TEST(a_process_that_has_exited_is_named_by_the_link_with_its_id),
        FIXTURE_TEST(a_link_may_lack_the_end_of_the_id),
        FIXTURE_TEST(the_pause_container_has_no_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
