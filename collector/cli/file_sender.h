/* Sends files to a collector, in pieces. */
#pragma once
#include "collector/cli/http_client.h"

struct sent_file {
    char state[16]; /* "added", "held" or "surpassed". */
    char id[132];
};

/* Returns once the collector has the file on disk. It sends nothing that the collector holds.
 * ERROR_INPUT means that this file failed; any other kind, that the next one would too. */
bool file_sender_send(struct http_client *client, const char *path, struct sent_file *result,
                      struct error *err);
