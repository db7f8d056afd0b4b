/* What all requests that these programs make through libcurl have in common. */
#pragma once
#include <stdatomic.h>

#include "collector/lazy_curl.h"

/* With a ca_path, only that CA is trusted. Another thread sets *stop to end a request. Either may
 * be NULL. */
void curl_defaults_apply(CURL *curl, const char *ca_path, const atomic_bool *stop);
