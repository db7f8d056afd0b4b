/* Runs statements on ClickHouse over HTTP. Use a client from one thread at a time.
 *
 * The first failure is recorded in the client, and later statements then do nothing. A series of
 * statements therefore needs only one error check, by clickhouse_check at its end. */
#pragma once
#include <stdatomic.h>

#include "collector/clickhouse/address.h"
#include "collector/clickhouse/client/row_binary.h"
#include "collector/net/curl.h"
#include "collector/profile/names.h"

#define EXCEPTION_PREFIX "DB::Exception: "

/* Some of ClickHouse's error codes. */
enum {
    CLICKHOUSE_UNKNOWN_IDENTIFIER = 47,
    CLICKHOUSE_UNKNOWN_SETTING = 115,
    CLICKHOUSE_READONLY = 164,
    CLICKHOUSE_TOO_MANY_BYTES = 307, /* The client uses it for max_output_bytes too. */
    CLICKHOUSE_SETTING_CONSTRAINT = 452,
};

/* When a settings profile that forbids our value of a setting must be refused. */
enum clickhouse_setting_need {
    SETTING_REQUIRED,
    SETTING_REQUIRED_IN_CLUSTER,
    SETTING_OPTIONAL, /* With another value, a statement gives the right result or an error. */
};

struct clickhouse_setting {
    const char *name, *value;
    enum clickhouse_setting_need need;
    /* It changes what CREATE or ALTER does, so clickhouse_run_on_node sends it too. The setting
     * must be a Boolean or an unsigned integer. */
    bool affects_ddl;
};

struct clickhouse {
    struct clickhouse_address address;
    char *base_url; /* The URL without its query and without trailing slashes. */
    const char *database;
    struct clickhouse_credentials credentials;
    const atomic_bool *is_cancelled; /* May be NULL. Another thread sets it to abort a request. */
    /* A signal that ends the process first stops the query in the server. See interrupt.h. */
    bool stops_interrupted_queries;
    size_t max_output_bytes; /* The limit on a result that is buffered. Callers may lower it. */
    /* When the HTTP request that is under way started, or 0. Any thread may read this. */
    _Atomic int64_t request_started_ms;
    CURL *curl;
    ARRAY(struct clickhouse_setting) pinned; /* Every statement is sent with these settings. */
    int readonly;                            /* The user's setting of that name: 0, 1 or 2. */
    /* A setting that only a cluster requires, and that the user may not change, or NULL. */
    const char *locked_cluster_setting;

    bool failed;
    int code; /* ClickHouse's error code for the last failure, or 0 if it gave none. */
    struct error error;
};

/* Reads one RowBinary row from the cursor. Rows are passed on while the response is still arriving,
 * so the row may be incomplete. If the cursor has failed after reading it, the reader must ignore
 * the row, and is called again for the same row when more bytes have arrived. */
typedef void clickhouse_row_reader(void *context, struct cursor *row);
/* A reader for rows of one string. Its context is a struct names, to which it adds the string. */
clickhouse_row_reader clickhouse_read_name;
/* Reads a string from a row, adds it to `names`, and returns the copy that `names` owns. */
const char *clickhouse_take_name(struct cursor *row, struct names *names);

struct clickhouse_request {
    const char *sql;
    const char *settings; /* More URL parameters, each written as &NAME=VALUE. May be NULL. */
    /* Runs the statement in the database `system`, so that farstack's need not exist yet. */
    bool needs_no_database;
    /* Optional RowBinary rows that the statement can read as a temporary table named `given`, and
     * the columns of that table, such as "id UInt64". ClickHouse calls this external data. */
    const struct buffer *given_rows;
    const char *given_columns;
    /* The result is either passed to read_row, one row at a time, or appended whole to `output`. */
    clickhouse_row_reader *read_row;
    void *context;
    struct buffer *output;
    /* The server sends the result as it finds it, so the text of an error may follow some rows. */
    bool is_streamed;
};

/* Reads the credentials, but does not connect yet. Call clickhouse_deinit even if it fails. */
bool clickhouse_init(struct clickhouse *client, const struct clickhouse_address *address,
                     struct error *err);
void clickhouse_deinit(struct clickhouse *client);

void clickhouse_run(struct clickhouse *client, const struct clickhouse_request *request);
/* Runs a query in our database, and passes each row of its result to read_row. */
void clickhouse_select(struct clickhouse *client, clickhouse_row_reader *read_row, void *context,
                       const char *format, ...) PRINTF_LIKE(4);
/* Runs a query with needs_no_database set, and adds the string of each row to `names`. */
void clickhouse_select_names(struct clickhouse *client, const char *sql, struct names *names);
/* Runs a query that returns one 64-bit integer, with needs_no_database set. Returns 0 if the query
 * fails or has no rows. */
uint64_t clickhouse_number(struct clickhouse *client, const char *format, ...) PRINTF_LIKE(2);
/* Inserts RowBinary rows, if there are any, and waits until every shard has its share of them. */
void clickhouse_insert(struct clickhouse *client, const char *table_and_columns,
                       const struct buffer *rows);

/* Runs a statement without results on one node, over the native protocol. native.c explains why. */
void clickhouse_run_on_node(struct clickhouse *client, const char *host, unsigned port,
                            const char *sql);

/* Returns false and fills err if a failure was recorded. The client is then ready for use again. */
bool clickhouse_check(struct clickhouse *client, struct error *err);
/* Records a failure, unless one is already recorded. The message may be the text of a ClickHouse
 * exception, which is then shortened to its cause. */
void clickhouse_fail(struct clickhouse *client, int code, const char *format, ...) PRINTF_LIKE(3);
/* Sets the curl options that every connection to ClickHouse needs, such as timeouts and TLS. */
void clickhouse_prepare_handle(const struct clickhouse *client, CURL *curl);
