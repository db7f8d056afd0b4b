/* Holds back SIGINT, SIGTERM and SIGHUP while a query runs in ClickHouse.
 *
 * ClickHouse goes on with a query whose client has died, so a process must stop the query before it
 * ends. Signal handlers belong to the whole process, so only one thread may use this. */
#pragma once
#include <stdatomic.h>

/* Returns a flag that is set when a signal arrives. From then on the process has a few seconds to
 * call interrupt_release, and is otherwise killed. */
const atomic_bool *interrupt_hold(void);
/* Restores the signals' actions, and raises the signal that arrived, if there is one. */
void interrupt_release(void);
