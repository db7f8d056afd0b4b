/* libcurl, and the settings that every request shares. Safe from any thread.
 *
 * libcurl is loaded at its first use, because most processes never use it. Linking it and the
 * libraries beneath it cost each process 11 million instructions, 5 ms and 4 MB, and an import
 * starts about seven processes. */
#pragma once
#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <stdatomic.h>

/* Returns a function of libcurl. Ends the program, with a message, if it cannot be loaded. */
void *curl_find_function(const char *name);

#define LAZY_CURL(name) ((__typeof__(&(name)))curl_find_function(#name))
#undef curl_easy_getinfo
#undef curl_easy_setopt
#undef curl_multi_setopt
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
#define curl_multi_add_handle LAZY_CURL(curl_multi_add_handle)
#define curl_multi_cleanup LAZY_CURL(curl_multi_cleanup)
#define curl_multi_info_read LAZY_CURL(curl_multi_info_read)
#define curl_multi_init LAZY_CURL(curl_multi_init)
#define curl_multi_perform LAZY_CURL(curl_multi_perform)
#define curl_multi_poll LAZY_CURL(curl_multi_poll)
#define curl_multi_remove_handle LAZY_CURL(curl_multi_remove_handle)
#define curl_multi_setopt LAZY_CURL(curl_multi_setopt)
#define curl_slist_append LAZY_CURL(curl_slist_append)
#define curl_slist_free_all LAZY_CURL(curl_slist_free_all)
#define curl_url LAZY_CURL(curl_url)
#define curl_url_cleanup LAZY_CURL(curl_url_cleanup)
#define curl_url_get LAZY_CURL(curl_url_get)
#define curl_url_set LAZY_CURL(curl_url_set)

/* Sets the user agent and the TLS options. If ca_path is not NULL, only that CA is trusted. If stop
 * is not NULL, another thread can set it to abort the request. */
void curl_defaults_apply(CURL *curl, const char *ca_path, const atomic_bool *stop);
