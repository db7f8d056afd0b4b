#include "collector/lazy_curl.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "shared/log.h"

#define LIBRARY_NAME "libcurl.so.4"

static void *library;

static void *require(void *found)
{
    if (found)
        return found;
    log_error("%s; install libcurl", dlerror());
    _exit(1);
}

static void load(void)
{
    library = require(dlopen(LIBRARY_NAME, RTLD_LAZY));
    ((__typeof__(&curl_global_init))require(dlsym(library, "curl_global_init")))(
        CURL_GLOBAL_DEFAULT);
}

void *lazy_curl_find(const char *name)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return require(dlsym(library, name));
}
