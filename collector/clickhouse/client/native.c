/* Everything else in farstack reaches ClickHouse over HTTP. This file exists for one case: creating
 * tables and dropping partitions in a cluster that has neither ZooKeeper nor ClickHouse Keeper.
 * Current releases of ClickHouse still allow such clusters, and no node of one can run DDL on
 * another: ON CLUSTER needs Keeper, and remote(), cluster() and Distributed tables only pass on
 * SELECT and INSERT. So the collector has to connect to every node itself.
 *
 * The only address that the cluster publishes for a node, in system.clusters, is its native port.
 * Newer servers can be asked for their HTTP port with getServerPort(), but 18.16, which farstack
 * supports, lacks that function. On any version, a node that only serves as a shard does not have
 * to listen for HTTP, whereas it must listen on the native port.
 *
 * The client announces a very early revision of the protocol, and servers then keep to that
 * revision. In it, a query needs no description of its client, and the response to DDL consists
 * only of progress, exception and end-of-stream packets. curl provides the connection and TLS. */
#include "collector/clickhouse/client/client.h"

#include <poll.h>

#include "shared/base/clock.h"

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

static void fail(struct node *node, int code, const char *cause)
{
    clickhouse_fail(node->client, code, "on its node %s: %s", node->name,
                    text_after(cause, EXCEPTION_PREFIX) ?: cause);
}

/* Sends or receives exactly `size` bytes, unless a failure is recorded first. */
static void transfer(struct node *node, uint8_t *bytes, size_t size, bool is_sending)
{
    struct pollfd socket = {.events = is_sending ? POLLOUT : POLLIN};
    curl_easy_getinfo(node->curl, CURLINFO_ACTIVESOCKET, &socket.fd);
    const atomic_bool *is_cancelled = node->client->is_cancelled;
    while (size > 0 && !node->client->failed) {
        size_t done = 0;
        CURLcode code = is_sending ? curl_easy_send(node->curl, bytes, size, &done)
                                   : curl_easy_recv(node->curl, bytes, size, &done);
        if (code == CURLE_AGAIN && clock_monotonic_ms() < node->deadline_ms &&
            !(is_cancelled && *is_cancelled))
            poll(&socket, 1, POLL_MS);
        else if (code != CURLE_OK || done == 0)
            fail(node, 0, code == CURLE_AGAIN ? "no answer" : "the connection broke");
        bytes += done;
        size -= done;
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

/* Receives a string from the server. It is valid until node->bytes is used again. */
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

/* Reads all of an exception, because closing a socket with unread bytes resets the connection. */
static void read_exception(struct node *node)
{
    uint32_t code = 0;
    transfer(node, (uint8_t *)&code, sizeof code, false);
    read_text(node); /* Skip the name of the exception. */
    AUTO_FREE char *message = string_copy(read_text(node));
    read_text(node); /* Skip the stack trace. */
    uint8_t has_nested_exception;
    transfer(node, &has_nested_exception, 1, false);
    fail(node, (int)le32toh(code), message);
}

/* Sends the node's buffer, and then reads packets until one of the expected type begins. The caller
 * reads the body of that packet. */
static void exchange(struct node *node, uint64_t expected)
{
    node->deadline_ms = clock_monotonic_ms() + TIMEOUT_MS;
    transfer(node, node->bytes.data, node->bytes.size, true);
    while (!node->client->failed) {
        uint64_t type = read_varint(node);
        if (type == expected)
            break;
        if (type == SERVER_PROGRESS) {
            for (int i = 0; i < 3; i++) /* Skip the counts of rows, bytes and total rows. */
                read_varint(node);
        } else if (type == SERVER_EXCEPTION) {
            read_exception(node);
        } else {
            fail(node, 0, "the answer is not ClickHouse's");
        }
    }
    node->bytes.size = 0;
}

static void log_in(struct node *node)
{
    struct buffer *out = &node->bytes;
    buffer_append_varint(out, CLIENT_HELLO);
    row_put_text(out, "farstack");
    buffer_append_varint(out, 1); /* The client's major and minor version. */
    buffer_append_varint(out, 1);
    buffer_append_varint(out, REVISION);
    row_put_text(out, ""); /* The default database. */
    row_put_text(out, node->client->credentials.user);
    row_put_text(out, node->client->credentials.password);
    exchange(node, SERVER_HELLO);
    /* Skip the server's name, its major and minor version, and its revision. */
    read_text(node);
    for (int i = 0; i < 3; i++)
        read_varint(node);
}

/* In this revision each type of setting has its own encoding. These are all sent as varints. */
static void put_settings(struct buffer *out, const struct clickhouse *client)
{
    ARRAY_EACH (setting, client->pinned) {
        if (!setting->affects_ddl)
            continue;
        row_put_text(out, setting->name);
        buffer_append_varint(out, strtoull(setting->value, NULL, 10));
    }
    row_put_text(out, ""); /* An empty name ends the list. */
}

static void run_statement(struct node *node, const char *sql)
{
    /* The protocol requires an empty block of data after each query. The block's bytes are an empty
     * table name, field 1 (is_overflows) = 0, field 2 (bucket_num) = -1, the end of the fields, 0
     * columns and 0 rows. */
    static const uint8_t empty_block[] = {CLIENT_DATA, 0, 1, 0, 2, 0xff, 0xff, 0xff, 0xff, 0, 0, 0};
    struct buffer *out = &node->bytes;
    out->size = 0;
    buffer_append_varint(out, CLIENT_QUERY);
    row_put_text(out, ""); /* The server chooses the id of the query. */
    put_settings(out, node->client);
    buffer_append_varint(out, STAGE_COMPLETE);
    buffer_append_varint(out, 0); /* No compression. */
    row_put_text(out, sql);
    buffer_append(out, empty_block, sizeof empty_block);
    exchange(node, SERVER_END);
}

void clickhouse_run_on_node(struct clickhouse *client, const char *host, unsigned port,
                            const char *sql)
{
    if (client->failed)
        return;
    AUTO_FREE char *name = string_format(strchr(host, ':') ? "[%s]:%u" : "%s:%u", host, port);
    struct node node = {.client = client, .name = name, .curl = curl_easy_init()};
    /* No HTTP is spoken here. The scheme only tells curl whether to start TLS. */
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
        log_in(&node);
    run_statement(&node, sql);
    curl_easy_cleanup(node.curl);
    buffer_deinit(&node.bytes);
}
