/* Talks to a collector's HTTP interface, over the network or its local socket. One thread. */
#pragma once
#include <jansson.h>

#include "shared/base/buffer.h"
#include "shared/options/options.h"

extern const struct option_spec http_client_options[];
/* Fails if they contradict --data, or lack --server. */
bool http_client_check_options(const struct options *options, struct error *err);

struct http_client;

struct http_client *http_client_for_server(const struct options *options, struct error *err);
/* A collector must be running on the directory. */
struct http_client *http_client_for_data_dir(const char *data_dir, struct error *err);
void http_client_destroy(struct http_client *client); /* Accepts NULL. */
DEFINE_OWNED(http_client)
const char *http_client_name(const struct http_client *client); /* For messages. */

/* Starts as zeroes, and can be used again. */
struct http_answer {
    long status;
    struct buffer body;
    json_t *json;    /* NULL unless the body is a JSON object. */
    json_t *summary; /* Of an answer to a question. */
};

void http_answer_deinit(struct http_answer *answer);
const char *http_answer_text(const struct http_answer *answer, const char *key); /* Or "". */

/* target is a path with its query; body may be NULL. Any answer counts as success. */
bool http_client_request(struct http_client *client, const char *method, const char *target,
                         const struct buffer *body, struct http_answer *answer, struct error *err);
/* Asks a question, with POST if there is a body, and waits for its turn while the server is busy.
 * Only a result counts as success. */
bool http_client_query(struct http_client *client, const char *target, const struct buffer *body,
                       struct http_answer *answer, struct error *err);
/* Describes an unwelcome answer, as ERROR_INPUT if the body was at fault. Returns false. */
bool http_client_blame(const struct http_client *client, const struct http_answer *answer,
                       struct error *err);
