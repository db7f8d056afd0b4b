/* Stops a user's SQL query when the collector asks for that, because the query has made the
 * write-ahead log huge (upkeep/wal_guard.c). Such a query may run for ever, or wait for ever to
 * write to a pager. */
#pragma once
#include <pthread.h>
#include <sqlite3.h>
#include <stdbool.h>

struct query_watch {
    sqlite3 *db;
    int lock_fd;
    pthread_t reader, watcher;
    pthread_mutex_t lock; /* Guards the fields below. */
    pthread_cond_t ended;
    bool has_ended, has_stopped;
};

/* Waits until the calling thread may read. From then on the watch may interrupt its statements, and
 * make its blocked writes fail. */
void query_watch_begin(struct query_watch *watch, sqlite3 *db);
/* Returns whether the watch has tried to stop the query. */
bool query_watch_end(struct query_watch *watch);
