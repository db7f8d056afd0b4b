/* The collector's database, as the running collector uses it.
 *
 * The headers in this folder are the store's whole interface. Only its subfolders know that the
 * database is SQLite, or which tables it has.
 *   store.h       writes, and reads the state that the collector's stages resume from
 *   forwarding.h  reads what has not been forwarded to ClickHouse
 *   block.h       has the blocks of samples that forwarding.h returns
 *   source.h      reads profiles and tables for reports
 *   warnings.h    keeps the collector's health
 *   directory.h   inspects and copies a data directory from any process
 *
 * All writes are jobs. One writer thread applies them in order, many to a transaction. Every
 * function here may be called from any thread. */
#pragma once
#include "collector/model/binary.h"
#include "collector/model/sample.h"
#include "collector/store/warnings.h"

enum {
    FRAMES_PER_LOCATION = 256, /* The most frames that are stored for one location. */
    STORE_MAX_ROLLUPS = 8,
    FILE_BLOCK_BYTES = 4096, /* A file's size is rounded up to this when it counts for a limit. */
    /* A binary is kept this long after an agent named it, as its samples may be on their way. */
    BINARY_IN_FLIGHT_MS = 10000,
    STORE_MAX_THINNINGS = 8,
};

struct store;

struct store_settings {
    const char *data_dir; /* Created if it does not exist. */
    int64_t resolution_s; /* The width of a new time bucket. */
    /* Called on the writer thread after each commit that left code locations without names. */
    void (*on_unnamed)(void *context);
    /* If it is set, the store gives up when a job fails, and calls this on the writer thread. It
     * first waits a while if the cause is another program's lock. */
    void (*on_failure)(void *context);
    void *context;
    int64_t clock_wait_ms; /* The longest that a jump of the clock is distrusted. */
    bool tracks_naming;    /* Maintains store_progress.is_naming, with a scan at every commit. */
};

/* Locks the data directory, migrates the database and starts the writer thread. Fails with
 * ERROR_BUSY if another collector is using the directory. */
struct store *store_create(const struct store_settings *settings, struct error *err);
void store_destroy(struct store *store); /* Finishes the queued jobs first. Accepts NULL. */
/* Returns the random id that the database got when it was created. */
struct wire_uuid store_uuid(const struct store *store);

/* Returns the time by which data may be deleted, in Unix seconds. It is the system's time, except
 * that it does not follow a jump ahead until that has lasted. */
int64_t store_now(struct store *store);
/* Returns the arrival time for a batch that has just arrived. If the agent's skew only mirrors a
 * jump of the collector's clock, it sets that to 0, so that the samples keep the agent's times. */
int64_t store_date_batch(struct store *store, int64_t *skew_ms);

/* How long, how finely and within what size samples are kept. A zeroed struct keeps them all. */
struct store_policy {
    /* A rollup merges time buckets older than age_s into buckets of width_s. Each entry of the
     * array has a larger width and age than the one before it. */
    struct store_rollup {
        int64_t width_s, age_s;
    } rollups[STORE_MAX_ROLLUPS];
    size_t rollup_count;
    /* A thinning keeps about one in `factor` of the original rows that are older than age_s. Each
     * entry of the array has a larger factor and age than the one before it. */
    struct store_thinning {
        int64_t factor, age_s;
    } thinnings[STORE_MAX_THINNINGS];
    size_t thinning_count;
    int64_t retention_s;
    uint64_t max_bytes;
};

/* debuginfo/ and parked/ have fixed shares of --max-size, which the database never uses. The
 * catalog and the parking keep within them. Without a limit, a share is 0. */
static inline uint64_t store_debuginfo_share(const struct store_policy *policy)
{
    return policy->max_bytes / 10 * 3;
}

static inline uint64_t store_parked_share(const struct store_policy *policy)
{
    return policy->max_bytes / 20;
}

struct store_upkeep {
    struct store_policy policy;
    /* Called on the writer thread to delete the files of a binary that no stored sample uses. It
     * adds their size to *bytes. It returns false, and the binary stays, if the binary has been
     * needed since since_ms on the monotonic clock. */
    bool (*release)(void *context, const struct binary_id *id, int64_t since_ms, uint64_t *bytes);
    void *context;
};

/* Starts merging and deleting old samples as the policy says. Call it at most once. */
void store_start_upkeep(struct store *store, const struct store_upkeep *upkeep);

enum store_job_kind {
    STORE_JOB_SAMPLES, /* Stores a batch of samples, unless its id was received before. */
    /* Records a batch's id as parked (waiting for a binary), unless it was received before. The
     * losses of `batch`, which may be NULL, are what discarding the parked batch would lose. */
    STORE_JOB_PARK,
    /* Stores a batch that was parked. If `batch` is NULL, it stores the losses that STORE_JOB_PARK
     * gave instead. If the id is not parked, the outcome is STORE_DUPLICATE. */
    STORE_JOB_UNPARK,
    STORE_JOB_BINARY,     /* Saves a binary. If its files changed, its locations are named again. */
    STORE_JOB_NAMES,      /* Saves function names, unless the binary's files have since changed. */
    STORE_JOB_COMPANION,  /* Records whether a debuglink, dwz or dwo file is missing. */
    STORE_JOB_FORWARDING, /* Records how much has been sent to ClickHouse. */
};

