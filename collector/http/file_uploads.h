/* Receives the files that `farstack debuginfo add` sends. libevent keeps a whole request body in
 * memory, so a file arrives in pieces, one in each request. docs/debuginfo.md describes the
 * protocol. Use these functions only on the event loop's thread. */
#pragma once
#include "collector/http/exchange.h"

#define FILE_UPLOADS_PATH "/api/v1/debuginfo/"
#define FILE_UPLOADS_PIECE_BYTES MIB

struct file_uploads *file_uploads_create(const struct http_settings *settings);
/* Runs the event loop until the complete uploads are stored, and drops the incomplete ones. */
void file_uploads_destroy(struct file_uploads *all);

/* Handles GET, which says whether the file is stored, or at which offset to continue. */
void file_uploads_describe(struct exchange *exchange);
/* Handles PUT, which carries one piece. The last piece is answered once the file is stored. */
void file_uploads_receive(struct exchange *exchange);

/* Returns whether a complete file is being checked, or a piece arrived within the last second. */
bool file_uploads_are_active(const struct file_uploads *all);
