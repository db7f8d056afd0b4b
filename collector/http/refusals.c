#include "collector/http/refusals.h"

#include "collector/net/log_budget.h"
#include "shared/base/log.h"
#include "shared/net/net.h"

static uint64_t total;
static struct log_budget budget = {"HTTP refusals"};

static struct net_address_text describe_peer(int fd)
{
    struct net_address peer = {.length = sizeof peer.storage};
    if (getpeername(fd, (struct sockaddr *)&peer.storage, &peer.length) != 0)
        return (struct net_address_text){"a client that has left"};
    return net_format((const struct sockaddr *)&peer.storage);
}

void refusals_note(int fd, const char *action, const char *reason)
{
    total++;
    if (log_budget_take(&budget))
        log_warning("%s from %s: %s", action, describe_peer(fd).text, reason);
}

uint64_t refusals_total(void)
{
    return total;
}
