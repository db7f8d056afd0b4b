/* Computes the id of a large ELF file on a thread of its own, since the sampler's cannot pause for
 * that long. One thread at a time uses a job. */
#pragma once
#include "shared/wire/binary_id.h"

struct file_hash;

struct file_hash *file_hash_start(int fd); /* Duplicates fd. */
bool file_hash_is_done(const struct file_hash *job);
/* Waits, and frees the job. The id is empty if the file could not be read. */
struct binary_id file_hash_finish(struct file_hash *job);
