/* Uploads files to a collector, in pieces. collector/http/file_uploads.c is the other side. */
#pragma once
#include "collector/cli/http_client.h"

struct sent_file {
    char state[16]; /* "added", "held" or "surpassed". */
    char id[132];
};

/* Uploads a file unless the collector already has it, and returns once it is on the collector's
 * disk. ERROR_INPUT means that only this file is at fault. After any other kind of error, the next
 * file would fail too. */
bool file_sender_send(struct http_client *client, const char *path, struct sent_file *result,
                      struct error *err);
