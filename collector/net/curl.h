/* The libcurl settings that every request of these programs shares. Safe from any thread. */
#pragma once
#include <curl/curl.h>
#include <stdatomic.h>

/* Sets the user agent and the TLS options. If ca_path is not NULL, only that CA is trusted. If stop
 * is not NULL, another thread can set it to abort the request. */
void curl_defaults_apply(CURL *curl, const char *ca_path, const atomic_bool *stop);
