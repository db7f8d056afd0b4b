#include "collector/clickhouse/client/client.h"

#include <libdeflate.h>
#include <stdarg.h>
#include <sys/random.h>

#include "collector/clickhouse/client/interrupt.h"
#include "shared/base/clock.h"

#define MAX_ERROR_BYTES (16 * KIB)

enum {
    CONNECT_TIMEOUT_S = 10,
    INSERT_TIMEOUT_S = 120,
    QUERY_TIMEOUT_S = 900,
    STOP_TIMEOUT_S = 5,
    QUERY_ID_BYTES = 16,
    GZIP_LEVEL = 1, /* The fastest level of compression. */
    MAX_CAUSE_BYTES = 300,
    MAX_ATTEMPTS = 3,
    CODE_UNEXPECTED_PACKET = 101,
    CODE_ACCESS_DENIED = 497,
    STATUS_OK = 200,
};

struct response {
    struct clickhouse *client;
    const struct clickhouse_request *request;
    struct buffer unread; /* The start of an incomplete row, or the text of an error. */
    char curl_error[CURL_ERROR_SIZE];
};

bool clickhouse_init(struct clickhouse *client, const struct clickhouse_address *address,
                     struct error *err)
{
    size_t base_length = strcspn(address->url, "?");
    while (address->url[base_length - 1] == '/')
        base_length--;
    *client = (struct clickhouse){.address = *address, .max_output_bytes = GIB};
    client->base_url = string_copy_n(address->url, base_length);
    client->database = clickhouse_database(address);
    client->curl = curl_easy_init();
    return clickhouse_credentials_read(&client->credentials, address->credentials_path, err);
}

void clickhouse_deinit(struct clickhouse *client)
{
    curl_easy_cleanup(client->curl);
    clickhouse_credentials_deinit(&client->credentials);
    free(client->base_url);
    ARRAY_FREE(client->pinned);
}

bool clickhouse_check(struct clickhouse *client, struct error *err)
{
    if (!client->failed)
        return true;
    *err = client->error;
    client->failed = false;
    return false;
}

/* Returns what to add to the message of an error, to tell the user what to do about it. */
static const char *advice_for(int code, const char *cause)
{
    /* The codes 192 to 194 mean a bad user or password. Newer servers return 516 instead. */
    if ((code >= 192 && code <= 194) || code == 516)
        return "; check --clickhouse-credentials";
    if (code == CODE_ACCESS_DENIED)
        return "; docs/clickhouse.md lists the grants";
    if (code == CLICKHOUSE_SETTING_CONSTRAINT ||
        (code == CLICKHOUSE_READONLY && strstr(cause, "setting")))
        return "; farstack has to set it, so allow that in the user's settings profile (readonly=2 "
               "does, and readonly=1 does not)";
    return "";
}

void clickhouse_fail(struct clickhouse *client, int code, const char *format, ...)
{
    if (client->failed)
        return;
    client->failed = true;
    client->code = code;
    va_list args;
    va_start(args, format);
    AUTO_FREE char *message = string_vformat(format, args);
    va_end(args);
    const char *prefix = strstr(message, EXCEPTION_PREFIX);
    const char *start = prefix ? prefix + strlen(EXCEPTION_PREFIX) : message;
    const char *end = strstr(start, ", e.what()") ?: strstr(start, " (version ");
    size_t length = end ? (size_t)(end - start) : strlen(start);
    AUTO_FREE char *cause = string_copy_n(start, MIN(length, MAX_CAUSE_BYTES));
    for (char *at = cause; *at; at++)
        if (*at == '\n')
            *at = ' ';
    error_set(&client->error, ERROR_SYSTEM, "ClickHouse at %s: %s%s", client->base_url,
              text_trim(cause), advice_for(code, cause));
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

/* Passes the complete rows to read_row, and keeps a partial last row for the next call. */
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
    /* Newer servers wrap an error in the output format, so "Code: " may not start the text. */
    const char *code = strstr(text, "Code: ");
    if (outcome == CURLE_WRITE_ERROR)
        clickhouse_fail(client, CLICKHOUSE_TOO_MANY_BYTES,
                        "the result is larger than %zu MiB; ask for less",
                        client->max_output_bytes / MIB);
    else if (outcome != CURLE_OK)
        clickhouse_fail(client, 0, "%s; check that it runs, and that this is its HTTP port",
                        *response->curl_error ? response->curl_error : curl_easy_strerror(outcome));
    else if (status != STATUS_OK && !code)
        clickhouse_fail(client, 0, "HTTP %ld: %.200s", status, text);
    else if (status != STATUS_OK)
        clickhouse_fail(client, (int)strtol(code + strlen("Code: "), NULL, 10), "%s", text);
    else if (response->unread.size > 0)
        clickhouse_fail(client, 0, "the answer is not what was asked for; is this its HTTP port?");
}

