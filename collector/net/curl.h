/* libcurl, loaded at its first use. With the libraries beneath it, it takes longer to load than all
 * else, and most processes that these programs start never use it. Safe from any thread. */
#pragma once
#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <stdatomic.h>

/* Ends the program, with a message, if the library or the function is missing. */
void *lazy_curl_find(const char *name);

#define LAZY_CURL(name) ((__typeof__(&(name)))lazy_curl_find(#name))
#undef curl_easy_getinfo
#undef curl_easy_setopt
#define curl_easy_cleanup LAZY_CURL(curl_easy_cleanup)
#define curl_easy_escape LAZY_CURL(curl_easy_escape)
#define curl_easy_getinfo LAZY_CURL(curl_easy_getinfo)
#define curl_easy_header LAZY_CURL(curl_easy_header)
#define curl_easy_init LAZY_CURL(curl_easy_init)
#define curl_easy_perform LAZY_CURL(curl_easy_perform)
#define curl_easy_recv LAZY_CURL(curl_easy_recv)
#define curl_easy_reset LAZY_CURL(curl_easy_reset)
#define curl_easy_send LAZY_CURL(curl_easy_send)
#define curl_easy_setopt LAZY_CURL(curl_easy_setopt)
#define curl_easy_strerror LAZY_CURL(curl_easy_strerror)
#define curl_free LAZY_CURL(curl_free)
#define curl_mime_addpart LAZY_CURL(curl_mime_addpart)
#define curl_mime_data LAZY_CURL(curl_mime_data)
#define curl_mime_filename LAZY_CURL(curl_mime_filename)
#define curl_mime_free LAZY_CURL(curl_mime_free)
#define curl_mime_init LAZY_CURL(curl_mime_init)
#define curl_mime_name LAZY_CURL(curl_mime_name)
#define curl_slist_append LAZY_CURL(curl_slist_append)
#define curl_slist_free_all LAZY_CURL(curl_slist_free_all)

/* What all requests that these programs make through libcurl have in common. */

/* With a ca_path, only that CA is trusted. Another thread sets *stop to end a request. Either may
 * be NULL. */
void curl_defaults_apply(CURL *curl, const char *ca_path, const atomic_bool *stop);
