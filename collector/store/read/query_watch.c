#include "collector/store/read/query_watch.h"

#include <signal.h>

#include "collector/store/sqlite/lock_file.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/thread.h"

enum {
    POLL_MS = 100
};

static void on_signal(int number)
{
    (void)number;
}

static void *run_watcher(void *argument)
{
    struct query_watch *watch = argument;
    HOLD_LOCK(&watch->lock);
    while (!watch->has_ended) {
        if (thread_wait_until(&watch->ended, &watch->lock, clock_monotonic_ms() + POLL_MS) ||
            !lock_file_has_signal(watch->lock_fd, SIGNAL_STOP))
            continue;
        watch->has_stopped = true;
        sqlite3_interrupt(watch->db);
        /* A handler without SA_RESTART makes a blocked write return. */
        sigaction(SIGURG, &(struct sigaction){.sa_handler = on_signal}, NULL);
        pthread_kill(watch->reader, SIGURG);
    }
    return NULL;
}

void query_watch_begin(struct query_watch *watch, sqlite3 *db)
{
    *watch =
        (struct query_watch){db, lock_file_begin_read(db), pthread_self(),
                             .lock = PTHREAD_MUTEX_INITIALIZER, .ended = PTHREAD_COND_INITIALIZER};
    watch->watcher = thread_start("watch", run_watcher, watch);
}

bool query_watch_end(struct query_watch *watch)
{
    pthread_mutex_lock(&watch->lock);
    watch->has_ended = true;
    pthread_cond_signal(&watch->ended);
    pthread_mutex_unlock(&watch->lock);
    pthread_join(watch->watcher, NULL);
    file_close(&watch->lock_fd);
    return watch->has_stopped;
}
