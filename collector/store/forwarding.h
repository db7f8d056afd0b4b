/* The store's side of forwarding: reading what ClickHouse does not have yet, and recording what it
 * has received.
 *
 * The store keeps a position, which marks how much has been sent. Blocks (block.h) are read from
 * there in the order in which they were stored, and FORWARDING_DONE advances the position. Samples
 * refer to their series and stacks by the store's ids, as stacks do to their locations. The
 * forwarder looks up only those that it has not sent. */
#pragma once
#include "collector/store/block.h"
#include "collector/store/store.h"

/* The payload of STORE_JOB_FORWARDING. */
struct forwarding_update {
    enum forwarding_update_kind {
        FORWARDING_OFF,
        FORWARDING_ON,
        FORWARDING_RESET,   /* Everything in the store must be sent again. */
        FORWARDING_ATTEMPT, /* An insert with the id `attempt` is about to start. */
        FORWARDING_DONE,    /* The insert has succeeded, so its rows count as sent. */
        FORWARDING_FAILED,  /* Sending failed, and `error` says why. */
    } kind;
    uint64_t attempt;
    /* With FORWARDING_DONE, it is NULL unless old days cannot be dropped from ClickHouse. */
    const char *error;
    /* For FORWARDING_DONE: the id of the last block that was sent, and
     * for each binary the last location whose new names were sent. */
    int64_t last_block;
    ARRAY(struct forwarded_names { int64_t binary_row, generation, last_location; }) names;
};

/* Runs STORE_JOB_FORWARDING and waits for it. */
bool store_update_forwarding(struct store *store, const struct forwarding_update *update,
                             struct error *err);

struct forwarding_position {
    int64_t last_block; /* ClickHouse has the blocks up to this id. */
    uint64_t attempt;   /* The id of an insert that began and did not finish, or 0. */
};

/* A block, or the part of one that has not been sent. It may be quite empty. */
struct unsent_block {
    const struct block *content; /* Its rows are grouped by series. */
    int64_t time, duration_s;
    int64_t ages_from; /* The time from which the bucket's retention counts. */
    const char *host, *event;
};

/* A time in which a host was sampled under a set of labels. */
struct stored_span {
    const char *event, *host, *labels;
    bool is_of_process;
    struct interval interval;
};

struct stored_series {
    const char *event, *host;
    struct sampled_process process; /* Its pid is not set. */
    struct sampled_thread thread;
    int64_t pid; /* -1 once old samples have been merged without their pids. */
};

struct stored_stack {
    enum wire_method method;
    enum stack_ending ending;
    const uint64_t *location_ids; /* Leaf first. */
    size_t depth;
};

struct stored_location {
    enum code_kind kind;
    const char *binary_id; /* In hex. */
    uint64_t fingerprint;
    const char *module;
    uint64_t offset; /* For a kind with CODE_IS_NAMED, a hash of the name, file and line. */
    bool is_return;
    bool was_looked_up; /* The binary's current files have been searched for its function names. */
};

/* Hosts, binaries and runtimes are forwarded as they are, so each is a list of texts and integers.
 */
enum record_kind {
    /* Has the texts name, arch, kernel, cpu_model, agent_version and distribution, and the
     * integers cpus, imported, last_seen, clock_skew_ms, sampled, lost and running_seen. */
    RECORD_HOST,
    /* Has the texts build_id, name, state, origin, last_error, path and other_paths, and the
     * integer bytes. */
    RECORD_BINARY,
    /* Has the texts host, name, version, path and problem, and the integers samples, unread,
     * last_seen and since. */
    RECORD_RUNTIME,
};

struct stored_record {
    int64_t id;
    int text_count, integer_count;
    const char *texts[7];
    uint64_t integers[7];
};

/* Reads on a connection of its own, for one thread at a time.
 *
 * All the reads between unsent_begin and unsent_end see one snapshot. After a failure they find
 * nothing, and unsent_end reports the error. The strings and arrays that a function returns are
 * valid until its next call or unsent_end. An absent string is empty unless noted otherwise. */
struct unsent_reader;

struct unsent_reader *unsent_reader_create(const char *data_dir, struct error *err);
void unsent_reader_destroy(struct unsent_reader *reader); /* Accepts NULL. */

struct forwarding_position unsent_begin(struct unsent_reader *reader);
bool unsent_end(struct unsent_reader *reader, struct error *err);

/* Each of these reads the next item of a list, and returns false at the end. Reading another list
 * abandons the current one. unsent_next_record lists all records of a kind, even those sent
 * before. */
bool unsent_next_block(struct unsent_reader *reader, struct unsent_block *block);
/* Lists the spans that last changed with the blocks whose ids are in (after_block, last_block]. */
bool unsent_next_span(struct unsent_reader *reader, int64_t after_block, int64_t last_block,
                      struct stored_span *span);
bool unsent_next_record(struct unsent_reader *reader, enum record_kind kind,
                        struct stored_record *record);

/* Lists up to `limit` locations that have been named since they were last sent, and returns how
 * many it listed. It appends to done->names what the store must be told once they have arrived. */
size_t unsent_list_renamed(struct unsent_reader *reader, size_t limit, const int64_t **location_ids,
                           struct forwarding_update *done);

/* Looks up a series. If it does not exist, all its strings are empty. */
struct stored_series unsent_find_series(struct unsent_reader *reader, int64_t id);
/* These two return false if the id does not exist. */
bool unsent_find_stack(struct unsent_reader *reader, int64_t id, struct stored_stack *stack);
bool unsent_find_location(struct unsent_reader *reader, int64_t id,
                          struct stored_location *location);
/* Reads the frames of the location that was found last, innermost first, until it returns false. A
 * frame without a name has module+0xOFFSET as its function, and an empty symbol. */
bool unsent_next_frame(struct unsent_reader *reader, struct frame *frame);
