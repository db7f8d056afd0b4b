/* The collector sends a boost to every agent of the chosen hosts, also to one that connects while
 * it runs. Only the agents know their processes, so they match services and labels themselves. They
 * also end the boost by their own clocks, and so nothing here needs to be stored.
 *
 * After each hello, an agent repeats its answers to the boosts that it runs. If such a boost has
 * been cancelled meanwhile, the agent is told now. If it is unknown, because the collector has
 * restarted or the agent comes from another one, it is adopted: it can be listed and cancelled. An
 * adopted boost is never sent to other agents, or any agent could boost the fleet. */
#include "collector/ingest/boosts.h"

#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    MAX_ADOPTED = 64,
    MAX_CANCELLED = 256,
    /* A boost is kept this long after its end, for requests that still wait for its answers. */
    KEEP_ENDED_MS = 60000,
};

struct agent_row {
    char *host;
    bool has_answered, is_connected;
    struct boost_answer answer;
};

struct fleet_boost {
    struct boost_request request;
    int64_t end_ms; /* By the monotonic clock. */
    bool is_adopted, is_cancelled;
    bool is_starting; /* Its user still waits for the first answers. */
    struct map rows;  /* By the serial of a connection, a struct agent_row. */
};

struct boosts {
    struct connections *connections;
    ARRAY(struct fleet_boost) list; /* Oldest first. */
};

void boost_request_deinit(struct boost_request *request)
{
    boost_deinit(&request->boost);
    ARRAY_EACH (host, request->hosts)
        free(*host);
    ARRAY_FREE(request->hosts);
}

static void row_destroy(struct agent_row *row)
{
    free(row->host);
    free(row);
}

static void remove_boost(struct boosts *boosts, struct fleet_boost *boost)
{
    boost_request_deinit(&boost->request);
    MAP_EACH (entry, &boost->rows)
        row_destroy(map_pointer(entry->value));
    map_deinit(&boost->rows);
    const struct fleet_boost *end = boosts->list.items + --boosts->list.count;
    memmove(boost, boost + 1, (size_t)(end - boost) * sizeof *boost);
}

struct boosts *boosts_create(struct connections *connections)
{
    struct boosts *boosts = NEW(struct boosts);
    boosts->connections = connections;
    return boosts;
}

void boosts_destroy(struct boosts *boosts)
{
    while (boosts->list.count > 0)
        remove_boost(boosts, boosts->list.items);
    ARRAY_FREE(boosts->list);
    free(boosts);
}

static int64_t left_ms(const struct fleet_boost *boost)
{
    int64_t until_end_ms = boost->end_ms - clock_monotonic_ms();
    return boost->is_cancelled ? 0 : MAX(until_end_ms, 0);
}

static struct fleet_boost *find_boost(const struct boosts *boosts, uint32_t id)
{
    ARRAY_EACH (boost, boosts->list)
        if (boost->request.boost.id == id)
            return boost;
    return NULL;
}

static struct agent_row *require_row(struct fleet_boost *boost, const struct connection *connection)
{
    uint64_t *slot = map_slot(&boost->rows, MAP_KEY(connection->serial, 0));
    if (!*slot) {
        struct agent_row *row = NEW(struct agent_row);
        *row = (struct agent_row){string_copy(connection->host), .is_connected = true};
        *slot = (uintptr_t)row;
    }
    return map_pointer(*slot);
}

/* Sends the boost with the time that it has left, which is none once it is cancelled. */
static void send_boost(const struct fleet_boost *boost, struct connection *connection)
{
    struct boost message = boost->request.boost;
    message.duration_ms = left_ms(boost);
    SCOPED_BUFFER payload = {0};
    boost_pack(&message, NULL, &payload);
    connection_send(connection, WIRE_BOOST, &payload);
}

static bool includes_host(const struct boost_request *request, const char *host)
{
    ARRAY_EACH (wanted, request->hosts)
        if (strcmp(*wanted, host) == 0)
            return true;
    return request->hosts.count == 0;
}

static void offer(void *context, struct connection *connection)
{
    struct fleet_boost *boost = context;
    if (!includes_host(&boost->request, connection->host))
        return;
    struct agent_row *row = require_row(boost, connection);
    if (connection->knows_boosts) {
        send_boost(boost, connection);
        return;
    }
    row->has_answered = true;
    row->answer = (struct boost_answer){BOOST_UNABLE, .reason = "its agent is too old; upgrade it"};
}

