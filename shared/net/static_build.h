/* Lets the static agent look up names and use TLS on any distribution. In other builds the host's
 * own libraries do that, and this module does nothing. */
#pragma once
#include <openssl/ssl.h>

/* Adds the host's CA certificates, unless SSL_CERT_FILE names others. */
void static_build_trust_system_cas(SSL_CTX *context);
