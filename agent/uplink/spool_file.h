/* One batch as a file; docs/spool.md has the layout. The ledger, which is all of a batch but its
 * body, has a checksum of its own, so that a file with a damaged body can still be counted. */
#pragma once
#include "agent/encode/batch.h"

void spool_file_encode(const struct batch *batch, struct buffer *out);

/* These fail with ERROR_INPUT for a damaged file, and ERROR_USAGE for one of a later release. */

/* A batch without its body, holding the binaries that it announced. */
struct batch *spool_file_read_ledger(int fd, struct binaries *binaries, struct error *err);
/* Replaces the contents of body. */
bool spool_file_read_body(int fd, struct buffer *body, struct error *err);
