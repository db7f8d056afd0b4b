#include "collector/ingest/ports.h"

#include <errno.h>
#include <event2/listener.h>

#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    /* For the database, uploads, child processes and HTTP's clients. */
    RESERVED_FILES = 512,
    /* For connections that are accepted only to be told that the collector is full. */
    SPARE_CONNECTIONS = 32,
};

static const char raise_limit_advice[] =
    "raise the hard limit (LimitNOFILE in the unit, or ulimit -Hn), or add a collector";

struct port {
    struct evconnlistener *listener;
    const struct guard *guard;
};

struct ports {
    struct event_base *base;
    ports_accept_fn *accept;
    void *context;
    ARRAY(struct port) list;
    bool is_paused;
    struct event *retry; /* Pending for a second after accept has failed. */
    struct log_budget failure_log;
};

size_t ports_max_connections(void)
{
    size_t limit = file_limit();
    return limit - MIN(limit / 4, RESERVED_FILES);
}

bool ports_check_room(size_t agent_count, struct error *err)
{
    size_t connections = ports_max_connections();
    return agent_count < connections - MIN(connections / 8, SPARE_CONNECTIONS) ||
           error_set(err, ERROR_BUSY,
                     "the collector is full: it has %zu agents, and its limit on open files is "
                     "%zu; %s",
                     agent_count, file_limit(), raise_limit_advice);
}

static void update_listeners(struct ports *ports)
{
    ARRAY_EACH (port, ports->list) {
        if (evtimer_pending(ports->retry, NULL) || (ports->is_paused && port->guard))
            evconnlistener_disable(port->listener);
        else
            evconnlistener_enable(port->listener);
    }
}

void ports_set_paused(struct ports *ports, bool is_paused)
{
    if (ports->is_paused == is_paused)
        return;
    ports->is_paused = is_paused;
    update_listeners(ports);
}

static void on_accept(struct evconnlistener *listener, int fd, struct sockaddr *peer, int length,
                      void *context)
{
    (void)length;
    struct ports *ports = context;
    ARRAY_EACH (port, ports->list)
        if (port->listener == listener)
            ports->accept(ports->context, fd, peer, port->guard);
}

/* Pauses accepting for a second, or a shortage of file descriptors would cause a busy loop. */
static void on_accept_error(struct evconnlistener *listener, void *context)
{
    (void)listener;
    struct ports *ports = context;
    int cause = errno;
    if (log_budget_take(&ports->failure_log))
        log_warning("accepting a connection: %s%s%s", strerror(cause), cause == EMFILE ? "; " : "",
                    cause == EMFILE ? raise_limit_advice : "");
    event_add(ports->retry, &(struct timeval){1, 0});
    update_listeners(ports);
}

static void on_retry(int fd, short what, void *ports)
{
    (void)fd, (void)what;
    update_listeners(ports);
}

struct ports *ports_create(struct event_base *base, ports_accept_fn *accept, void *context)
{
    struct ports *ports = NEW(struct ports);
    *ports = (struct ports){.base = base, .accept = accept, .context = context};
    ports->retry = evtimer_new(base, on_retry, ports);
    ports->failure_log.subject = "failures to accept a connection";
    return ports;
}

void ports_destroy(struct ports *ports)
{
    if (!ports)
        return;
    ARRAY_EACH (port, ports->list)
        evconnlistener_free(port->listener);
    ARRAY_FREE(ports->list);
    event_free(ports->retry);
    free(ports);
}

void ports_add(struct ports *ports, int fd, const struct guard *guard)
{
    struct evconnlistener *listener = evconnlistener_new(
        ports->base, on_accept, ports, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);
    evconnlistener_set_error_cb(listener, on_accept_error);
    ARRAY_PUSH(ports->list, (struct port){listener, guard});
}
