/* Carries boosts from the uplink's thread to the sampler's, and the answers back. Any thread may
 * call these functions. */
#pragma once
#include "shared/wire/boost.h"

struct boost_queue;

/* on_answer is called whenever an answer has been added. Returns NULL if there is no descriptor. */
struct boost_queue *boost_queue_create(void (*on_answer)(void *context), void *context,
                                       struct error *err);
void boost_queue_destroy(struct boost_queue *queue); /* Accepts NULL. */

/* Takes the boost's contents and returns true, unless the queue is full or closed. */
bool boost_queue_add(struct boost_queue *queue, struct boost *boost);
/* Moves the oldest boost into a zeroed one. Returns false if there is none. */
bool boost_queue_take(struct boost_queue *queue, struct boost *boost);
/* Returns a descriptor that is readable while there is something for boost_queue_take or
 * boost_queue_take_reconnection. Call the first until it returns false, and then the second. */
int boost_queue_fd(const struct boost_queue *queue);
/* Says that nobody will take boosts any more. */
void boost_queue_close(struct boost_queue *queue);

void boost_queue_add_answer(struct boost_queue *queue, const struct boost *boost,
                            const struct boost_answer *answer);
/* Moves the payload of the oldest answer into an empty buffer. Returns false if there is none. */
bool boost_queue_take_answer(struct boost_queue *queue, struct buffer *payload);

/* Discards the unsent answers, and asks the sampler to answer all its boosts again. */
void boost_queue_note_reconnection(struct boost_queue *queue);
bool boost_queue_take_reconnection(struct boost_queue *queue);

/* A backlog means that the spool is so full that more samples would soon displace older ones. */
void boost_queue_set_backlog(struct boost_queue *queue, bool has_backlog);
bool boost_queue_has_backlog(struct boost_queue *queue);
