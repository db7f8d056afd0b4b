#include "collector/clickhouse/client/client.h"

#include <stdarg.h>
#include <zlib.h>

#include "collector/net/curl.h"
#include "shared/base/text.h"

#define MAX_OUTPUT_BYTES GIB
#define MAX_COMPLAINT_BYTES (16 * KIB)

enum {
    CONNECT_TIMEOUT_S = 10,
    INSERT_TIMEOUT_S = 120,
    QUERY_TIMEOUT_S = 900,
    GZIP_WINDOW_BITS = 15 + 16, /* zlib's largest window; 16 more ask for a gzip header. */
    GZIP_MEMORY_LEVEL = 8,
    STATUS_OK = 200,
    CODE_TOO_MANY_BYTES = 307, /* As if the server had refused the query. */
};

struct reply {
    struct clickhouse *client;
    const struct clickhouse_request *request;
    struct buffer unread;
    char problem[CURL_ERROR_SIZE];
};

static void reply_deinit(struct reply *reply)
{
    buffer_deinit(&reply->unread);
}

bool clickhouse_init(struct clickhouse *client, const struct clickhouse_address *address,
                     struct error *err)
{
    *client =
        (struct clickhouse){*address, clickhouse_base_url(address), clickhouse_database(address),
                            .max_output_bytes = MAX_OUTPUT_BYTES, .curl = curl_easy_init()};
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

static bool is_about_access(int code)
{
    /* An unknown user, a wrong or missing password, and what newer servers say for all three. */
    return (code >= 192 && code <= 194) || code == 516;
}

void clickhouse_fail(struct clickhouse *client, int code, const char *complaint)
{
    if (client->failed)
        return;
    client->failed = true;
    client->code = code;
    const char *start = strstr(complaint, "DB::Exception: ") ?: complaint;
    start = text_after(start, "DB::Exception: ") ?: start;
    const char *end = strstr(start, ", e.what()") ?: start + strlen(start);
    AUTO_FREE char *cause = string_copy_n(start, MIN((size_t)(end - start), 300));
    for (char *at = cause; (at = strchr(at, '\n'));)
        *at = ' ';
    error_set(&client->error, ERROR_SYSTEM, "ClickHouse at %s: %s%s", client->base_url,
              text_trim(cause), is_about_access(code) ? "; check --clickhouse-credentials" : "");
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

static void read_whole_rows(struct reply *reply)
{
    struct cursor rest = cursor_over(reply->unread.data, reply->unread.size);
    for (struct cursor row = rest; row.left > 0;) {
        reply->request->read_row(reply->request->context, &row);
        rest = row.failed ? rest : row;
    }
    memmove(reply->unread.data, reply->unread.data + reply->unread.size - rest.left, rest.left);
    reply->unread.size = rest.left;
}

static size_t receive(char *bytes, size_t size, size_t count, void *context)
{
    struct reply *reply = context;
    bool is_result = status_of(reply->client->curl) == STATUS_OK;
    struct buffer *target = is_result ? reply->request->output ?: &reply->unread : &reply->unread;
    if (is_result || target->size < MAX_COMPLAINT_BYTES)
        buffer_append(target, bytes, size * count);
    if (is_result && reply->request->read_row && reply->unread.size > 0)
        read_whole_rows(reply);
    return target->size <= reply->client->max_output_bytes ? size * count : 0;
}

static void judge(struct clickhouse *client, struct reply *reply, CURLcode outcome)
{
    long status = status_of(client->curl);
    const char *text = buffer_string(&reply->unread);
    const char *code = strstr(text, "Code: "); /* Newer servers wrap it in the result's format. */
    AUTO_FREE char *problem = NULL;
    if (outcome == CURLE_WRITE_ERROR)
        problem = string_format("the result is larger than %zu MiB; ask for less",
                                (size_t)(client->max_output_bytes / MIB));
    else if (outcome != CURLE_OK)
        problem = string_format("%s; check that it runs, and that this is its HTTP port",
                                *reply->problem ? reply->problem : curl_easy_strerror(outcome));
    else if (status != STATUS_OK && !code)
        problem = string_format("HTTP %ld: %.200s", status, text);
    else if (status != STATUS_OK)
        clickhouse_fail(client, (int)strtol(code + strlen("Code: "), NULL, 10), text);
    else if (reply->unread.size > 0)
        problem = string_copy("the answer is not what was asked for; is this its HTTP port?");
    if (problem)
        clickhouse_fail(client, outcome == CURLE_WRITE_ERROR ? CODE_TOO_MANY_BYTES : 0, problem);
}

/* The handle has its body. Without wait_end_of_query a late failure would come as status 200. */
static void perform(struct clickhouse *client, const struct clickhouse_request *request,
                    const char *parameters, const char *header, long timeout_s)
{
    CURL *curl = client->curl;
    SCOPED(reply) reply = {client, request};
    AUTO_FREE char *url = string_format(
        "%s/?wait_end_of_query=1&database=%s%s%s%s", client->base_url,
        request->is_outside ? "system" : client->database,
        request->output ? "" : "&default_format=RowBinary", parameters, request->settings ?: "");
    struct curl_slist *headers = curl_slist_append(NULL, "Expect:");
    if (header)
        headers = curl_slist_append(headers, header);
    clickhouse_prepare_handle(client, curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_USERNAME, client->credentials.user);
    curl_easy_setopt(curl, CURLOPT_PASSWORD, client->credentials.password);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, timeout_s);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, reply.problem);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply);
    /* On a connection that it has used before, curl repeats a request that gets no answer. */
    curl_easy_setopt(curl, CURLOPT_FORBID_REUSE, 1L);
    judge(client, &reply, curl_easy_perform(curl));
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
    curl_mime_data(part, bytes ?: "", size);
    if (is_file)
        curl_mime_filename(part, name);
}

