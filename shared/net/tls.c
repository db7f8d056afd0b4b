#include "shared/net/tls.h"

#include <event2/bufferevent_ssl.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>

#include "shared/net/static_build.h"

/* The agent alone also builds with OpenSSL 1.1.1, which lacks this option. */
#ifndef SSL_OP_IGNORE_UNEXPECTED_EOF
#define SSL_OP_IGNORE_UNEXPECTED_EOF 0
#endif

bool tls_files_from_options(struct tls_files *files, const struct options *options,
                            const char *ca_option, struct error *err)
{
    *files = (struct tls_files){options_text(options, "tls-cert", NULL),
                                options_text(options, "tls-key", NULL),
                                options_text(options, ca_option, NULL)};
    return !files->cert == !files->key ||
           error_set(err, ERROR_USAGE, "--tls-cert and --tls-key go together; give both");
}

static bool is_system_error(unsigned long code)
{
    return ERR_GET_LIB(code) == ERR_LIB_SYS;
}

static const char *reason_of(unsigned long code)
{
    return is_system_error(code) ? strerror(ERR_GET_REASON(code))
                                  : ERR_reason_error_string(code) ?: "unknown error";
}

static bool reject_file(const char *path, const char *expected, struct error *err)
{
    unsigned long code = ERR_peek_error();
    ERR_clear_error();
    if (is_system_error(code))
        return error_set(err, ERROR_USAGE, "reading %s: %s", path, reason_of(code));
    return error_set(err, ERROR_USAGE, "%s is not %s (%s)", path, expected, reason_of(code));
}

static bool load_files(SSL_CTX *context, const struct tls_files *files, struct error *err)
{
    if (files->ca && SSL_CTX_load_verify_locations(context, files->ca, NULL) != 1)
        return reject_file(files->ca, "a PEM file of CA certificates", err);
    if (!files->cert)
        return true;
    /* Without a passphrase to try, OpenSSL would wait for one on the terminal. */
    SSL_CTX_set_default_passwd_cb_userdata(context, "");
    if (SSL_CTX_use_PrivateKey_file(context, files->key, SSL_FILETYPE_PEM) != 1)
        return reject_file(files->key, "a PEM private key without a passphrase", err);
    if (SSL_CTX_use_certificate_chain_file(context, files->cert) != 1)
        return reject_file(files->cert, "a usable PEM certificate", err);
    return SSL_CTX_check_private_key(context) == 1 ||
           error_set(err, ERROR_USAGE, "%s is not the key of the certificate %s", files->key,
                     files->cert);
}

static SSL_CTX *create_context(const SSL_METHOD *method, const struct tls_files *files,
                               struct error *err)
{
    ERR_clear_error();
    SSL_CTX *context = SSL_CTX_new(method);
    if (!context) {
        error_set(err, ERROR_SYSTEM, "starting OpenSSL: %s", reason_of(ERR_get_error()));
        return NULL;
    }
    if (SSL_CTX_get_min_proto_version(context) < TLS1_2_VERSION)
        SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    /* Wire frames and HTTP bodies state their lengths, so we notice truncation without TLS's close
     * alert. Sessions are never resumed, so that every connection presents its certificate. */
    SSL_CTX_set_options(context,
                        SSL_OP_IGNORE_UNEXPECTED_EOF | SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS); /* Most connections are idle. */
    if (load_files(context, files, err))
        return context;
    SSL_CTX_free(context);
    return NULL;
}

SSL_CTX *tls_client_context(const struct tls_files *files, struct error *err)
{
    SSL_CTX *context = create_context(TLS_client_method(), files, err);
    if (context && !files->ca) {
        SSL_CTX_set_default_verify_paths(context);
        static_build_trust_system_cas(context);
    }
    return context;
}

SSL_CTX *tls_server_context(const struct tls_files *files, struct error *err)
{
    return create_context(TLS_server_method(), files, err);
}

/* Aborts if an allocation failed, because evhttp would take NULL to mean "serve without TLS". */
static void *checked(void *object)
{
    if (!object)
        abort();
    return object;
}

/* Wraps a socket in TLS. Callbacks are deferred so that, when the last bytes and the end of the
 * stream arrive together, the bytes are delivered first. */
static struct bufferevent *wrap(struct event_base *base, SSL *session, int fd,
                                enum bufferevent_ssl_state state)
{
    return checked(bufferevent_openssl_socket_new(base, fd, session, state,
                                                  BEV_OPT_CLOSE_ON_FREE | BEV_OPT_DEFER_CALLBACKS));
}

struct bufferevent *tls_connect(struct event_base *base, SSL_CTX *context, int fd, const char *host)
{
    SSL *session = checked(SSL_new(context));
    SSL_set_verify(session, SSL_VERIFY_PEER, NULL);
    SSL_set_hostflags(session, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    host = *host ? host : "localhost"; /* An empty name would disable the host name check. */
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host) != 1) {
        if (SSL_set1_host(session, host) != 1)
            abort();
        SSL_set_tlsext_host_name(session, host);
    }
    return wrap(base, session, fd, BUFFEREVENT_SSL_CONNECTING);
}