enum store_outcome {
    STORE_DONE, /* The job is committed and synced to disk. */
    STORE_DUPLICATE,
    STORE_FAILED, /* Nothing was written, and the cause has been logged. A retry may succeed. */
};

/* The caller owns the job, and keeps it and everything it points to alive until `done` runs. */
struct store_job {
    enum store_job_kind kind;
    union {
        struct { /* STORE_JOB_SAMPLES, STORE_JOB_PARK and STORE_JOB_UNPARK */
            struct batch_id id;
            const struct sample_batch *batch;
        };
        struct { /* STORE_JOB_BINARY */
            const struct binary_record *binary;
            bool force_renaming; /* Look up its function names again even if no file changed. */
        };
        struct { /* STORE_JOB_NAMES */
            const struct naming *naming;
            size_t naming_count; /* The length of the array `naming`. */
        };
        const struct companion_record *reference;   /* STORE_JOB_COMPANION */
        const struct forwarding_update *forwarding; /* STORE_JOB_FORWARDING */
    };
    /* The store sets this to how many of the batch's samples it counted as LOSS_SAMPLED_TWICE. */
    uint64_t surplus_samples;
    /* Called on the writer thread after the job's transaction has ended. That is in submission
     * order, except that a batch may wait some seconds for a closer look at its processes. */
    void (*done)(struct store_job *job, enum store_outcome outcome);
    struct store_job *next; /* This field and the next are private to the store. */
    enum store_outcome outcome;
};

/* Queues the job and returns. The queue has no limit, so callers must limit their own jobs. */
void store_submit(struct store *store, struct store_job *job);
/* Submits a copy of the job, has it committed without delay, and waits for the outcome. The job's
 * `done` is not called. Calling this on the writer thread would deadlock. */
enum store_outcome store_run(struct store *store, struct store_job *job);

/* Ends all waiting for closer looks, now and later. Call it before waiting for the last jobs. */
void store_stop_holding(struct store *store);

/* The state of the background work, as of the latest commit. */
struct store_progress {
    /* Some binary still awaits function names or a search for files. It needs tracks_naming. */
    bool is_naming;
    bool is_forwarding_failing; /* The last attempt to send to ClickHouse failed. */
    /* The size of the backlog for ClickHouse, counted as in struct pending_work. */
    int64_t unsent_parts;
    int64_t dropped_unsent_samples; /* Samples that were ever deleted before being forwarded. */
};

/* Returns a copy of counters that the writer keeps in memory, so the event loop may call it. They
 * are updated before the `done` callbacks of a transaction run. */
struct store_progress store_progress(struct store *store);

struct warnings *store_warnings(struct store *store); /* They live as long as the store. */
/* Returns a count that the writer raises every few seconds, busy or idle, unless it is stuck. */
uint64_t store_heartbeats(const struct store *store);

struct stored_binary {
    ARRAY(struct companion) missing; /* Its missing debuglink, dwz and dwo files. */
    bool exists;
    struct binary_record record;
};

struct binary_query {
    enum binary_match {
        BINARIES_BEFORE,      /* Those before the position `number`, newest first. */
        BINARIES_WITH_SHA256, /* Those that have the file whose hash is `text`. */
        BINARIES_WITH_CRC,    /* Those that have a file whose CRC is `number`. */
        /* Those that lack the companion whose id in hex is `text` and whose CRC is `number`. */
        BINARIES_NEEDING,
        /* Those whose build-id in hex is `text`, and whose fingerprints may be related to
         * `number`. The one without a fingerprint comes first, and then the newest. */
        BINARIES_RELATED,
        /* The rest list the binaries after the position `number`, oldest first. */
        BINARIES_AWAITED,          /* Those that are pending or being searched for. */
        BINARIES_WITH_NEWER_FILES, /* Those with files. The position is their file_serial. */
        /* These two list sampled binaries whose best file no operator added. */
        BINARIES_IN_NO_STACK,
        BINARIES_NAMED, /* Those in stored stacks, whose locations all have their names. */
    } match;
    const char *text;
    int64_t number;
    size_t limit; /* 0 for none. */
};

struct listed_binary {
    struct binary_id id; /* It is empty for a kind of code that has no id. */
    int64_t position;
};
typedef ARRAY(struct listed_binary) binary_list;

enum binary_figure {
    FIGURE_FILE_BYTES, /* The size of all the files that binaries have. */
    FIGURE_LAST_SERIAL,
    FIGURE_LONGEST_PARKED_S, /* For how long the oldest parked batch has waited, or 0. */
};

/* The functions below read committed data. They share a lock, so a visitor must not call them. */
/* `binary` must start as zeroes. Declare it AUTO_FREE. */
bool store_load_binary(struct store *store, const struct binary_id *id,
                       struct stored_binary *binary, struct error *err);
bool store_list_binaries(struct store *store, const struct binary_query *query, binary_list *list,
                         struct error *err);
bool store_binary_figure(struct store *store, enum binary_figure figure, int64_t *value,
                         struct error *err);
bool store_each_parked(struct store *store, void (*visit)(void *, const struct batch_id *),
                       void *context, struct error *err);
/* Fills `naming`, except for its frames, with up to `limit` code locations that need function
 * names, all from one binary that has a file. Successive calls rotate through the binaries. If
 * every location is named, naming->locations is empty. */
bool store_next_unnamed(struct store *store, size_t limit, struct naming *naming,
                        struct error *err);