void clickhouse_run(struct clickhouse *client, const struct clickhouse_request *request)
{
    if (client->failed)
        return;
    if (!request->given) {
        set_body(client->curl, request->sql, strlen(request->sql));
        perform(client, request, "", "Content-Type: text/plain", QUERY_TIMEOUT_S);
        return;
    }
    SCOPED_BUFFER parameters = {0};
    append_parameter(client, &parameters, "given_structure", request->given_columns);
    append_parameter(client, &parameters, "given_format", "RowBinary");
    curl_mime *form = curl_mime_init(client->curl);
    add_part(form, "query", request->sql, strlen(request->sql), false);
    add_part(form, "given", request->given->data, request->given->size, true);
    curl_easy_setopt(client->curl, CURLOPT_MIMEPOST, form);
    perform(client, request, buffer_string(&parameters), NULL, QUERY_TIMEOUT_S);
    curl_mime_free(form);
}

static bool gzip(const struct buffer *plain, struct buffer *packed)
{
    z_stream stream = {.next_in = plain->data, .avail_in = (uInt)plain->size};
    if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, GZIP_WINDOW_BITS, GZIP_MEMORY_LEVEL,
                     Z_DEFAULT_STRATEGY) != Z_OK)
        return false;
    stream.avail_out = (uInt)deflateBound(&stream, plain->size);
    stream.next_out = buffer_reserve(packed, stream.avail_out);
    bool is_whole = deflate(&stream, Z_FINISH) == Z_STREAM_END;
    packed->size = stream.total_out;
    deflateEnd(&stream);
    return is_whole;
}

void clickhouse_insert(struct clickhouse *client, const char *table_and_columns,
                       const struct buffer *rows)
{
    if (client->failed || rows->size == 0)
        return;
    SCOPED_BUFFER packed = {0};
    if (!gzip(rows, &packed)) {
        clickhouse_fail(client, 0, "the rows could not be compressed");
        return;
    }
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

uint64_t clickhouse_number(struct clickhouse *client, const char *format, ...)
{
    AUTO_FREE char *sql = NULL;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&sql, format, args);
    va_end(args);
    uint64_t number = 0;
    if (length < 0)
        abort();
    clickhouse_run(client,
                   &(struct clickhouse_request){sql, .is_outside = true, .read_row = read_number,
                                                .context = &number});
    return client->failed ? 0 : number;
}
