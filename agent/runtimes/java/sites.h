/* Names the places in HotSpot's compiled methods and stubs. */
#pragma once
#include "agent/runtimes/runtime.h"

/* This is `name_site` of struct runtime. */
bool java_name_site(struct site_reader *reader, const struct walk_frame *site,
                    struct runtime_function *out);
