/* libevent does not read from a connection while its request is being served, so it never notices
 * that the client has left. An epoll instance therefore watches the sockets. That reads no bytes,
 * so it works beneath TLS too. libevent 2.1's own EV_CLOSED misses a reset.
 *
 * A client that has left looks the same as one that, like netcat, has only finished sending and
 * still waits for its response. Only sending to it tells them apart, because a closed socket
 * answers with a reset. Every response starts with "HTTP/", so those bytes are sent early, one at a
 * time. It takes more than one if a tunnel lies between the client and us. */
#include "collector/http/departures.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "collector/http/exchange.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/net/tls.h"

#define RESPONSE_START "HTTP/"
#define FIRST_PAUSE_MS 250 /* Each pause between two bytes is twice as long as the last. */

struct departures {
    struct event_base *base;
    int epoll_fd;
    struct event *ready;
};

struct departure_watch {
    struct departures *departures;
    struct bufferevent *socket; /* The watch holds a reference. */
    int fd;                     /* A duplicate, which stays valid whatever libevent closes. */
    size_t sent_bytes;
    struct event *timer;
    void (*on_departure)(void *context);
    void *context;
};

static void on_timer(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct departure_watch *watch = context;
    if (send(watch->fd, &RESPONSE_START[watch->sent_bytes], 1, MSG_NOSIGNAL) != 1) {
        watch->on_departure(watch->context);
        return;
    }
    struct timeval pause = clock_timeval(FIRST_PAUSE_MS << watch->sent_bytes);
    if (++watch->sent_bytes < strlen(RESPONSE_START))
        event_add(watch->timer, &pause);
}

static void on_ready(int epoll_fd, short what, void *context)
{
    (void)what, (void)context;
    for (struct epoll_event event; epoll_wait(epoll_fd, &event, 1, 0) == 1;) {
        struct departure_watch *watch = event.data.ptr;
        /* Over TLS, libevent cannot respond to a client that has finished sending. */
        if (event.events & (EPOLLHUP | EPOLLERR) || tls_is_on(watch->socket)) {
            watch->on_departure(watch->context);
            continue;
        }
        event.events = 0; /* epoll always reports a reset. */
        epoll_ctl(epoll_fd, EPOLL_CTL_MOD, watch->fd, &event);
        event_active(watch->timer, EV_TIMEOUT, 0);
    }
}

struct departures *departures_create(struct event_base *base)
{
    struct departures *departures = NEW(struct departures);
    departures->base = base;
    departures->epoll_fd = epoll_create1(EPOLL_CLOEXEC); /* Each watch reports a failure. */
    departures->ready = event_new(base, departures->epoll_fd, EV_READ | EV_PERSIST, on_ready, NULL);
    event_add(departures->ready, NULL);
    return departures;
}

void departures_destroy(struct departures *departures)
{
    event_free(departures->ready);
    file_close(&departures->epoll_fd);
    free(departures);
}

struct departure_watch *departure_watch_create(struct departures *departures,
                                               struct evhttp_request *request,
                                               void (*on_departure)(void *context), void *context,
                                               struct error *err)
{
    struct bufferevent *socket = exchange_socket(request);
    AUTO_CLOSE fd = fcntl(bufferevent_getfd(socket), F_DUPFD_CLOEXEC, 0);
    struct departure_watch *watch = NEW(struct departure_watch);
    struct epoll_event event = {EPOLLRDHUP, {.ptr = watch}};
    if (fd < 0 || epoll_ctl(departures->epoll_fd, EPOLL_CTL_ADD, fd, &event) != 0) {
        error_errno(err, "watching the connection");
        free(watch);
        return NULL;
    }
    bufferevent_incref(socket);
    *watch = (struct departure_watch){.departures = departures,
                                      .socket = socket,
                                      .fd = file_take(&fd),
                                      .timer = evtimer_new(departures->base, on_timer, watch),
                                      .on_departure = on_departure,
                                      .context = context};
    return watch;
}

void departure_watch_destroy(struct departure_watch *watch)
{
    if (!watch)
        return;
    if (watch->sent_bytes > 0) {
        struct evbuffer *output = bufferevent_get_output(watch->socket);
        evbuffer_unfreeze(output, true); /* libevent freezes it again when it next writes. */
        evbuffer_drain(output, watch->sent_bytes);
    }
    bufferevent_decref(watch->socket);
    event_free(watch->timer);
    epoll_ctl(watch->departures->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
    file_close(&watch->fd);
    free(watch);
}
