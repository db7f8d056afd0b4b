/* The protocol is one datagram, which sd_notify(3) specifies. Sending it here keeps libsystemd and
 * its libraries off the hosts that have no systemd. */
#include "shared/net/service_manager.h"

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "shared/base/files.h"
#include "shared/base/log.h"

static bool send_datagram(const char *path, const char *message)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(path);
    if (length > sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return false;
    }
    memcpy(address.sun_path, path, length);
    if (path[0] == '@') /* The name is in the abstract namespace. */
        address.sun_path[0] = '\0';
    AUTO_CLOSE fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return fd >= 0 && sendto(fd, message, strlen(message), 0, (struct sockaddr *)&address,
                             (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) >= 0;
}

void service_manager_notify_ready(void)
{
    const char *path = getenv("NOTIFY_SOCKET");
    if (path && *path && !send_datagram(path, "READY=1"))
        log_warning("cannot tell systemd that the service has started: %s: %s", path,
                    strerror(errno));
}
