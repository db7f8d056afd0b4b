#include "shared/net/net.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <libgen.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

enum {
    MAX_BACKLOG = 65535 /* The kernel lowers it to net.core.somaxconn. */
};

bool net_endpoint_parse(struct net_endpoint *endpoint, const char *text, unsigned default_port,
                        struct error *err)
{
    *endpoint = (struct net_endpoint){.path = (char *)text_after(text, "unix:")};
    if (endpoint->path)
        return true;
    bool bracketed = text[0] == '[';
    const char *host = text + bracketed;
    size_t length = strcspn(host, bracketed ? "]" : ":");
    const char *rest = host + length + (bracketed && host[length]);
    uint64_t port = default_port;
    if (!*text || length >= sizeof endpoint->host || strpbrk(text, "/ ") ||
        (bracketed && !host[length]) ||
        (*rest && (*rest != ':' || !units_parse_count(rest + 1, 0, 65535, &port, err))))
        return error_set(err, ERROR_USAGE, "'%s' is not an address such as 127.0.0.1:%u", text,
                         default_port);
    memcpy(endpoint->host, host, length);
    snprintf(endpoint->port, sizeof endpoint->port, "%u", (uint16_t)port);
    return true;
}

/* Resolves a Unix socket's path. sun_path holds only 107 bytes, so the address goes through
 * /proc/self/fd and a descriptor of the directory. */
static bool resolve_path(const char *path, struct net_addresses *addresses, struct error *err)
{
    AUTO_FREE char *copy = string_copy(path);
    int directory_fd = open(dirname(copy), O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory_fd < 0)
        return error_errno(err, "opening the directory of %s", path);
    addresses->directory_fd = directory_fd;
    struct net_address address = {.length = sizeof(struct sockaddr_un)};
    struct sockaddr_un *local = (struct sockaddr_un *)&address.storage;
    local->sun_family = AF_UNIX;
    snprintf(local->sun_path, sizeof local->sun_path, "/proc/self/fd/%d/%s", directory_fd,
             text_basename(path));
    ARRAY_PUSH(addresses->list, address);
    return true;
}

bool net_resolve(const struct net_endpoint *endpoint, struct net_addresses *addresses,
                 struct error *err)
{
    net_addresses_deinit(addresses);
    if (endpoint->path)
        return resolve_path(endpoint->path, addresses, err);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | AI_PASSIVE};
    struct addrinfo *found = NULL;
    int status =
        getaddrinfo(*endpoint->host ? endpoint->host : NULL, endpoint->port, &hints, &found);
    if (status != 0)
        return error_set(err, ERROR_SYSTEM, "looking up %s: %s", endpoint->host,
                         gai_strerror(status));
    for (const struct addrinfo *info = found; info; info = info->ai_next) {
        struct net_address address = {.length = info->ai_addrlen};
        memcpy(&address.storage, info->ai_addr, info->ai_addrlen);
        ARRAY_PUSH(addresses->list, address);
    }
    freeaddrinfo(found);
    return true;
}

void net_addresses_deinit(struct net_addresses *addresses)
{
    ARRAY_FREE(addresses->list);
    if (addresses->directory_fd > 0)
        close(addresses->directory_fd);
    addresses->directory_fd = 0;
}

/* Returns the first address of the family, or else the first of all. */
static const struct net_address *prefer_family(const struct net_addresses *addresses, int family)
{
    ARRAY_EACH (address, addresses->list)
        if (address->storage.ss_family == family)
            return address;
    return &addresses->list.items[0];
}

static int open_socket(const struct net_address *address)
{
    return socket(address->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

int net_listen(const struct net_endpoint *endpoint, struct error *err)
{
    SCOPED(net_addresses) addresses = {0};
    if (!net_resolve(endpoint, &addresses, err) || addresses.list.count == 0)
        return -1;
    struct stat status;
    if (endpoint->path && lstat(endpoint->path, &status) == 0 && S_ISSOCK(status.st_mode))
        unlink(endpoint->path);
    bool is_dual_stack = !endpoint->path && !*endpoint->host;
    const struct net_address *address =
        prefer_family(&addresses, is_dual_stack ? AF_INET6 : AF_INET);
    AUTO_CLOSE fd = open_socket(address);
    if (is_dual_stack && fd >= 0) {
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    } else if (is_dual_stack) { /* The kernel has no IPv6, or this process may not use it. */
        address = prefer_family(&addresses, AF_INET);
        fd = open_socket(address);
    }
    if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(fd, (const struct sockaddr *)&address->storage, address->length) == 0 &&
        listen(fd, MAX_BACKLOG) == 0)
        return file_take(&fd);
    if (endpoint->path)
        error_errno(err, "listening on %s", endpoint->path);
    else
        error_errno(err, "listening on %s:%s", endpoint->host, endpoint->port);
    return -1;
}

bool net_address_equal(const struct net_address *a, const struct net_address *b)
{
    return a->length == b->length && memcmp(&a->storage, &b->storage, a->length) == 0;
}

bool net_is_local(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == 127;
    if (address->sa_family == AF_INET6) {
        const struct in6_addr *ip = &((const struct sockaddr_in6 *)address)->sin6_addr;
        return IN6_IS_ADDR_LOOPBACK(ip) || (IN6_IS_ADDR_V4MAPPED(ip) && ip->s6_addr[12] == 127);
    }
    return address->sa_family == AF_UNIX;
}

struct net_address_text net_format(const struct sockaddr *address)
{
    struct net_address_text result = {"local socket"};
    char host[64], port[8];
    const struct sockaddr_in6 *ipv6 = (const struct sockaddr_in6 *)address;
    struct sockaddr_in ipv4 = {.sin_family = AF_INET};
    if (address->sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&ipv6->sin6_addr)) {
        ipv4.sin_port = ipv6->sin6_port;
        memcpy(&ipv4.sin_addr, &ipv6->sin6_addr.s6_addr[12], sizeof ipv4.sin_addr);
        address = (const struct sockaddr *)&ipv4;
    }
    socklen_t length = address->sa_family == AF_INET6 ? sizeof *ipv6 : sizeof ipv4;
    if (address->sa_family != AF_UNIX &&
        getnameinfo(address, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) == 0)
        snprintf(result.text, sizeof result.text,
                 address->sa_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    return result;
}

struct net_address net_bound_address(int fd)
{
    struct net_address address = {.length = sizeof address.storage};
    getsockname(fd, (struct sockaddr *)&address.storage, &address.length);
    return address;
}

void net_set_no_delay(int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}