/* Returns the URL parameter "&name=value", which the caller frees. */
static char *format_parameter(struct clickhouse *client, const char *name, const char *value)
{
    char *encoded = curl_easy_escape(client->curl, value, 0);
    char *parameter = string_format("&%s=%s", name, encoded);
    curl_free(encoded);
    return parameter;
}

/* Sends a request whose body is already set on the curl handle. wait_end_of_query makes the server
 * buffer the result. Otherwise a query that fails midway would still have the HTTP status 200. */
static void perform(struct clickhouse *client, const struct clickhouse_request *request,
                    const char *parameters, const char *header, long timeout_s)
{
    CURL *curl = client->curl;
    struct response response = {client, request};
    SCOPED_BUFFER url = {0};
    buffer_printf(&url, "%s/?wait_end_of_query=%d&database=%s%s%s%s", client->base_url,
                  !request->is_streamed, request->needs_no_database ? "system" : client->database,
                  request->output ? "" : "&default_format=RowBinary", parameters,
                  request->settings ? request->settings : "");
    ARRAY_EACH (setting, client->pinned) {
        AUTO_FREE char *parameter = format_parameter(client, setting->name, setting->value);
        buffer_append_string(&url, parameter);
    }
    struct curl_slist *headers = curl_slist_append(NULL, "Expect:");
    if (header)
        headers = curl_slist_append(headers, header);
    clickhouse_prepare_handle(client, curl);
    curl_easy_setopt(curl, CURLOPT_URL, buffer_string(&url));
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
    client->request_started_ms = clock_monotonic_ms();
    check_response(client, &response, curl_easy_perform(curl));
    client->request_started_ms = 0;
    curl_easy_reset(curl);
    curl_slist_free_all(headers);
    buffer_deinit(&response.unread);
}

static void set_body(CURL *curl, const void *bytes, size_t size)
{
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)size);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, bytes);
}

static curl_mimepart *add_part(curl_mime *form, const char *name, const void *bytes, size_t size)
{
    curl_mimepart *part = curl_mime_addpart(form);
    curl_mime_name(part, name);
    curl_mime_data(part, bytes ? bytes : "", size);
    return part;
}

static void send_query(struct clickhouse *client, const struct clickhouse_request *request,
                       const char *id_parameter)
{
    if (!request->given_rows) {
        set_body(client->curl, request->sql, strlen(request->sql));
        perform(client, request, id_parameter, "Content-Type: text/plain", QUERY_TIMEOUT_S);
        return;
    }
    const struct buffer *rows = request->given_rows;
    AUTO_FREE char *structure = format_parameter(client, "given_structure", request->given_columns);
    AUTO_FREE char *parameters =
        string_format("%s%s&given_format=RowBinary", id_parameter, structure);
    curl_mime *form = curl_mime_init(client->curl);
    add_part(form, "query", request->sql, strlen(request->sql));
    curl_mime_filename(add_part(form, "given", rows->data, rows->size), "given");
    curl_easy_setopt(client->curl, CURLOPT_MIMEPOST, form);
    perform(client, request, parameters, NULL, QUERY_TIMEOUT_S);
    curl_mime_free(form);
}

/* KILL QUERY needs a grant on system.processes, and replacing a query by another of the same id
 * needs none. But a user with readonly=1 may not ask for that. The client has already failed, so a
 * second failure is not recorded. */
