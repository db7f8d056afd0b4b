/* The messages are those of a revision so early that a query needs no description of its client,
 * and a statement's answer has nothing but progress, a failure or its end. Servers speak down to
 * the revision that a client announces. */
#include "collector/clickhouse/client/native.h"

#include <poll.h>

#include "shared/base/clock.h"
#include "shared/base/text.h"

enum {
    REVISION = 54000,
    SECURE_PORT = 9440,
    TIMEOUT_MS = 60000,
    POLL_MS = 200,
    MAX_TEXT_BYTES = 1 << 20,

    CLIENT_HELLO = 0,
    CLIENT_QUERY = 1,
    CLIENT_DATA = 2,
    STAGE_COMPLETE = 2,

    SERVER_HELLO = 0,
    SERVER_EXCEPTION = 2,
    SERVER_PROGRESS = 3,
    SERVER_END = 5,
};

struct node {
    struct clickhouse *client;
    char *name;
    CURL *curl;
    int64_t deadline_ms;
    struct buffer bytes;
};

static void node_deinit(struct node *node)
{
    curl_easy_cleanup(node->curl);
    free(node->name);
    buffer_deinit(&node->bytes);
}

static void fail(struct node *node, int code, const char *cause)
{
    AUTO_FREE char *text = string_format("on its node %s: %s", node->name,
                                         text_after(cause, "DB::Exception: ") ?: cause);
    clickhouse_fail(node->client, code, text);
}

static void transfer(struct node *node, uint8_t *bytes, size_t size, bool is_sending)
{
    struct pollfd socket = {.events = is_sending ? POLLOUT : POLLIN};
    curl_easy_getinfo(node->curl, CURLINFO_ACTIVESOCKET, &socket.fd);
    const atomic_bool *is_cancelled = node->client->is_cancelled;
    for (size_t done = 0; size > 0 && !node->client->failed;
         bytes += done, size -= done, done = 0) {
        CURLcode code = is_sending ? curl_easy_send(node->curl, bytes, size, &done)
                                   : curl_easy_recv(node->curl, bytes, size, &done);
        if (code == CURLE_AGAIN && clock_monotonic_ms() < node->deadline_ms &&
            !(is_cancelled && *is_cancelled))
            poll(&socket, 1, POLL_MS);
        else if (code != CURLE_OK || done == 0)
            fail(node, 0, code == CURLE_AGAIN ? "no answer" : "the connection broke");
    }
}

static uint64_t read_varint(struct node *node)
{
    uint64_t value = 0;
    uint8_t byte = 0x80;
    for (unsigned shift = 0; shift < 64 && byte >= 0x80; shift += 7) {
        byte = 0;
        transfer(node, &byte, 1, false);
        value |= (uint64_t)(byte & 0x7f) << shift;
    }
    return value;
}

/* It lasts until the next message. */
static const char *read_text(struct node *node)
{
    uint64_t length = read_varint(node);
    if (length > MAX_TEXT_BYTES)
        fail(node, 0, "the answer is not ClickHouse's");
    node->bytes.size = 0;
    if (!node->client->failed)
        transfer(node, buffer_reserve(&node->bytes, length), length, false);
    node->bytes.size = node->client->failed ? 0 : length;
    return buffer_string(&node->bytes);
}

/* Sends the bytes, and reads up to the type of the expected answer. */
static void exchange(struct node *node, uint64_t expected)
{
    node->deadline_ms = clock_monotonic_ms() + TIMEOUT_MS;
    transfer(node, node->bytes.data, node->bytes.size, true);
    for (uint64_t type; (type = read_varint(node)) != expected && !node->client->failed;) {
        if (type == SERVER_PROGRESS) {
            for (int i = 0; i < 3; i++) /* Rows, bytes and rows in all. */
                read_varint(node);
        } else if (type == SERVER_EXCEPTION) {
            uint32_t code = 0;
            transfer(node, (uint8_t *)&code, sizeof code, false);
            read_text(node); /* Its class. */
            fail(node, (int)le32toh(code), read_text(node));
        } else {
            fail(node, 0, "the answer is not ClickHouse's");
        }
    }
    node->bytes.size = 0;
}

static void greet(struct node *node)
{
    struct buffer *out = &node->bytes;
    buffer_append_varint(out, CLIENT_HELLO);
    row_put_text(out, "farstack");
    buffer_append_varint(out, 1); /* The version, major and minor. */
    buffer_append_varint(out, 1);
    buffer_append_varint(out, REVISION);
    row_put_text(out, ""); /* The database. */
    row_put_text(out, node->client->credentials.user);
    row_put_text(out, node->client->credentials.password);
    exchange(node, SERVER_HELLO);
    read_text(node);
    for (int i = 0; i < 3; i++) /* Its version and revision. */
        read_varint(node);
}

static void run_statement(struct node *node, const char *sql)
{
    /* No table's name; not an overflow; no bucket; the end of those fields; no columns or rows. */
    static const uint8_t empty_block[] = {CLIENT_DATA, 0, 1, 0, 2, 0xff, 0xff, 0xff, 0xff, 0, 0, 0};
    struct buffer *out = &node->bytes;
    out->size = 0;
    buffer_append_varint(out, CLIENT_QUERY);
    row_put_text(out, ""); /* Its id. */
    row_put_text(out, ""); /* The end of its settings. */
    buffer_append_varint(out, STAGE_COMPLETE);
    buffer_append_varint(out, 0); /* No compression. */
    row_put_text(out, sql);
    buffer_append(out, empty_block, sizeof empty_block);
    exchange(node, SERVER_END);
}

void native_run(struct clickhouse *client, const char *host, unsigned port, char *const *statements)
{
    if (client->failed)
        return;
    SCOPED(node)
    node = {client, string_format(strchr(host, ':') ? "[%s]:%u" : "%s:%u", host, port),
            curl_easy_init()};
    /* The scheme only tells curl whether to start TLS. */
    AUTO_FREE char *url = string_format("http%s://%s", port == SECURE_PORT ? "s" : "", node.name);
    clickhouse_prepare_handle(client, node.curl);
    curl_easy_setopt(node.curl, CURLOPT_URL, url);
    curl_easy_setopt(node.curl, CURLOPT_PROXY, "");
    curl_easy_setopt(node.curl, CURLOPT_SSL_ENABLE_ALPN, 0L);
    curl_easy_setopt(node.curl, CURLOPT_CONNECT_ONLY, 1L);
    CURLcode code = curl_easy_perform(node.curl);
    if (code != CURLE_OK)
        fail(&node, 0, curl_easy_strerror(code));
    else
        greet(&node);
    for (; *statements && !client->failed; statements++)
        run_statement(&node, *statements);
}
