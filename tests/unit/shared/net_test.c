#include <sys/stat.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/net/net.h"
#include "tests/unit/shared/check.h"

static struct error err;

static struct net_endpoint endpoint_of(const char *text)
{
    struct net_endpoint endpoint;
    assert_true(net_endpoint_parse(&endpoint, text, 7420, &err));
    return endpoint;
}

static int listen_on(const char *text)
{
    struct net_endpoint endpoint = endpoint_of(text);
    return net_listen(&endpoint, &err);
}

static void assert_connects(const char *text)
{
    struct net_endpoint endpoint = endpoint_of(text);
    SCOPED(net_addresses) addresses = {0};
    assert_true(net_resolve(&endpoint, &addresses, &err));
    const struct net_address *address = addresses.list.items;
    AUTO_CLOSE fd = socket(address->storage.ss_family, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (const struct sockaddr *)&address->storage, address->length), 0);
}

TEST(addresses_split_into_host_and_port)
{
    const char *good[][3] = {{"db:80", "db", "80"},
                             {"db", "db", "7420"},
                             {":65535", "", "65535"},
                             {"[::1]:0", "::1", "0"},
                             {"[::1]", "::1", "7420"}};
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        struct net_endpoint endpoint = endpoint_of(good[i][0]);
        assert_string_equal(endpoint.host, good[i][1]);
        assert_string_equal(endpoint.port, good[i][2]);
        assert_null(endpoint.path);
    }
    assert_string_equal(endpoint_of("unix:/a b:c").path, "/a b:c");
}

TEST(malformed_addresses_are_wrong_usage)
{
    const char *bad[] = {"",    "db:",  "db:65536", "db:http",
                         "::1", "[::1", "[::1]80",  "http://db:80"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_false(net_endpoint_parse(&(struct net_endpoint){0}, bad[i], 7420, &err));
        assert_int_equal(err.kind, ERROR_USAGE);
        assert_contains(err.text, bad[i]);
    }
}

/* The addresses are numbers that are only parsed. */
TEST(only_loopback_is_local)
{
    const struct {
        const char *text;
        bool is_local;
        const char *formatted;
    } examples[] = {{"127.9.0.1:1", true},
                    {"[::1]:1", true},
                    {"[::ffff:127.0.0.1]:1", true, "127.0.0.1:1"},
                    {"0.0.0.0:1", false},
                    {"192.0.2.1:1", false},
                    {"[::ffff:192.0.2.1]:1", false, "192.0.2.1:1"},
                    {"[::]:1", false}};
    for (size_t i = 0; i < COUNT_OF(examples); i++) {
        struct net_endpoint endpoint = endpoint_of(examples[i].text);
        SCOPED(net_addresses) addresses = {0};
        assert_true(net_resolve(&endpoint, &addresses, &err));
        const struct sockaddr *address = (const struct sockaddr *)&addresses.list.items->storage;
        assert_int_equal(net_is_local(address), examples[i].is_local);
        assert_string_equal(net_format(address).text, examples[i].formatted ?: examples[i].text);
    }
}

TEST(a_port_serves_one_listener)
{
    AUTO_CLOSE fd = listen_on("127.0.0.1:0");
    struct net_address bound = net_bound_address(fd);
    struct net_address_text address = net_format((const struct sockaddr *)&bound.storage);
    assert_connects(address.text);
    assert_int_equal(listen_on(address.text), -1);
    assert_contains(err.text, address.text);
}

TEST(a_unix_socket_may_have_a_long_path_and_replaces_only_a_socket)
{
    AUTO_FREE char *directory = string_format("/tmp/farstack-%0150d-XXXXXX", 0);
    assert_non_null(mkdtemp(directory));
    AUTO_FREE char *text = string_format("unix:%s/socket", directory);
    const char *path = endpoint_of(text).path;
    for (int round = 0; round < 2; round++) {
        AUTO_CLOSE fd = listen_on(text);
        assert_true(fd >= 0);
        assert_connects(text);
    }
    assert_int_equal(unlink(path), 0);

    assert_true(file_write_durably(path, "data", 4, &err));
    AUTO_CLOSE fd = listen_on(text);
    struct stat status;
    bool is_kept = stat(path, &status) == 0 && S_ISREG(status.st_mode);
    assert_int_equal(unlink(path) | rmdir(directory), 0);
    assert_true(fd < 0 && is_kept);
}

int main(void)
{
    return RUN_TESTS(
        cmocka_unit_test(addresses_split_into_host_and_port),
        cmocka_unit_test(malformed_addresses_are_wrong_usage),
        cmocka_unit_test(only_loopback_is_local), cmocka_unit_test(a_port_serves_one_listener),
        cmocka_unit_test(a_unix_socket_may_have_a_long_path_and_replaces_only_a_socket));
}
