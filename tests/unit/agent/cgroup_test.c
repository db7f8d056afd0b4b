#include "tests/unit/agent/fake_node.h"

#include <unistd.h>

#include "agent/process/cgroup.h"

#define ID "3f4e8a1b9c2d7e6f5a4b3c2d1e0f9a8b7c6d5e4f3a2b1c0d9e8f7a6b5c4d3e2f"
#define OUTER_ID "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
#define UID "0c1d2e3f-4a5b-6c7d-8e9f-a0b1c2d3e4f5"
#define SLICE_UID "0c1d2e3f_4a5b_6c7d_8e9f_a0b1c2d3e4f5"
#define STATIC_UID "9e8f7a6b5c4d3e2f3f4e8a1b9c2d7e6f"
#define POD "web-7d4b9c8f6d-x2k9p"
#define POD_SLICE \
    "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod" SLICE_UID ".slice"
#define USER "/user.slice/user-1000.slice"

static const struct layout {
    const char *path, *service, *container, *pod, *namespace;
} layouts[] = {
    {""},
    {"/"},
    {"/system.slice"},
    {"/batch/podcasts"},
    {"/batch/0" ID},
    {"/init.scope", "init.scope"},
    {"/system.slice/nginx.service", "nginx.service"},
    {"/system.slice/systemd-udevd.service/udev", "systemd-udevd.service"},
    {"/system.slice/system-getty.slice/getty@tty1.service", "getty@tty1.service"},
    {"/system.slice/_cpu.service", "cpu.service"},
    {"/system.slice/srv-my\\x2ddisk.mount", "srv-my\\x2ddisk.mount"},
    {USER "/session-3.scope", "session-3.scope"},
    {USER "/user@1000.service/app.slice/sync@home.service", "sync@home.service"},

    {"/docker/" ID, NULL, ID},
    {"/ecs/" STATIC_UID "/" ID, NULL, ID},
    {"/system.slice/docker-" ID ".scope", NULL, ID},
    {"/system.slice/docker-" ID ".scope/system.slice/cron.service", "cron.service", ID},
    {"/docker/" OUTER_ID "/docker/" ID, NULL, ID},
    {"/system.slice/nerdctl-" ID ".scope", NULL, ID},
    {"/machine.slice/libpod-" ID ".scope/container", NULL, ID},
    {"/libpod_parent/libpod-" ID, NULL, ID},
    {"/machine.slice/libpod-conmon-" ID ".scope", "libpod-conmon-" ID ".scope"},
    {"/system.slice/wiki.service/libpod-payload-" ID, "wiki.service", ID},
    {"/lxc.payload.mail/system.slice/postfix.service", "postfix.service", "mail"},

    {"/kubepods/pod" UID "/" ID, "web", ID, POD, "shop"},
    {"/kubepods/besteffort/pod" UID "/crio-" ID, "web", ID, POD, "shop"},
    {"/kubepods/burstable/pod" STATIC_UID "/" ID, "etcd", ID, "etcd-main", "kube-system"},
    {"/kubepods/burstable/pod00000000-4a5b-6c7d-8e9f-a0b1c2d3e4f5/" ID, NULL, ID},
    {"/kubepods.slice/kubepods-pod" SLICE_UID ".slice/docker-" ID ".scope", "web", ID, POD, "shop"},
    {POD_SLICE "/cri-containerd-" ID ".scope", "web", ID, POD, "shop"},
    {POD_SLICE "/crio-" ID ".scope/init.scope", "web", ID, POD, "shop"},
    {POD_SLICE "/crio-conmon-" ID ".scope", "web", NULL, POD, "shop"},
    {"/system.slice/containerd.service/kubepods-burstable-pod" SLICE_UID
     ".slice:cri-containerd:" ID,
     "web", ID, POD, "shop"},
    {"/docker/" OUTER_ID "/kubelet.slice/kubelet-kubepods-pod" SLICE_UID ".slice/crio-" ID ".scope",
     "web", ID, POD, "shop"},
    {"/../../pod" UID "/" ID, "web", ID, POD, "shop"},
};

static void assert_field(const char *path, const char *found, const char *expected)
{
    if (strcmp(found ?: "nothing", expected ?: "nothing") != 0)
        fail_msg("%s gives %s, not %s", path, found ?: "nothing", expected ?: "nothing");
}

TEST(each_layout_gives_its_service_container_and_pod)
{
    add_file("", "pods/shop_" POD "_" UID "/0.log");
    add_file("", "pods/kube-system_etcd-main_" STATIC_UID "/0.log");
    add_file("", "pods/" UID "/0.log");
    add_file("", "pods/odd_" UID "/0.log");

    SCOPED(workload) found = {0};
    for (const struct layout *layout = layouts; layout < layouts + COUNT_OF(layouts); layout++) {
        cgroup_identify(&node, 1, layout->path, &found);
        assert_field(layout->path, found.service, layout->service);
        assert_field(layout->path, found.container, layout->container);
        assert_field(layout->path, found.pod, layout->pod);
        assert_field(layout->path, found.namespace, layout->namespace);
    }
}

TEST(an_agent_in_a_cgroup_namespace_finds_its_own_pod)
{
    add_file("", "pods/shop_" POD "_" UID "/0.log");
    const char *mount = "9 8 8:1 /pods/" UID "/containers/agent/5c1e77a0 /dev/termination-log rw";
    add_file(mount, "%d/mountinfo", getpid());
    SCOPED(workload) found = {0};
    cgroup_identify(&node, (uint32_t)getpid(), "/", &found);
    assert_field("/", found.pod, POD);
    assert_field("/", found.container_name, "agent");
}

TEST(the_cgroup_is_chosen_from_a_hierarchy_that_is_in_use)
{
    static const char *const files[][2] = {
        {"0::/system.slice/a:b.service\n", "/system.slice/a:b.service"},
        {"2:memory:/m\n1:name=systemd:/s\n0::/\n", "/s"},
        {"2:memory:/m\n0::/u (deleted)\n", "/u"},
        {"1:cpu:/\n0::/\n", "/"},
        {"2:memory:/docker/" ID "\n0::/system.slice/containerd.service\n", "/docker/" ID},
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        AUTO_FREE char *text = string_copy(files[i][0]);
        AUTO_FREE char *chosen = cgroup_choose(text);
        assert_string_equal(chosen, files[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(each_layout_gives_its_service_container_and_pod),
        FIXTURE_TEST(an_agent_in_a_cgroup_namespace_finds_its_own_pod),
        cmocka_unit_test(the_cgroup_is_chosen_from_a_hierarchy_that_is_in_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
