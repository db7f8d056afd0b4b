#include "collector/net/curl.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "shared/base/log.h"

static void *library;

static void *require(void *found)
{
    if (found)
        return found;
    log_error("%s; install libcurl 7.87 or later (Debian's libcurl4)", dlerror());
    _exit(1);
}

static void load(void)
{
    library = require(dlopen("libcurl.so.4", RTLD_LAZY));
    __typeof__(&curl_global_init) initialize = require(dlsym(library, "curl_global_init"));
    initialize(CURL_GLOBAL_DEFAULT);
}

void *curl_find_function(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return require(dlsym(library, name));
}

static int check_stop(void *stop, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    return *(const atomic_bool *)stop;
}

void curl_defaults_apply(CURL *curl, const char *ca_path, const atomic_bool *stop)
{
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "farstack/" FARSTACK_VERSION);
    curl_easy_setopt(curl, CURLOPT_SSLVERSION, (long)CURL_SSLVERSION_TLSv1_2);
    if (ca_path) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, ca_path);
        curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
    }
    if (stop) {
        curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
        curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_stop);
        curl_easy_setopt(curl, CURLOPT_XFERINFODATA, stop);
    }
}
