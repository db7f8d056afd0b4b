/* Uploads the source files that a binary's debuginfo names, for `farstack debuginfo add --sources`.
 * This is the only code that opens such a path, and it does so as the user who asked for it. */
#pragma once
#include "collector/cli/http_client.h"

/* `id` is the build-id, in hex, under which the collector has the ELF file at `path`. If
 * `only_in_dirs` is set, files are read only under the source directories (source_search.h). Sets
 * *count to how many files were sent. Unless that is 0, the client has the collector's response.
 * The errors are those of http_client_upload. */
bool source_upload_run(struct http_client *client, const char *path, const char *id,
                       bool only_in_dirs, size_t *count, struct error *err);
