#include "collector/http/query_queue.h"

/* What the queue holds, as one waiting ticket sees it. */
struct load {
    unsigned slots, sql_slots;
    unsigned own_slots, own_sql_slots; /* Those of the ticket's client. */
    bool has_running_report, has_large_waiting;
};

void query_queue_add(struct query_queue *queue, struct query_ticket *ticket)
{
    ARRAY_PUSH(queue->tickets, ticket);
}

void query_queue_remove(struct query_queue *queue, const struct query_ticket *ticket)
{
    size_t kept = 0;
    ARRAY_EACH (each, queue->tickets)
        if (*each != ticket)
            queue->tickets.items[kept++] = *each;
    queue->tickets.count = kept;
}

unsigned query_ticket_slots(const struct query_ticket *ticket)
{
    if (!ticket->is_large)
        return 1;
    return ticket->is_sql ? QUERY_SQL_SLOTS : QUERY_SLOTS;
}

static struct load measure_load(const struct query_queue *queue, uint64_t client)
{
    struct load load = {0};
    ARRAY_EACH (each, queue->tickets) {
        const struct query_ticket *ticket = *each;
        if (ticket->stage == QUERY_WAITING) {
            load.has_large_waiting |= ticket->is_large;
            continue;
        }
        unsigned slots = ticket->stage == QUERY_RUNNING ? query_ticket_slots(ticket) : 1;
        unsigned sql_slots = ticket->is_sql ? slots : 0;
        load.slots += slots;
        load.sql_slots += sql_slots;
        load.has_running_report |= !ticket->is_sql && ticket->stage == QUERY_RUNNING;
        if (ticket->client == client) {
            load.own_slots += slots;
            load.own_sql_slots += sql_slots;
        }
    }
    return load;
}

static bool may_start(const struct query_ticket *ticket, const struct load *load)
{
    unsigned slots = query_ticket_slots(ticket);
    if (load->slots + slots > QUERY_SLOTS)
        return false;
    if (ticket->is_sql && (load->sql_slots + slots > QUERY_SQL_SLOTS ||
                           load->own_sql_slots >= QUERY_SQL_SLOTS_PER_CLIENT))
        return false;
    /* The slots must empty for a large query. Reports still pass it one at a time, because it may
     * be waiting for slow SQL. */
    return ticket->is_large || !load->has_large_waiting ||
           (!ticket->is_sql && !load->has_running_report);
}

struct query_ticket *query_queue_next(const struct query_queue *queue)
{
    struct query_ticket *next = NULL;
    unsigned fewest_slots = 0;
    ARRAY_EACH (each, queue->tickets) {
        struct query_ticket *ticket = *each;
        struct load load = measure_load(queue, ticket->client);
        if (ticket->stage != QUERY_WAITING || !may_start(ticket, &load))
            continue;
        if (ticket->is_large)
            return ticket;
        if (!next || load.own_slots < fewest_slots) {
            next = ticket;
            fewest_slots = load.own_slots;
        }
    }
    return next;
}

static size_t count_waiting_like(const struct query_queue *queue, const struct query_ticket *ticket)
{
    size_t count = 0;
    ARRAY_EACH (other, queue->tickets)
        count += (*other)->stage == QUERY_WAITING && (*other)->client == ticket->client &&
                 (*other)->is_sql == ticket->is_sql;
    return count;
}

struct query_ticket *query_queue_excess(const struct query_queue *queue)
{
    struct query_ticket *excess = NULL;
    size_t waiting = 0, most = 0;
    ARRAY_EACH (ticket, queue->tickets) {
        if ((*ticket)->stage != QUERY_WAITING)
            continue;
        waiting++;
        size_t count = count_waiting_like(queue, *ticket);
        if (count >= most) {
            most = count;
            excess = *ticket;
        }
    }
    return waiting > QUERY_MAX_WAITING ? excess : NULL;
}
