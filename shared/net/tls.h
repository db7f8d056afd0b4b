/* TLS 1.2 and later, on libevent's buffered sockets. Each socket holds a reference to its context,
 * so the caller may free a context with SSL_CTX_free as soon as it has loaded a newer one. */
#pragma once
#include <event2/bufferevent.h>
#include <openssl/ssl.h>

#include "shared/options/options.h"

enum {
    TLS_FIRST_BYTE = 0x16 /* A TLS handshake starts with this, and no farstack message does. */
};

/* The paths of PEM files. Each may be NULL. */
struct tls_files {
    const char *cert, *key;
    /* The CA that signs the peer's certificate. Without it, a client trusts the system's CAs. */
    const char *ca;
};

/* Fills files from --tls-cert, --tls-key and the option named ca_option, borrowing the strings. */
bool tls_files_from_options(struct tls_files *files, const struct options *options,
                            const char *ca_option, struct error *err);

SSL_CTX *tls_client_context(const struct tls_files *files, struct error *err);
SSL_CTX *tls_server_context(const struct tls_files *files, struct error *err);

/* Starts a client's handshake, and takes ownership of fd. The server's certificate must name the
 * host or IP address. */
struct bufferevent *tls_connect(struct event_base *base, SSL_CTX *context, int fd,
                                const char *host);
/* Starts a server's handshake, and takes ownership of fd, which may be -1 and set later. It accepts
 * any client certificate. Call tls_check_client afterwards, when a refusal can be explained to the
 * client over the connection. */
struct bufferevent *tls_accept(struct event_base *base, SSL_CTX *context, int fd,
                               bool asks_for_certificate);

bool tls_is_on(struct bufferevent *socket);
/* Returns whether the client has a certificate for the host that the context's CA signed. */
bool tls_check_client(struct bufferevent *socket, SSL_CTX *context, const char *host,
                      struct error *err);
/* Call this after a socket's error event. If TLS failed, it fills err and returns true. */
bool tls_find_failure(struct bufferevent *socket, struct error *err);
/* Fills err with the cause and remedy for one of OpenSSL's error codes. */
void tls_describe_failure(const SSL *session, unsigned long code, struct error *err);