bool boosts_start(struct boosts *boosts, struct boost_request *request, uint32_t *id,
                  struct error *err)
{
    size_t running = 0;
    ARRAY_EACH (boost, boosts->list)
        running += !boost->is_adopted && left_ms(boost) > 0;
    if (running == BOOST_MAX_RUNNING)
        return error_set(err, ERROR_INPUT, "%zu boosts are running, which is the most; cancel one",
                         running);
    /* Ids are random, because agents keep their boosts across collectors and restarts. */
    do
        memcpy(id, wire_uuid_random().bytes, sizeof *id);
    while (*id == 0 || find_boost(boosts, *id));
    request->boost.id = *id;
    int64_t duration_ms = request->boost.duration_ms;
    log_info("boost %08x: asking for %u Hz for %g s", *id, request->boost.hz,
             (double)duration_ms / 1000);
    ARRAY_PUSH(boosts->list, (struct fleet_boost){*request, clock_monotonic_ms() + duration_ms,
                                                  .is_starting = true});
    *request = (struct boost_request){0};
    connections_visit_agents(boosts->connections, offer, find_boost(boosts, *id));
    return true;
}

static void forget_surplus_cancelled(struct boosts *boosts)
{
    size_t count = 0;
    for (size_t i = boosts->list.count; i-- > 0;)
        if (boosts->list.items[i].is_cancelled && ++count > MAX_CANCELLED)
            remove_boost(boosts, &boosts->list.items[i]);
}

bool boosts_cancel(struct boosts *boosts, uint32_t id)
{
    forget_surplus_cancelled(boosts);
    struct fleet_boost *boost = find_boost(boosts, id);
    if (!boost || left_ms(boost) == 0)
        return false;
    log_info("boost %08x is cancelled", id);
    boost->is_cancelled = true;
    MAP_EACH (entry, &boost->rows) {
        struct agent_row *row = map_pointer(entry->value);
        struct connection *connection = connections_find(boosts->connections, entry->key.high);
        if (!connection || !connection->knows_boosts)
            continue;
        /* An agent that has not granted the boost may still do so later, so it is told as well. */
        send_boost(boost, connection);
        if (boost_is_granted(&row->answer))
            row->has_answered = false;
    }
    return true;
}

bool boosts_await_answer(const struct boosts *boosts, uint32_t id)
{
    const struct fleet_boost *boost = find_boost(boosts, id);
    if (!boost)
        return false;
    MAP_EACH (entry, &boost->rows) {
        const struct agent_row *row = map_pointer(entry->value);
        if (!row->has_answered && row->is_connected)
            return true;
    }
    return false;
}

static bool is_listed(const struct agent_row *row)
{
    return !row->has_answered || row->answer.status != BOOST_NO_MATCH;
}

bool boosts_check_granted(struct boosts *boosts, uint32_t id, struct error *err)
{
    struct fleet_boost *boost = find_boost(boosts, id);
    if (!boost || boost->is_cancelled)
        return error_set(err, ERROR_INPUT, "the boost was cancelled as it started");
    boost->is_starting = false;
    size_t listed = 0;
    MAP_EACH (entry, &boost->rows) {
        const struct agent_row *row = map_pointer(entry->value);
        if (row->has_answered && boost_is_granted(&row->answer))
            return true;
        listed += is_listed(row);
    }
    if (listed > 0)
        return error_set(err, ERROR_INPUT, "no agent has granted the boost");
    if (boost->rows.count > 0)
        return error_set(err, ERROR_INPUT,
                         "no agent matches: none of the %zu that were asked samples a running "
                         "process with those services and labels",
                         boost->rows.count);
    const char *host = boost->request.hosts.count == 1 ? boost->request.hosts.items[0] : NULL;
    if (host)
        return error_set(err, ERROR_INPUT,
                         "no agent matches: the host '%s' is not connected to this collector",
                         host);
    return error_set(err, ERROR_INPUT, "no agent matches: %s is connected to this collector",
                     boost->request.hosts.count ? "none of those hosts" : "none");
}

static json_t *describe_row(const struct agent_row *row)
{
    static const char *const names[] = {
        [BOOST_BOOSTED] = "boosted", [BOOST_CAPPED] = "capped",     [BOOST_REFUSED] = "refused",
        [BOOST_UNABLE] = "unable",   [BOOST_NO_MATCH] = "no match", [BOOST_CANCELLED] = "cancelled",
    };
    const struct boost_answer *answer = &row->answer;
    const char *text = row->is_connected ? "" : "it is not connected";
    if (row->has_answered)
        text = answer->reason;
    AUTO_FREE char *reason = *text ? text_copy_utf8(text, strlen(text)) : NULL;
    bool has_rate = row->has_answered && boost_is_granted(answer);
    return json_pack("{ss ss so ss?}", "host", row->host, "answer",
                     row->has_answered ? names[answer->status] : "no answer", "hz",
                     has_rate ? json_integer(answer->hz) : json_null(), "reason", reason);
}

static int compare_hosts(const void *left, const void *right)
{
    return strcmp(((const struct agent_row *)left)->host, ((const struct agent_row *)right)->host);
}

