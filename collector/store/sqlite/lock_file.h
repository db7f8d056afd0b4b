/* The data directory's lock file, through which the collector talks to readers in other processes.
 * The database cannot serve for that, because it may be full or damaged, and a reader sees only its
 * own snapshot. Everything here works for a reader without write access.
 *
 * The collector holds a flock on the whole file, which keeps a second collector out. Single bytes
 * are locked with fcntl as signals, which the kernel withdraws when their sender dies.
 *
 * Each kind of warning has a signal, because that works on a disk that takes no writes. The file's
 * contents only add the warnings' texts. Each has a place of a fixed size, so that rewriting it
 * needs no room on the disk. */
#pragma once
#include "collector/profile/warning.h"
#include "collector/store/sqlite/db.h"
#include "shared/base/files.h"

enum {
    MAX_READER_WAIT_MS = 60000, /* The longest that the collector makes new readers wait. */
};

/* The value is the offset of the byte. upkeep/wal_guard.c explains what the signals are for. */
enum lock_signal {
    SIGNAL_READING = 1,        /* From a reader: it may be holding a snapshot. */
    SIGNAL_WAIT,               /* From the collector: do not start to read. */
    SIGNAL_STOP,               /* From the collector: end any query that may never end by itself. */
    SIGNAL_FIRST_WARNING = 16, /* From the collector: add an enum warning_kind to this. */
};

/* Creates the directory if need be and locks it. Returns the lock file's descriptor, or -1. The
 * error is ERROR_BUSY if a collector has the lock. */
int lock_file_take(const char *data_dir, struct error *err);
/* This holds a shared lock for an instant. A collector that starts then retries. */
bool lock_file_is_taken(const char *data_dir);

void lock_file_signal(int fd, enum lock_signal signal, bool is_on);
/* Returns whether the signal is on through any descriptor other than fd, which may be -1. */
bool lock_file_has_signal(int fd, enum lock_signal signal);

void lock_file_write_warning(int fd, enum warning_kind kind, const char *text);
/* Adds the warnings that are signalled to the list. */
void lock_file_read_warnings(int fd, struct warning_list *list);

/* Call this before a read that may take long. It waits while the collector asks for that, and
 * returns a descriptor to close after the read. That is -1 if the directory has no lock file. */
int lock_file_begin_read(sqlite3 *reader);
/* Does that for a read that lasts until the end of the enclosing scope. */
#define ANNOUNCE_READ(reader) \
    __attribute__((unused)) AUTO_CLOSE reading_ = lock_file_begin_read(reader)
