/* Notices when the client of a request that is still being served has left. One thread only. */
#pragma once
#include <event2/event.h>
#include <event2/http.h>

#include "shared/base/error.h"

struct departures;
struct departure_watch;

struct departures *departures_create(struct event_base *base);
void departures_destroy(struct departures *departures);

/* Has the event loop call on_departure once the client has left. The callback must end the watch.
 */
struct departure_watch *departure_watch_create(struct departures *departures,
                                               struct evhttp_request *request,
                                               void (*on_departure)(void *context), void *context,
                                               struct error *err);
/* Call this right after responding to the request, before the event loop runs again. The watch may
 * have sent the response's first bytes already, and this keeps them from being sent twice. Accepts
 * NULL. */
void departure_watch_destroy(struct departure_watch *watch);
