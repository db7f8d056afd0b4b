/* Decides which waiting query runs next. It knows nothing of HTTP or of processes.
 *
 * There are QUERY_SLOTS slots, each with an equal share of the memory for queries. A query that has
 * started is never paused, and a user's SQL may run until its time is up, so fairness comes from
 * what may start: SQL never takes the last slot, and one client's SQL never takes all the others.
 * Among the queries that may start, the client that holds the fewest slots goes first. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

enum {
    QUERY_SLOTS = 4,
    QUERY_SQL_SLOTS = QUERY_SLOTS - 1,
    QUERY_SQL_SLOTS_PER_CLIENT = QUERY_SQL_SLOTS - 1,
    QUERY_MAX_WAITING = 96, /* This leaves room among the connections that a port admits. */
};

enum query_stage {
    QUERY_WAITING,
    QUERY_RUNNING,
    QUERY_SENDING, /* Its result is on its way to the client, which takes one slot. */
};

/* A query's place in the queue. Its owner embeds it, and keeps `stage` up to date. */
struct query_ticket {
    uint64_t client; /* Queries with the same number come from the same client. */
    bool is_sql;
    bool is_large; /* One slot's memory was too little, so it takes all slots that its kind may. */
    enum query_stage stage;
};

/* A zeroed struct is an empty queue. It borrows its tickets. */
struct query_queue {
    ARRAY(struct query_ticket *) tickets; /* The oldest is first. */
};

void query_queue_add(struct query_queue *queue, struct query_ticket *ticket);
void query_queue_remove(struct query_queue *queue, const struct query_ticket *ticket);

/* Returns the waiting ticket that should start now, or NULL. */
struct query_ticket *query_queue_next(const struct query_queue *queue);
/* Returns NULL unless too many are waiting. Then it returns the ticket to refuse, which is the
 * newest of the client that has the most waiting. A client's SQL and reports count separately. */
struct query_ticket *query_queue_excess(const struct query_queue *queue);

/* Returns how many slots the query takes while it runs. */
unsigned query_ticket_slots(const struct query_ticket *ticket);