static void stop_query(struct clickhouse *client, const char *id)
{
    bool replaces = client->readonly != 1;
    AUTO_FREE char *sql = replaces ? string_copy("SELECT 1")
                                   : string_format("KILL QUERY WHERE query_id = '%s' ASYNC", id);
    AUTO_FREE char *parameters =
        replaces ? string_format("&query_id=%s&replace_running_query=1", id) : string_copy("");
    SCOPED_BUFFER ignored = {0};
    set_body(client->curl, sql, strlen(sql));
    perform(client, &(struct clickhouse_request){.output = &ignored}, parameters,
            "Content-Type: text/plain", STOP_TIMEOUT_S);
}

static void run_once(struct clickhouse *client, const struct clickhouse_request *request)
{
    uint8_t id_bytes[QUERY_ID_BYTES];
    if (!client->stops_interrupted_queries || getentropy(id_bytes, sizeof id_bytes) != 0) {
        send_query(client, request, "");
        return;
    }
    char id[2 * QUERY_ID_BYTES + 1];
    text_to_hex(id_bytes, sizeof id_bytes, id);
    AUTO_FREE char *id_parameter = format_parameter(client, "query_id", id);
    client->is_cancelled = interrupt_hold();
    send_query(client, request, id_parameter);
    bool was_interrupted = *TAKE(client->is_cancelled);
    if (client->failed && (was_interrupted || client->code == CLICKHOUSE_TOO_MANY_BYTES))
        stop_query(client, id);
    interrupt_release();
}

/* Before version 20.12, a server can cancel a query on a shard while it is still sending that
 * query. The connection between them is then out of step, and its next user fails once. Repeating
 * is safe, because a failed query has returned no rows, and inserts do not come this way. */
void clickhouse_run(struct clickhouse *client, const struct clickhouse_request *request)
{
    for (int attempt = 1; !client->failed; attempt++) {
        run_once(client, request);
        if (!client->failed || client->code != CODE_UNEXPECTED_PACKET || attempt == MAX_ATTEMPTS)
            return;
        client->failed = false;
    }
}

void clickhouse_insert(struct clickhouse *client, const char *table_and_columns,
                       const struct buffer *rows)
{
    if (client->failed || rows->size == 0)
        return;
    struct libdeflate_compressor *compressor = libdeflate_alloc_compressor(GZIP_LEVEL);
    if (!compressor)
        abort();
    size_t size = libdeflate_gzip_compress_bound(compressor, rows->size);
    AUTO_FREE void *packed = memory_resize(NULL, size, 1);
    size = libdeflate_gzip_compress(compressor, rows->data, rows->size, packed, size);
    libdeflate_free_compressor(compressor);

    AUTO_FREE char *sql = string_format("INSERT INTO %s FORMAT RowBinary", table_and_columns);
    AUTO_FREE char *parameters = format_parameter(client, "query", sql);
    set_body(client->curl, packed, size);
    perform(client, &(struct clickhouse_request){0}, parameters, "Content-Encoding: gzip",
            INSERT_TIMEOUT_S);
}

const char *clickhouse_take_name(struct cursor *row, struct names *names)
{
    SCOPED_BUFFER scratch = {0};
    struct cursor text = row_take_text(row);
    return row->failed ? "" : names_copy(names, row_text(text, &scratch));
}

void clickhouse_read_name(void *names, struct cursor *row)
{
    clickhouse_take_name(row, names);
}

void clickhouse_select(struct clickhouse *client, clickhouse_row_reader *read_row, void *context,
                       const char *format, ...)
{
    va_list args;
    va_start(args, format);
    AUTO_FREE char *sql = string_vformat(format, args);
    va_end(args);
    clickhouse_run(client,
                   &(struct clickhouse_request){sql, .read_row = read_row, .context = context});
}

void clickhouse_select_names(struct clickhouse *client, const char *sql, struct names *names)
{
    struct clickhouse_request request = {sql, .needs_no_database = true,
                                         .read_row = clickhouse_read_name, .context = names};
    clickhouse_run(client, &request);
}

static void read_number(void *number, struct cursor *row)
{
    *(uint64_t *)number = cursor_u64(row);
}

uint64_t clickhouse_number(struct clickhouse *client, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    AUTO_FREE char *sql = string_vformat(format, args);
    va_end(args);
    uint64_t number = 0;
    clickhouse_run(client,
                   &(struct clickhouse_request){sql, .needs_no_database = true,
                                                .read_row = read_number, .context = &number});
    return client->failed ? 0 : number;
}