/* Lists the agents that have a selected process, and every host that the user has named. */
static json_t *describe_agents(const struct fleet_boost *boost, bool only_connected)
{
    AUTO_FREE ARRAY(struct agent_row) rows = {0};
    SCOPED(map) hosts = {0};
    bool lists_all = boost->request.hosts.count > 0;
    MAP_EACH (entry, &boost->rows) {
        const struct agent_row *row = map_pointer(entry->value);
        if (only_connected && !row->is_connected)
            continue;
        map_put(&hosts, map_key_of_string(row->host), true);
        if (lists_all || is_listed(row))
            ARRAY_PUSH(rows, *row);
    }
    ARRAY_EACH (host, boost->request.hosts) {
        if (!map_get(&hosts, map_key_of_string(*host)))
            ARRAY_PUSH(rows, (struct agent_row){*host});
        map_put(&hosts, map_key_of_string(*host), true);
    }
    ARRAY_SORT(rows, compare_hosts);
    json_t *agents = json_array();
    ARRAY_EACH (row, rows)
        json_array_append_new(agents, describe_row(row));
    return agents;
}

static json_t *describe(const struct fleet_boost *boost, bool only_connected)
{
    const struct boost *asked = &boost->request.boost;
    json_t *hosts = json_array(), *services = json_array(), *labels = json_array();
    ARRAY_EACH (host, boost->request.hosts)
        json_array_append_new(hosts, json_string(*host));
    /* An adopted boost reaches only the agents that run it, and no hosts would mean all. */
    json_t *agents = describe_agents(boost, only_connected);
    for (size_t i = 0; boost->is_adopted && i < json_array_size(agents); i++)
        json_array_append(hosts, json_object_get(json_array_get(agents, i), "host"));
    ARRAY_EACH (service, asked->services)
        json_array_append_new(services, json_string(*service));
    ARRAY_EACH (label, asked->labels)
        json_array_append_new(labels, json_sprintf("%s=%s", label->key, label->value));
    return json_pack("{so sI sI so so so so}", "id", json_sprintf("%08x", asked->id), "hz",
                     (json_int_t)asked->hz, "seconds_left",
                     (json_int_t)(left_ms(boost) + 999) / 1000, "hosts", hosts, "services",
                     services, "labels", labels, "agents", agents);
}

json_t *boosts_describe(const struct boosts *boosts, uint32_t id)
{
    const struct fleet_boost *boost = find_boost(boosts, id);
    return boost ? describe(boost, false) : NULL;
}

json_t *boosts_list(const struct boosts *boosts)
{
    json_t *list = json_array();
    ARRAY_EACH (boost, boosts->list)
        if (left_ms(boost) > 0)
            json_array_append_new(list, describe(boost, true));
    return list;
}

void boosts_handle_hello(struct boosts *boosts, struct connection *connection)
{
    ARRAY_EACH (boost, boosts->list)
        if (!boost->is_adopted && left_ms(boost) > 0)
            offer(boost, connection);
}

/* Takes the contents of `reported`. Returns NULL if there is no room for it. */
static struct fleet_boost *adopt(struct boosts *boosts, struct boost *reported)
{
    size_t count = 0;
    ARRAY_EACH (boost, boosts->list)
        count += boost->is_adopted;
    if (count == MAX_ADOPTED)
        return NULL;
    int64_t end_ms = clock_monotonic_ms() + reported->duration_ms;
    ARRAY_PUSH(boosts->list, (struct fleet_boost){{*reported}, end_ms, .is_adopted = true});
    *reported = (struct boost){0};
    return &boosts->list.items[boosts->list.count - 1];
}

bool boosts_handle_answer(struct boosts *boosts, struct connection *connection,
                          struct document *message, struct error *err)
{
    SCOPED(boost) reported = {0};
    struct boost_answer answer = boost_read_answer(message);
    if (!boost_read(&reported, message, err))
        return false;
    bool has_ended = answer.status == BOOST_CANCELLED || reported.duration_ms == 0;
    struct fleet_boost *boost = find_boost(boosts, reported.id);
    if (!boost && !has_ended)
        boost = adopt(boosts, &reported);
    if (!boost || !includes_host(&boost->request, connection->host))
        return true;
    if (boost->is_cancelled && !has_ended) {
        send_boost(boost, connection);
        return true;
    }
    struct agent_row *row = require_row(boost, connection);
    /* An agent that had not granted the boost keeps the answer that says why. */
    if (!has_ended || !row->has_answered)
        row->answer = answer;
    row->has_answered = true;
    return true;
}

void boosts_handle_close(struct boosts *boosts, const struct connection *connection)
{
    struct map_key key = MAP_KEY(connection->serial, 0);
    ARRAY_EACH (boost, boosts->list) {
        struct agent_row *row = map_get_pointer(&boost->rows, key);
        if (!row)
            continue;
        row->is_connected = false;
        /* The row stays if a user is waiting for the answer that will now not come. */
        if (row->has_answered || !(boost->is_starting || boost->is_cancelled)) {
            row_destroy(row);
            map_remove(&boost->rows, key);
        }
    }
}

void boosts_expire(struct boosts *boosts)
{
    int64_t now_ms = clock_monotonic_ms();
    for (size_t i = boosts->list.count; i-- > 0;)
        if (now_ms - boosts->list.items[i].end_ms > KEEP_ENDED_MS)
            remove_boost(boosts, &boosts->list.items[i]);
}
