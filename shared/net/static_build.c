/* A static glibc and a static OpenSSL still load the shared objects that the host's settings name:
 * NSS modules in nsswitch.conf, and providers and engines in openssl.cnf. Those are built for the
 * host's versions of the libraries, and can crash another. So the static agent obeys neither file.
 * For the same reason, the agent must not call iconv or look up users and groups. */
#include "shared/net/static_build.h"

#include <nss.h>
#include <openssl/err.h>

#include "shared/base/memory.h"

#ifdef FARSTACK_STATIC
enum {
    IS_STATIC = true
};
#else
enum {
    IS_STATIC = false
};
#endif

/* OpenSSL knows only the path of the distribution that built it. */
static const char *const ca_bundles[] = {
    "/etc/ssl/certs/ca-certificates.crt",                /* Debian, Ubuntu, Arch and Alpine */
    "/etc/pki/tls/certs/ca-bundle.crt",                  /* RHEL and Amazon Linux */
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* Fedora */
    "/etc/ssl/ca-bundle.pem",                            /* SUSE */
    "/etc/ssl/cert.pem",
};

__attribute__((constructor)) static void ignore_host_modules(void)
{
    if (!IS_STATIC)
        return;
    __nss_configure_lookup("hosts", "files dns"); /* Both are part of glibc since 2.34. */
    OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, NULL);
}

void static_build_trust_system_cas(SSL_CTX *context)
{
    if (!IS_STATIC || getenv(X509_get_default_cert_file_env()))
        return;
    for (size_t i = 0; i < COUNT_OF(ca_bundles); i++)
        if (SSL_CTX_load_verify_locations(context, ca_bundles[i], NULL) == 1)
            break;
    ERR_clear_error();
}
