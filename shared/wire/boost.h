/* The messages with which a collector asks an agent to sample faster for a while, and the agent
 * answers. schema/wire.md specifies them. Both structs own their strings. */
#pragma once
#include "shared/wire/pack.h"

enum {
    BOOST_MAX_HZ = 100000,
    BOOST_MAX_HOURS = 6,
    BOOST_MAX_RUNNING = 16,          /* The most that one agent or collector runs at a time. */
    BOOST_MAX_SELECTOR_BYTES = 8192, /* For the services and labels together. */
    BOOST_MAX_REASON_BYTES = 512,
};

#define BOOST_MAX_DURATION_MS (BOOST_MAX_HOURS * INT64_C(3600000))

/* A process is selected if it has one of the services, and for each key one of the labels. An empty
 * list sets no condition. */
struct boost {
    uint32_t id, hz;
    int64_t duration_ms; /* The time that is left. 0 cancels the boost. */
    ARRAY(char *) services;
    ARRAY(struct boost_label { char *key, *value; }) labels;
};

enum boost_status {
    BOOST_BOOSTED = 0,
    BOOST_CAPPED = 1,
    BOOST_REFUSED = 2,
    BOOST_UNABLE = 3,
    BOOST_NO_MATCH = 4, /* The agent starts the boost when a selected process appears. */
    BOOST_CANCELLED = 5,
};

struct boost_answer {
    enum boost_status status;
    uint32_t hz; /* The rate that the agent has granted, or 0. */
    char reason[BOOST_MAX_REASON_BYTES];
};

static inline bool boost_is_granted(const struct boost_answer *answer)
{
    return answer->status == BOOST_BOOSTED || answer->status == BOOST_CAPPED;
}

void boost_deinit(struct boost *boost);
/* Fails if the services and labels take more than BOOST_MAX_SELECTOR_BYTES. */
bool boost_check_size(const struct boost *boost, struct error *err);

/* Writes the payload of a boost message, or with an answer that of a boosted message. */
void boost_pack(const struct boost *boost, const struct boost_answer *answer, struct buffer *out);
/* Reads either message into a zeroed boost, which needs boost_deinit even after a failure. The rate
 * and the duration are clamped to their limits. */
bool boost_read(struct boost *boost, struct document *message, struct error *err);
/* Reads the rest of a boosted message. A status from a later release reads as BOOST_UNABLE. */
struct boost_answer boost_read_answer(struct document *message);
