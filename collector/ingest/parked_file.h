/* A batch that waits on disk. It holds stack copies, so it is a private file that is deleted once
 * unwound, and never a row that SQL or a backup could reach. */
#pragma once
#include "shared/wire/framing.h"

struct parked_batch {
    struct buffer body;
    int64_t skew_ms, arrival_time;
};

struct parked_name {
    char text[2 * WIRE_UUID_BYTES + 32];
};

struct parked_name parked_file_name(const struct batch_id *id);
bool parked_file_write(const char *dir, const struct batch_id *id, const struct parked_batch *batch,
                       struct error *err);
/* The caller owns the body. */
bool parked_file_read(const char *dir, const struct batch_id *id, struct parked_batch *batch,
                      struct error *err);
void parked_file_remove(const char *dir, const struct batch_id *id);
