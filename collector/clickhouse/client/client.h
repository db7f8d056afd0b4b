/* Runs statements on ClickHouse over HTTP. One thread at a time.
 *
 * Failure sticks: later statements do nothing, so a series of them is written as straight code and
 * checked once, with clickhouse_check. */
#pragma once
#include <stdatomic.h>

#include "collector/clickhouse/address.h"
#include "collector/clickhouse/client/row_binary.h"
#include "collector/net/curl.h"

struct clickhouse {
    struct clickhouse_address address;
    char *base_url;
    const char *database;
    struct clickhouse_credentials credentials;
    const atomic_bool *is_cancelled; /* May be NULL. Another thread sets it to end a request. */
    size_t max_output_bytes;         /* Of a result that is kept whole; may be lowered. */
    CURL *curl;

    bool failed;
    int code; /* The server's, or 0. */
    struct error error;
};

/* Reads a row, and acts on it only if the cursor has not failed: the rest may be yet to come. */
typedef void clickhouse_row_reader(void *context, struct cursor *row);

struct clickhouse_request {
    const char *sql;
    const char *settings; /* More parameters of the URL, each after an &. */
    bool is_outside;      /* It runs although the database may not exist. */
    /* A table named `given` for this one statement, and its columns. */
    const struct buffer *given;
    const char *given_columns;
    /* The result goes to one of these, if any. */
    clickhouse_row_reader *read_row;
    void *context;
    struct buffer *output;
};

/* Starts from zeroes, and makes no connection yet. */
bool clickhouse_init(struct clickhouse *client, const struct clickhouse_address *address,
                     struct error *err);
void clickhouse_deinit(struct clickhouse *client);

void clickhouse_run(struct clickhouse *client, const struct clickhouse_request *request);
/* Returns once every shard has its part. No rows make no request. */
void clickhouse_insert(struct clickhouse *client, const char *table_and_columns,
                       const struct buffer *rows);
/* The 64-bit integer in the result's last row, or 0. */
uint64_t clickhouse_number(struct clickhouse *client, const char *format, ...) PRINTF_LIKE(2);

/* Reports a failure once, and makes the client ready again. */
bool clickhouse_check(struct clickhouse *client, struct error *err);
/* Records the server's complaint as the failure, unless there is one. */
void clickhouse_fail(struct clickhouse *client, int code, const char *complaint);
/* The settings that any connection to the server needs. */
void clickhouse_prepare_handle(const struct clickhouse *client, CURL *curl);
