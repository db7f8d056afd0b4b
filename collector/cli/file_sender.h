/* Sends files to a collector's HTTP interface, over the network or its local socket. One thread. */
#pragma once
#include "shared/memory.h"

struct file_sender;

struct file_sender *file_sender_for_url(const char *url, struct error *err);
/* A collector must be running on the directory. */
struct file_sender *file_sender_for_data_dir(const char *data_dir, struct error *err);
void file_sender_destroy(struct file_sender *sender); /* Accepts NULL. */
DEFINE_OWNED(file_sender)

struct sent_file {
    char state[16]; /* "added", "held" or "surpassed". */
    char id[132];
};

/* Returns once the collector has the file on disk. It sends nothing that the collector holds.
 * ERROR_INPUT means that this file failed; any other kind, that the next one would too. */
bool file_sender_send(struct file_sender *sender, const char *path, struct sent_file *result,
                      struct error *err);
