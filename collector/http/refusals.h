/* Counts the HTTP clients that are turned away, and logs only a few a minute, since anybody who can
 * reach the port can cause them. The budget is the process's, like its log. For the event loop's
 * thread. */
#pragma once
#include <stdint.h>

/* Logs "ACTION from PEER: REASON". */
void refusals_note(int fd, const char *action, const char *reason);
uint64_t refusals_total(void);
