/* The routes that answer questions, a few at a time and each in a process of its own. For the event
 * loop's thread. */
#pragma once
#include "collector/http/exchange.h"

#define ANSWERS_PATH "/api/v1/"
#define ANSWERS_SUMMARY_HEADER "Farstack-Summary"

enum {
    ANSWERS_MAX_MIB = 256
};

struct answers *answers_create(void);
void answers_destroy(struct answers *all); /* After the connections are closed. */

void answers_serve(struct exchange *exchange);
