#include "agent/process/file_hash.h"

#include <fcntl.h>
#include <stdatomic.h>

#include "shared/base/files.h"
#include "shared/base/thread.h"

struct file_hash {
    pthread_t thread;
    int fd;
    struct binary_id id;
    atomic_bool is_done;
};

static void *run_job(void *context)
{
    struct file_hash *job = context;
    binary_id_of_elf(&job->id, job->fd);
    file_close(&job->fd);
    job->is_done = true;
    return NULL;
}

struct file_hash *file_hash_start(int fd)
{
    struct file_hash *job = NEW(struct file_hash);
    job->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    job->thread = thread_start("hash", run_job, job);
    return job;
}

bool file_hash_is_done(const struct file_hash *job)
{
    return job->is_done;
}

struct binary_id file_hash_finish(struct file_hash *job)
{
    pthread_join(job->thread, NULL);
    struct binary_id id = job->id;
    free(job);
    return id;
}
