/* Parses and resolves socket addresses: HOST:PORT, [IPV6]:PORT, :PORT, or unix:PATH. */
#pragma once
#include <sys/socket.h>

#include "shared/base/memory.h"

struct net_endpoint {
    char host[256]; /* Empty means every interface. */
    char port[8];
    char *path; /* Borrowed from the parsed text; NULL unless this is a Unix socket. */
};

struct net_address {
    struct sockaddr_storage storage;
    socklen_t length;
};

struct net_addresses {
    ARRAY(struct net_address) list;
    int directory_fd; /* The open directory that a Unix socket's /proc/self/fd path uses, or 0. */
};

struct net_address_text {
    char text[80];
};

bool net_endpoint_parse(struct net_endpoint *endpoint, const char *text, unsigned default_port,
                        struct error *err);

/* This blocks during the DNS lookup. */
bool net_resolve(const struct net_endpoint *endpoint, struct net_addresses *addresses,
                 struct error *err);
void net_addresses_deinit(struct net_addresses *addresses);

/* Returns a non-blocking listening socket, or -1. An empty host gives a socket for both IPv6 and
 * IPv4, or for IPv4 where there is no IPv6. A stale Unix socket is replaced. */
int net_listen(const struct net_endpoint *endpoint, struct error *err);

bool net_address_equal(const struct net_address *a, const struct net_address *b);
bool net_is_local(const struct sockaddr *address); /* True for loopback and Unix sockets. */
/* An IPv4 peer of a socket for both families is written as plain IPv4. */
struct net_address_text net_format(const struct sockaddr *address);
struct net_address net_bound_address(int fd);
void net_set_no_delay(int fd);
