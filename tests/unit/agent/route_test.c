#include "tests/unit/agent/testing.h"

#include "agent/uplink/route.h"

enum {
    HOSTS = 4000
};

static void add_address(struct net_addresses *addresses, const char *text)
{
    struct net_endpoint endpoint;
    SCOPED(net_addresses) found = {0};
    struct error err;
    assert_true(net_endpoint_parse(&endpoint, text, 7420, &err));
    assert_true(net_resolve(&endpoint, &found, &err));
    ARRAY_PUSH(addresses->list, found.list.items[0]);
}

/* Returns the last byte of the address that the host prefers among 127.0.0.1 to 127.0.0.count. */
static unsigned choice_of(unsigned host, unsigned count, bool is_reversed)
{
    SCOPED(net_addresses) addresses = {0};
    for (unsigned i = 0; i < count; i++) {
        AUTO_FREE char *text = string_format("127.0.0.%u", is_reversed ? count - i : i + 1);
        add_address(&addresses, text);
    }
    AUTO_FREE char *name = string_format("web-%u", host);
    route_rank(&addresses, name);
    struct net_address_text first = net_format((struct sockaddr *)&addresses.list.items[0].storage);
    return (unsigned)strtoul(strrchr(first.text, '.') + 1, NULL, 10);
}

TEST(hosts_spread_evenly_whatever_the_resolvers_order)
{
    unsigned counts[4] = {0};
    for (unsigned host = 0; host < HOSTS; host++) {
        unsigned choice = choice_of(host, 4, false);
        assert_int_equal(choice_of(host, 4, true), choice);
        counts[choice - 1]++;
    }
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        assert_in_range(counts[i], HOSTS / 4 * 9 / 10, HOSTS / 4 * 11 / 10);
}

TEST(a_new_collector_takes_its_share_and_moves_nobody_else)
{
    unsigned moved = 0;
    for (unsigned host = 0; host < HOSTS; host++) {
        unsigned choice = choice_of(host, 5, false);
        moved += choice == 5;
        if (choice != 5)
            assert_int_equal(choice_of(host, 4, false), choice);
    }
    assert_in_range(moved, HOSTS / 5 * 9 / 10, HOSTS / 5 * 11 / 10);
}

TEST(the_resolvers_first_family_stays_first)
{
    for (unsigned host = 0; host < 50; host++) {
        SCOPED(net_addresses) addresses = {0};
        add_address(&addresses, "127.0.0.1");
        add_address(&addresses, "[::1]");
        add_address(&addresses, "127.0.0.2");
        AUTO_FREE char *name = string_format("web-%u", host);
        route_rank(&addresses, name);
        assert_int_equal(addresses.list.items[2].storage.ss_family, AF_INET6);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hosts_spread_evenly_whatever_the_resolvers_order),
        cmocka_unit_test(a_new_collector_takes_its_share_and_moves_nobody_else),
        cmocka_unit_test(the_resolvers_first_family_stays_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
