#include "collector/clickhouse/client/client.h"

#include <libdeflate.h>
#include <stdarg.h>

#include "shared/base/text.h"

#define EXCEPTION_PREFIX "DB::Exception: "
#define MAX_OUTPUT_BYTES GIB
#define MAX_ERROR_BYTES (16 * KIB)

enum {
    CONNECT_TIMEOUT_S = 10,
    INSERT_TIMEOUT_S = 120,
    QUERY_TIMEOUT_S = 900,
    GZIP_LEVEL = 1, /* The fastest. */
    MAX_CAUSE_BYTES = 300,
    STATUS_OK = 200,
    /* ClickHouse's error code for a result that is too large. The client reports the same code when
     * a result exceeds max_output_bytes. */
    CODE_TOO_MANY_BYTES = 307,
};

struct response {
    struct clickhouse *client;
    const struct clickhouse_request *request;
    struct buffer unread; /* The start of an incomplete row, or the text of an error. */
    char curl_error[CURL_ERROR_SIZE];
};

static void response_deinit(struct response *response)
{
    buffer_deinit(&response->unread);
}

bool clickhouse_init(struct clickhouse *client, const struct clickhouse_address *address,
                     struct error *err)
{
    *client = (struct clickhouse){
        .address = *address,
        .base_url = clickhouse_base_url(address),
        .database = clickhouse_database(address),
        .max_output_bytes = MAX_OUTPUT_BYTES,
        .curl = curl_easy_init(),
    };
    return clickhouse_credentials_read(&client->credentials, address->credentials_path, err);
}

void clickhouse_deinit(struct clickhouse *client)
{
    curl_easy_cleanup(client->curl);
    clickhouse_credentials_deinit(&client->credentials);
    free(client->base_url);
}

bool clickhouse_check(struct clickhouse *client, struct error *err)
{
    if (!client->failed)
        return true;
    *err = client->error;
    client->failed = false;
    return false;
}

static bool is_login_error(int code)
{
    /* Codes 192 to 194 mean an unknown user, a wrong password and a missing password. Newer servers
     * return 516 for all three. */
    return (code >= 192 && code <= 194) || code == 516;
}

void clickhouse_fail(struct clickhouse *client, int code, const char *message)
{
    if (client->failed)
        return;
    client->failed = true;
    client->code = code;
    const char *prefix = strstr(message, EXCEPTION_PREFIX);
    const char *start = prefix ? prefix + strlen(EXCEPTION_PREFIX) : message;
    const char *end = strstr(start, ", e.what()");
    size_t length = end ? (size_t)(end - start) : strlen(start);
    AUTO_FREE char *cause = string_copy_n(start, MIN(length, MAX_CAUSE_BYTES));
    for (char *at = cause; *at; at++)
        if (*at == '\n')
            *at = ' ';
    error_set(&client->error, ERROR_SYSTEM, "ClickHouse at %s: %s%s", client->base_url,
              text_trim(cause), is_login_error(code) ? "; check --clickhouse-credentials" : "");
}

void clickhouse_prepare_handle(const struct clickhouse *client, CURL *curl)
{
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
    curl_defaults_apply(curl, client->address.ca_path, client->is_cancelled);
}

static long status_of(CURL *curl)
{
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* Passes the complete rows to the request's reader, and keeps the rest for the next call. */
static void read_whole_rows(struct response *response)
{
    struct cursor rest = cursor_over(response->unread.data, response->unread.size);
    for (struct cursor row = rest; row.left > 0;) {
        response->request->read_row(response->request->context, &row);
        if (!row.failed)
            rest = row;
    }
    memmove(response->unread.data, response->unread.data + response->unread.size - rest.left,
            rest.left);
    response->unread.size = rest.left;
}

static size_t receive(char *bytes, size_t size, size_t count, void *context)
{
    struct response *response = context;
    bool is_result = status_of(response->client->curl) == STATUS_OK;
    struct buffer *target = &response->unread;
    if (is_result && response->request->output)
        target = response->request->output;
    if (is_result || target->size < MAX_ERROR_BYTES)
        buffer_append(target, bytes, size * count);
    if (is_result && response->request->read_row && response->unread.size > 0)
        read_whole_rows(response);
    return target->size <= response->client->max_output_bytes ? size * count : 0;
}

static void check_response(struct clickhouse *client, struct response *response, CURLcode outcome)
{
    long status = status_of(client->curl);
    const char *text = buffer_string(&response->unread);
    /* The error code is not always at the start of the text, because newer servers wrap errors in
     * the output format. */
    const char *code = strstr(text, "Code: ");
    AUTO_FREE char *problem = NULL;
    if (outcome == CURLE_WRITE_ERROR)
        problem = string_format("the result is larger than %zu MiB; ask for less",
                                (size_t)(client->max_output_bytes / MIB));
    else if (outcome != CURLE_OK)
        problem = string_format("%s; check that it runs, and that this is its HTTP port",
                                *response->curl_error ? response->curl_error
                                                      : curl_easy_strerror(outcome));
    else if (status != STATUS_OK && !code)
        problem = string_format("HTTP %ld: %.200s", status, text);
    else if (status != STATUS_OK)
        clickhouse_fail(client, (int)strtol(code + strlen("Code: "), NULL, 10), text);
    else if (response->unread.size > 0)
        problem = string_copy("the answer is not what was asked for; is this its HTTP port?");
    if (problem)
        clickhouse_fail(client, outcome == CURLE_WRITE_ERROR ? CODE_TOO_MANY_BYTES : 0, problem);
}

/* Sends a request whose body is already set on the curl handle. wait_end_of_query makes the server
 * buffer the result. Otherwise a query that fails midway would still have the HTTP status 200. */
static void perform(struct clickhouse *client, const struct clickhouse_request *request,
                    const char *parameters, const char *header, long timeout_s)
{
    CURL *curl = client->curl;
    SCOPED(response) response = {client, request};
    AUTO_FREE char *url =
        string_format("%s/?wait_end_of_query=1&database=%s%s%s%s", client->base_url,
                      request->needs_no_database ? "system" : client->database,
                      request->output ? "" : "&default_format=RowBinary", parameters,
                      request->settings ? request->settings : "");
    struct curl_slist *headers = curl_slist_append(NULL, "Expect:");
    if (header)
        headers = curl_slist_append(headers, header);
    clickhouse_prepare_handle(client, curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERNAME, client->credentials.user);
    curl_easy_setopt(curl, CURLOPT_PASSWORD, client->credentials.password);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, timeout_s);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, response.curl_error);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &response);
    /* If a reused connection closes without a response, curl silently sends the request again. That
     * could insert the same rows twice, so every request gets a new connection. */
    curl_easy_setopt(curl, CURLOPT_FORBID_REUSE, 1L);
    check_response(client, &response, curl_easy_perform(curl));
    curl_easy_reset(curl);
    curl_slist_free_all(headers);
}