static int accept_any_certificate(int is_valid, X509_STORE_CTX *check)
{
    (void)is_valid, (void)check;
    return 1;
}

struct bufferevent *tls_accept(struct event_base *base, SSL_CTX *context, int fd,
                               bool asks_for_certificate)
{
    SSL *session = checked(SSL_new(context));
    if (asks_for_certificate)
        SSL_set_verify(session, SSL_VERIFY_PEER, accept_any_certificate);
    return wrap(base, session, fd, BUFFEREVENT_SSL_ACCEPTING);
}

bool tls_is_on(struct bufferevent *socket)
{
    return bufferevent_openssl_get_ssl(socket) != NULL;
}

static int verify_client(SSL *session, X509 *certificate, SSL_CTX *context)
{
    X509_STORE_CTX *check = X509_STORE_CTX_new();
    int verdict = X509_V_ERR_UNSPECIFIED;
    if (check &&
        X509_STORE_CTX_init(check, SSL_CTX_get_cert_store(context), certificate,
                            SSL_get_peer_cert_chain(session)) == 1 &&
        X509_STORE_CTX_set_default(check, "ssl_client") == 1) {
        X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(check),
                                         SSL_CTX_get_security_level(context));
        verdict = X509_verify_cert(check) == 1 ? X509_V_OK
                                               : X509_STORE_CTX_get_error(check) ?: verdict;
    }
    X509_STORE_CTX_free(check);
    ERR_clear_error();
    return verdict;
}

bool tls_check_client(struct bufferevent *socket, SSL_CTX *context, const char *host,
                      struct error *err)
{
    SSL *session = bufferevent_openssl_get_ssl(socket);
    X509 *certificate = session ? SSL_get_peer_certificate(session) : NULL;
    X509_free(certificate); /* The session keeps its own reference. */
    if (!certificate)
        return error_set(err, ERROR_INPUT,
                         "a client certificate is required; give the agent --tls-cert and "
                         "--tls-key");
    int verdict = verify_client(session, certificate, context);
    if (verdict != X509_V_OK)
        return error_set(err, ERROR_INPUT,
                         "the client certificate is not valid under --tls-client-ca: %s",
                         X509_verify_cert_error_string(verdict));
    /* A name with a leading dot is refused, because OpenSSL would match any name in that domain. */
    if (X509_check_ip_asc(certificate, host, 0) == 1 ||
        (*host != '.' &&
         X509_check_host(certificate, host, 0, X509_CHECK_FLAG_NO_WILDCARDS, NULL) == 1))
        return true;
    char subject[128] = "";
    X509_NAME_oneline(X509_get_subject_name(certificate), subject, sizeof subject);
    return error_set(err, ERROR_INPUT,
                     "the client certificate (%s) is not for the host name '%s'; give the agent "
                     "its own certificate, or the right --host",
                     subject, host);
}

void tls_describe_failure(const SSL *session, unsigned long code, struct error *err)
{
    int reason = ERR_GET_REASON(code);
    long verdict = SSL_get_verify_result(session);
    bool is_misnamed =
        verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH;
    if (reason == SSL_R_CERTIFICATE_VERIFY_FAILED)
        error_set(err, ERROR_INPUT, "TLS: its certificate is not accepted: %s; %s",
                  X509_verify_cert_error_string(verdict),
                  is_misnamed ? "use an address that the certificate names"
                              : "check --tls-ca and the clocks");
    else if (reason == SSL_R_WRONG_VERSION_NUMBER && !SSL_is_server(session))
        error_set(err, ERROR_INPUT, "it does not speak TLS; give it --tls-cert and --tls-key");
    else if (reason == SSL_R_HTTP_REQUEST)
        error_set(err, ERROR_INPUT, "it speaks plain HTTP where TLS is required");
    else if (reason > SSL_AD_REASON_OFFSET && SSL_is_server(session))
        error_set(err, ERROR_INPUT,
                  "TLS: it broke off (%s); check that it trusts this collector's certificate, and "
                  "uses an address named there",
                  reason_of(code));
    else
        error_set(err, ERROR_INPUT, "TLS: %s", reason_of(code));
}

bool tls_find_failure(struct bufferevent *socket, struct error *err)
{
    bool found = false;
    /* libevent returns the errors newest first, mixed with SSL_get_error's results. The oldest one
     * is the cause, so each overwrites the one before. */
    for (unsigned long code; (code = bufferevent_get_openssl_error(socket));) {
        if (ERR_GET_LIB(code) != ERR_LIB_SSL)
            continue;
        tls_describe_failure(bufferevent_openssl_get_ssl(socket), code, err);
        found = true;
    }
    return found;
}
