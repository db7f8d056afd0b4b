#include "collector/http/refusals.h"

#include <inttypes.h>

#include "shared/clock.h"
#include "shared/log.h"
#include "shared/net.h"

enum {
    PERIOD_MS = 60000,
    MAX_LINES = 20, /* In a period. */
};

static uint64_t total, in_period;
static int64_t period_end_ms;

static struct net_address_text describe_peer(int fd)
{
    struct net_address peer = {.length = sizeof peer.storage};
    if (getpeername(fd, (struct sockaddr *)&peer.storage, &peer.length) != 0)
        return (struct net_address_text){"a client that has left"};
    return net_format((const struct sockaddr *)&peer.storage);
}

void refusals_note(int fd, const char *action, const char *reason)
{
    int64_t now_ms = clock_monotonic_ms();
    if (now_ms >= period_end_ms) {
        if (in_period > MAX_LINES)
            log_warning("%" PRIu64 " earlier HTTP refusals were not logged", in_period - MAX_LINES);
        period_end_ms = now_ms + PERIOD_MS;
        in_period = 0;
    }
    total++;
    if (++in_period <= MAX_LINES)
        log_warning("%s from %s: %s", action, describe_peer(fd).text, reason);
    else if (in_period == MAX_LINES + 1)
        log_warning("too many HTTP refusals; for the rest of this minute they are only counted");
}

uint64_t refusals_total(void)
{
    return total;
}