static void set_body(CURL *curl, const void *bytes, size_t size)
{
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)size);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, bytes);
}

static void append_parameter(struct clickhouse *client, struct buffer *url, const char *name,
                             const char *value)
{
    char *encoded = curl_easy_escape(client->curl, value, 0);
    buffer_printf(url, "&%s=%s", name, encoded);
    curl_free(encoded);
}

static void add_part(curl_mime *form, const char *name, const void *bytes, size_t size,
                     bool is_file)
{
    curl_mimepart *part = curl_mime_addpart(form);
    curl_mime_name(part, name);
    curl_mime_data(part, bytes ? bytes : "", size);
    if (is_file)
        curl_mime_filename(part, name);
}

void clickhouse_run(struct clickhouse *client, const struct clickhouse_request *request)
{
    if (client->failed)
        return;
    if (!request->given_rows) {
        set_body(client->curl, request->sql, strlen(request->sql));
        perform(client, request, "", "Content-Type: text/plain", QUERY_TIMEOUT_S);
        return;
    }
    SCOPED_BUFFER parameters = {0};
    append_parameter(client, &parameters, "given_structure", request->given_columns);
    append_parameter(client, &parameters, "given_format", "RowBinary");
    curl_mime *form = curl_mime_init(client->curl);
    add_part(form, "query", request->sql, strlen(request->sql), false);
    add_part(form, "given", request->given_rows->data, request->given_rows->size, true);
    curl_easy_setopt(client->curl, CURLOPT_MIMEPOST, form);
    perform(client, request, buffer_string(&parameters), NULL, QUERY_TIMEOUT_S);
    curl_mime_free(form);
}

static void gzip(const struct buffer *plain, struct buffer *packed)
{
    struct libdeflate_compressor *compressor = libdeflate_alloc_compressor(GZIP_LEVEL);
    if (!compressor)
        abort();
    size_t bound = libdeflate_gzip_compress_bound(compressor, plain->size);
    packed->size = libdeflate_gzip_compress(compressor, plain->data, plain->size,
                                            buffer_reserve(packed, bound), bound);
    libdeflate_free_compressor(compressor);
}

void clickhouse_insert(struct clickhouse *client, const char *table_and_columns,
                       const struct buffer *rows)
{
    if (client->failed || rows->size == 0)
        return;
    SCOPED_BUFFER packed = {0};
    gzip(rows, &packed);
    AUTO_FREE char *sql = string_format("INSERT INTO %s FORMAT RowBinary", table_and_columns);
    SCOPED_BUFFER parameters = {0};
    append_parameter(client, &parameters, "query", sql);
    set_body(client->curl, packed.data, packed.size);
    perform(client, &(struct clickhouse_request){.settings = "&insert_distributed_sync=1"},
            buffer_string(&parameters), "Content-Encoding: gzip", INSERT_TIMEOUT_S);
}

static void read_number(void *number, struct cursor *row)
{
    *(uint64_t *)number = cursor_u64(row);
}

__attribute__((format(printf, 3, 0))) static void run_formatted(struct clickhouse *client,
                                                                struct clickhouse_request request,
                                                                const char *format, va_list args)
{
    AUTO_FREE char *sql = NULL;
    if (vasprintf(&sql, format, args) < 0)
        abort();
    request.sql = sql;
    clickhouse_run(client, &request);
}

void clickhouse_select(struct clickhouse *client, clickhouse_row_reader *read_row, void *context,
                       const char *format, ...)
{
    struct clickhouse_request request = {.read_row = read_row, .context = context};
    va_list args;
    va_start(args, format);
    run_formatted(client, request, format, args);
    va_end(args);
}

uint64_t clickhouse_number(struct clickhouse *client, const char *format, ...)
{
    uint64_t number = 0;
    struct clickhouse_request request = {
        .needs_no_database = true, .read_row = read_number, .context = &number};
    va_list args;
    va_start(args, format);
    run_formatted(client, request, format, args);
    va_end(args);
    return client->failed ? 0 : number;
}
