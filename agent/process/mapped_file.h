/* Finds the file behind a mapping of a process on this machine, which may have exited. One thread
 * at a time. */
#pragma once
#include "agent/model/system.h"

/* All zeroes is a valid initial state. */
struct file_finder {
    /* Private. These describe a perf event that reports the mappings of one of our own threads. */
    struct perf_event_mmap_page *ring; /* NULL if the event is not open. */
    int fd;
    pid_t tid;
};

void file_finder_deinit(struct file_finder *finder);

/* Converts a device number from stat to the form that mapping records have. */
uint64_t mapped_file_device(dev_t device);

/* Implements stamp_mapped of struct system. */
bool mapped_file_stamp(uint32_t tid, const struct record_mapping *mapping, struct map_key *out);

/* Returns a descriptor for the mapped file, or -1 if no path leads to it, if it has changed since
 * it was mapped, or if check refuses it. */
int file_finder_open(struct file_finder *finder, uint32_t tid, const struct record_mapping *mapping,
                     file_check *check, void *context);
