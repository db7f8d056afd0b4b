/* Reads the line and the inlined calls at a place in a JavaScript function, soon after its sample.
 * These are the runtime's name_site and free_state. */
#pragma once
#include "agent/runtimes/runtime.h"

bool node_name_site(struct site_reader *reader, const struct walk_frame *site,
                    struct runtime_function *out);
void node_free_state(void *state);
