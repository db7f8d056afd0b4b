/* Receives operators' files. libevent holds a request's whole body in memory, so a file comes in
 * pieces; docs/debuginfo.md describes the requests. For the event loop's thread. */
#pragma once
#include "collector/http/exchange.h"

#define FILE_UPLOADS_PATH "/api/v1/debuginfo/"
#define FILE_UPLOADS_PIECE_BYTES MIB

struct file_uploads *file_uploads_create(const struct http_settings *settings);
/* Runs the event loop until the files that have come in whole are stored. */
void file_uploads_destroy(struct file_uploads *all);

void file_uploads_describe(struct exchange *exchange);
void file_uploads_receive(struct exchange *exchange);

/* Whether a file is being stored, or a piece came a moment ago. */
bool file_uploads_are_active(const struct file_uploads *all);
