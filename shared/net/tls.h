/* TLS 1.2 and later, as libevent's buffered sockets. A socket keeps its context alive, so a
 * context can be freed, with SSL_CTX_free, as soon as there is a newer one. */
#pragma once
#include <event2/bufferevent.h>
#include <openssl/ssl.h>

#include "shared/options/options.h"

enum {
    TLS_FIRST_BYTE = 0x16 /* Of a handshake record, which no frame starts with. */
};

/* Paths of PEM files, or NULL. */
struct tls_files {
    const char *cert, *key;
    const char *ca; /* Signs the peer's certificate. Clients default to the system's. */
};

/* Borrows --tls-cert, --tls-key and the named option for the CA. */
bool tls_files_from_options(struct tls_files *files, const struct options *options,
                            const char *ca_option, struct error *err);

SSL_CTX *tls_client_context(const struct tls_files *files, struct error *err);
SSL_CTX *tls_server_context(const struct tls_files *files, struct error *err);

/* These take over the socket. The server's certificate must name the host or IP address. */
struct bufferevent *tls_connect(struct event_base *base, SSL_CTX *context, int fd,
                                const char *host);
/* Asks for a client's certificate, if at all, without judging it: tls_check_client does, once
 * there is a connection on which to say what is wrong. fd may be -1 and set later. */
struct bufferevent *tls_accept(struct event_base *base, SSL_CTX *context, int fd,
                               bool asks_for_certificate);

bool tls_is_on(struct bufferevent *socket);
/* Whether the client has a certificate for the host from the context's CA. */
bool tls_check_client(struct bufferevent *socket, SSL_CTX *context, const char *host,
                      struct error *err);
/* After an error event: returns whether TLS was the cause, and then describes it. */
bool tls_find_failure(struct bufferevent *socket, struct error *err);
/* The same for one of OpenSSL's error codes. */
void tls_describe_failure(const SSL *session, unsigned long code, struct error *err);
